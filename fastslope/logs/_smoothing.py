"""Tells how much of a curve may be the work of a logger's smoothing.

A running mean with a memory of m entries moves by `(raw - mean) / m` at each one. If the raw
values have no trend, its changes are white noise plus a pull towards their level. It starts one raw
value's error away from that level, and the way back looks like a steady fall or rise.
"""

import math

import numpy as np

_POINTS = 200
_USUAL_MEMORY, _LONGEST_MEMORY = 64, 2000  # steps
_USUAL_NOISE = 0.15  # of a raw loss, relative to its level
_TRENDING = 16.0  # twice a log-likelihood ratio, which noise exceeds about 3 times in 100
_OUTLYING = 2.5  # standard deviations of a raw value


def memory(values: np.ndarray) -> float:
    """How many neighbours are worth one independent value, in the noise about a line."""
    residuals = _about_a_line(values)
    return float(4 * residuals.var() / np.diff(residuals).var() - 1)


def walk_step(values: np.ndarray) -> float:
    """The size of the random changes, or 0 if they undo each other as those of raw noise do."""
    changes = np.diff(values)
    correlation = 1 - 2 / (1 + np.float64(memory(changes)))
    is_walk = correlation > -max(1.6 / math.sqrt(len(values)), 0.25)
    return _jitter(values) if is_walk else 0.0


def coarseness(values: np.ndarray) -> float:
    """How far off a smooth curve may be where it is rounded or, like a median, holds its value."""
    jumps = abs(np.diff(values))
    if not (jumps.any() and values.var() > np.mean(jumps**2)):
        return 0.0
    return float(np.median(jumps[jumps > 0]) * np.mean(jumps == 0))


def wandering(values: np.ndarray) -> float:
    """The scatter about a line, if most of it is slow.

    A mean that starts again in each epoch is noisy at first, which hides its memory from a fit.
    """
    residuals = _about_a_line(values)
    scatter = np.median(abs(residuals - np.median(residuals)))
    jump = np.median(abs(np.diff(residuals)))
    return 1.5 * float(scatter) if 40 * scatter**2 > len(values) * jump**2 else 0.0


def largest_outlier(values: np.ndarray) -> float:
    """How far from its level a raw value of this curve may have been, if it is smoothed."""
    step = walk_step(values) if memory(values) > 2.2 else 0
    return _OUTLYING * _USUAL_MEMORY * max(step, coarseness(values))


def cumulative_error(losses: np.ndarray) -> float:
    """The error of the last entry, if each is the mean of the raw values so far."""
    count, size = len(losses), min(max(len(losses) // 4, 20), len(losses))
    ends = np.arange(size), np.arange(count - size, count)
    # Their sums are then a random walk, with steps of one size from start to end.
    return min(_jitter((losses[at] - losses[-1]) * (at + 1)) for at in ends) / math.sqrt(count)


def starts_from_zero(losses: np.ndarray) -> bool:
    """As a running mean does that is not corrected for its bias."""
    first, second, third = abs(losses[:3])
    return bool(first < 2 * (second - first) and second < third < 2.5 * second)


def distance_to_settle(losses: np.ndarray) -> float | None:
    """How far from its level this running mean of trendless noise may end. None if it is none.

    Each length of memory is set against the best fit with a curved trend, as in the Dickey-Fuller
    test, and must explain the first value too.
    """
    stride = 1 + len(losses) // _POINTS
    unit = np.ptp(losses[::stride])
    points = losses[::stride] / unit
    if (
        not (16 * memory(points) > len(points) or coarseness(points))
        or np.count_nonzero(np.diff(points)) < 2
    ):
        return None
    changes, moved = np.diff(points), points[:-1] - points[0]
    terms = np.c_[moved, np.vander(np.linspace(-1, 1, len(changes)), 3)]
    misfit = np.mean((changes - terms @ np.linalg.lstsq(terms, changes, rcond=None)[0]) ** 2)

    memories = np.geomspace(1, max(_LONGEST_MEMORY, len(losses)) / stride, 200)
    likeliest = -moved.var() / np.mean(changes * (moved - moved.mean()))
    memories = np.append(memories, np.clip(likeliest, 1, memories[-1]))
    # What is left of each change is the first value's pull, and noise.
    rest = changes + moved / memories[:, None]
    first_error, noise = rest.mean(axis=1) * memories, rest.std(axis=1)
    ratios = (np.count_nonzero(changes) - terms.shape[1]) * np.log(noise**2 / misfit)
    # A spike in a real fall must not pass for the noise of a running mean.
    noise = np.minimum(noise, np.quantile(abs(np.diff(changes))[changes[1:] != 0], 0.8))

    # A long memory, or a log that skips steps, could hide any raw noise. The level bounds that.
    hidden = noise * np.sqrt(memories * np.maximum(_LONGEST_MEMORY, stride * memories))
    raw = np.minimum(hidden, _USUAL_NOISE * abs(np.median(points)))
    if walk_step(points) or coarseness(points):
        shown = np.minimum(stride * memories, _USUAL_MEMORY) / math.sqrt(stride)
        raw = np.maximum(raw, shown * noise)
    fits = (ratios < _TRENDING) & (starts_from_zero(losses) | (abs(first_error) < _OUTLYING * raw))
    if not fits.any():
        return None
    distances = np.hypot(first_error - moved[-1], memories * noise / math.sqrt(len(changes)))
    return float(unit * distances[fits & (ratios < ratios[fits].min() + 4)].max() / 1.5)


def _about_a_line(values: np.ndarray) -> np.ndarray:
    line = np.linspace(-1, 1, len(values))
    return values - line * (values @ line) / (line @ line)


def _jitter(values: np.ndarray) -> float:
    """The noise in the changes, which a gentle bend adds nothing to."""
    return float(_about_a_line(np.diff(values)).std())
