"""Judges the last run of a log."""

import copy
import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from fastslope._stats.series import fit
from fastslope._stats.trend import Trend
from fastslope.logs import _smoothing as smoothing
from fastslope.logs._failures import failure, unrecovered
from fastslope.logs._log import Log
from fastslope.logs._replay import is_kept

Verdict = Literal["improving", "flat", "never learned", "rising", "diverged", "too short to judge"]

FEWEST = 20
# Standard errors for 97.5%, 99% and 99.8%, by Student's t for a fit of eight blocks.
LIKELY, SURE, VERY_SURE = 2.45, 3.14, 4.52
_NEGLIGIBLE = 1e-3
_SAME_LEVEL = 5e-3  # a model that can only guess still moves this much at first


class Judgement(NamedTuple):
    """The fields of a `Report` that need no replay."""

    verdict: Verdict
    reason: str
    fitted: np.ndarray
    trend: Trend
    level: float = math.nan
    level_stderr: float = math.nan
    hidden_fall: float = math.nan


@np.errstate(all="ignore")
def judge(log: Log, entries: int, is_fixed: bool, alarms: list[int]) -> Judgement:
    """Fits the last `entries` finite losses, or more or fewer unless that number `is_fixed`."""
    start = (0, *log.restarts)[-1]
    run = log.losses[start:]
    is_finite = np.isfinite(run)
    finite = run if is_finite.all() else run[is_finite]
    usable = start + np.flatnonzero(is_finite)[-entries * (1 if is_fixed else 3) :]
    latest = _Stretch(log, usable, entries, finite[:1].sum())

    needed = entries if is_fixed else FEWEST
    if reason := failure(log, start):
        return Judgement("diverged", reason, latest.entries, latest.trend)
    if len(finite) < needed:
        reason = f"the run has {len(finite):,} finite losses of {needed:,} needed"
        return Judgement("too short to judge", reason, latest.entries, latest.trend)
    if reason := unrecovered(run, finite, [index - start for index in alarms if index >= start]):
        return Judgement("diverged", reason, latest.entries, latest.trend)

    stretch = latest
    if latest.doubt() and not is_fixed:
        stretch = latest.longer() or latest.unbent() or latest
    found, reason = (stretch.entries, stretch.trend), stretch.doubt()
    level, error = min(stretch, latest, key=lambda it: len(it.entries)).final_level()
    if latest.is_smooth() and smoothing.walk_step(latest.losses):
        error = max(error, smoothing.cumulative_error(finite))
    if not latest.is_raw() and (distance := smoothing.distance_to_settle(finite)) is not None:
        reason = reason or "a running mean of noise could move as much as this loss has"
        error = max(error, distance)
    if reason is None:
        if stretch.trend.slope < 0:
            return Judgement("improving", f"the loss falls over {stretch}", *found, level, error)
        return Judgement("rising", f"the loss goes up over {stretch}", *found, level, error)

    if latest.is_smooth():  # it may as well have stopped anywhere on its wanderings
        error = max(error, float(finite[-2 * entries :].std()))
    verdict: Verdict = "flat"
    hidden = stretch.hidden_fall()
    # The log of a resumed run does not show where the loss began.
    is_whole = 4 * log.steps[start] < log.steps[-1]
    if is_whole and hidden <= max(abs(level) / 2, stretch.trend.sigma) and _never_moved(finite):
        verdict, reason = "never learned", f"the loss is flat from the start, at about {level:.4g}"
    return Judgement(verdict, reason, *found, level, error, hidden)


def _fit(losses: np.ndarray, steps: np.ndarray) -> Trend:
    # Fewer values than that cannot show how they are correlated.
    return fit(losses, x=steps, correlated=len(losses) > 4)


class _Stretch:
    """The last `size` of the `usable` entries of a run whose first loss was `first`."""

    def __init__(self, log: Log, usable: np.ndarray, size: int, first: float) -> None:
        self._log, self._usable, self._size, self._first = log, usable, size, first
        self.entries = usable[-size:]
        self.losses, self._steps = log.losses[self.entries], log.steps[self.entries]
        self._with_earlier = log.losses[usable[-2 * size :]]
        self._is_kept = is_kept(self.losses) if len(self.losses) else np.empty(0, bool)
        self.trend = _fit(self.losses[self._is_kept], self._steps[self._is_kept])

    def __str__(self) -> str:
        return f"the last {len(self.entries):,} entries"

    def doubt(self) -> str | None:
        """Why the fit's slope is no trend, if it is none."""
        slope, level = self.trend.slope, np.median(self.losses)
        score = self._score() if slope < 0 else VERY_SURE
        if not self.losses.any():
            return f"{self} are exactly 0"
        span = np.ptp(self._steps)
        error = math.hypot(self.trend.stderr * span, smoothing.coarseness(self.losses))
        error = max(error, 1.5 * smoothing.wandering(self.losses[self._is_kept]))
        if not abs(slope) * span > score * error:
            return f"no fall or rise stands out from the noise of {self}"
        # Measured against both, so that neither an offset nor a steep start hides real progress.
        scale = min(abs(level), 10 * abs(self._first - level))
        if abs(slope) * span <= _NEGLIGIBLE * scale:
            return f"the loss moves by less than {_NEGLIGIBLE:.1%} over {self}"
        # The fit allows for a random walk, but noise that was smoothed twice is smoother still.
        if self.is_smooth() and smoothing.memory(np.diff(self._with_earlier)) > 1.7:
            drift, error = _drift(self._with_earlier)
            if np.sign(slope) * drift < score * error:
                return f"{self} are too smooth to tell a trend from wandering noise"
        return None

    def longer(self) -> "_Stretch | None":
        """A longer stretch that shows a trend which this one's noise hides."""
        for size in range(2 * self._size, len(self._usable) + 1, self._size):
            other = _Stretch(self._log, self._usable[-size:], size, self._first)
            slope, ours = other.trend.slope, self.trend
            agrees = abs(slope - ours.slope) < SURE * ours.stderr
            agrees |= np.sign(slope) * ours.slope > LIKELY * ours.stderr
            if not agrees or abs(slope) <= LIKELY * other.trend.stderr:
                break
            if not other.doubt():
                return other
        return None

    def unbent(self) -> "_Stretch | None":
        """The fit takes a bend for slow noise, and so misses a steep fall that is slowing down."""
        if not self.is_smooth():
            return None
        size = self._size // 2
        other = _Stretch(self._log, self.entries[-size:], size, self._first)
        if other.trend.slope < 0 and other._score() == SURE and not other.doubt():
            return other
        if smoothing.walk_step(self.losses) or smoothing.coarseness(self.losses):
            return None
        # Raw noise has no bends of its own.
        other, x, y = copy.copy(self), self._steps[self._is_kept], self.losses[self._is_kept]
        other.trend = _fit(y - Polynomial.fit(x, y, 2)(x) + Polynomial.fit(x, y, 1)(x), x)
        return None if other.doubt() else other

    def final_level(self) -> tuple[float, float]:
        """The end of an untrimmed line, since trimming would favour the noisier of two runs."""
        losses = _without_spikes(self.losses, self.losses)
        level, error = _fit(losses, self._steps).predict(self._steps[-1])
        return level, max(error, smoothing.coarseness(losses), smoothing.wandering(losses))

    def hidden_fall(self) -> float:
        falls = [0, (SURE * self.trend.stderr - self.trend.slope) * np.ptp(self._steps)]
        if self.is_smooth():
            drift, error = _drift(self.losses)
            falls.append((SURE * error - drift) * len(self.entries))
        return float(max(falls))

    def is_smooth(self) -> bool:
        """Whether the noise about the line amounts to only a few independent values."""
        kept = self.losses[self._is_kept]
        independent = len(kept) * np.diff(kept).var() / (4 * self.trend.sigma * self.trend.sigma)
        return bool(independent < min(0.3 * len(kept), 16))

    def is_raw(self) -> bool:
        """Whether the noise is plainly that of no long running mean."""
        is_brief = 25 * smoothing.memory(self.losses) < len(self.losses)
        return is_brief and not smoothing.coarseness(self.losses)

    def _score(self) -> float:
        """A fall is easier to believe in a run that is already far beyond its noise."""
        level = np.median(self.losses)
        noise = min(8 * self._with_earlier.std(), 40 * self.trend.sigma)
        outlier = min(smoothing.largest_outlier(self.losses), abs(level))
        return SURE if self._first - level > max(noise, outlier) else VERY_SURE


def _drift(losses: np.ndarray) -> tuple[float, float]:
    """The mean change and its error. Smoothed noise looks like a line, but its changes do not."""
    changes = np.diff(losses)
    return _fit(changes, np.arange(float(len(changes)))).predict((len(changes) - 1) / 2)


def _without_spikes(losses: np.ndarray, usual: np.ndarray) -> np.ndarray:
    low, high = np.quantile(usual, [0.1, 0.9], method="nearest").tolist()
    reach = max(3 * (high - low), 2 * _SAME_LEVEL * abs(high)) or math.inf
    return losses.clip(low - reach, high + reach)


def _never_moved(losses: np.ndarray) -> bool:
    """Whether no stretch of a run, least of all its first, stands out from its latter half."""
    half = len(losses) // 2
    calm = _without_spikes(losses, losses[half:])
    level, noise, jitter = calm[half:].mean(), calm[half:].std(), np.diff(calm[half:]).std()
    least = _SAME_LEVEL * abs(level)
    # Smoothing blurs the first steps, and with them any fall that was over by then.
    if jitter < noise > least / 5:
        return False
    whole = _fit(calm, np.linspace(0, 1, len(calm)))
    if abs(whole.slope) > max(VERY_SURE * whole.stderr, least):
        return False
    for size in np.unique(np.geomspace(1, max(len(calm) // 20, 1), 8).astype(int)):
        means = calm[: len(calm) // size * size].reshape(-1, size).mean(axis=1)
        scatter = means[len(means) // 2 :].std(ddof=1)
        if abs(losses[:size].mean() - level) > max(4 * scatter, least):
            return False
    # A fall that was undone would otherwise pass for slow noise.
    dip = min(6 * scatter, max(abs(level) / 10, 6 * jitter))
    return bool(min(level, means[0]) - means.min() <= max(dip, least))
