"""Fits to every window of a series.

Windows are taken a segment at a time. Those of a segment share a core, and each is the core plus
some values to its left and some to its right. Sums run outwards from the core, so nothing is ever
subtracted, and they are of residuals from the core's chord, which lies close to every such fit.

The kernels go from fast to general, and trimmed.py has the last. Each does the segments flagged
`pending` that it can do accurately, clears their flags, and says whether any are left.
"""

from typing import Any, NamedTuple

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._compile.jit import inlined, jitable
from fastslope._stats.cpu.summarise import (
    HUGE,
    LARGEST,
    NOTHING,
    TINY,
    is_accurate,
    position,
    with_point,
)
from fastslope._stats.line import Line, Sums, centroid, estimates, from_sums, probabilities
from fastslope.ops import fma, isfinite

unsigned = np.uintp  # an index of this type needs no test for wrapping around
# Windows' sums are gathered in rows of this length, so that divisions and roots run in vectors.
STAGE = 128
STAGE_SIZE = 17 * STAGE


class Results(NamedTuple):
    """Tables with a column for each value of all the series. `counts` may be empty."""

    counts: np.ndarray
    fields: np.ndarray
    field: int  # which of the `trend_fields` comes first
    row: int  # which series the tile starts with


@jitable
def segment_count(size: int, window: int) -> int:
    return max(-(-(size - window + 1) // segment_length(window)), 0)


@jitable
def segment_length(window: int) -> int:
    """How many windows share a core of an eighth of their length."""
    return window - max(window // 8, 2) + 1


@inlined
def segment_at(values: np.ndarray, window: int, segment: int) -> tuple[int, int]:
    """Where its first window starts, and how many windows it has."""
    start = segment * segment_length(window)
    return start, min(segment_length(window), len(values) - window + 1 - start)


@jitable
def _finite_lines(
    tile: np.ndarray,
    window: int,
    first: int,
    last: int,
    pending: np.ndarray,
    slopes: np.ndarray,
    intercepts: Any,
    scratch: np.ndarray,
) -> bool:
    """Slopes, and intercepts unless they are None, where the values are finite and even."""
    unfinished = False
    for row in range(len(tile)):
        for segment in range(first, last):
            if intercepts is None:
                done = _lines(tile[row], window, segment, slopes[row], None, scratch)
            else:
                done = _lines(tile[row], window, segment, slopes[row], intercepts[row], scratch)
            pending[row, segment] = not done
            unfinished |= not done
    return unfinished


finite_slopes = on_values(nogil=True, variant="slopes")(_finite_lines)
finite_lines = on_values(nogil=True)(_finite_lines)


@on_values()
def short_slopes(values: np.ndarray, window: int, out: np.ndarray, scratch: np.ndarray) -> bool:
    """All of `out` for one series, unless it needs a more general kernel. This holds the GIL."""
    for i in range(min(window - 1, len(out))):
        out[i] = np.nan
    for segment in range(segment_count(len(values), window)):
        if not _lines(values, window, segment, out, None, scratch):
            return False
    return True


@inlined
def _lines(
    values: np.ndarray,
    window: int,
    segment: int,
    slopes: np.ndarray,
    intercepts: Any,
    scratch: np.ndarray,
) -> bool:
    start, windows = segment_at(values, window, segment)
    core = windows - 1  # where it starts in the run, and how many values lie on each side of it
    run, out = values[start : start + window + core], slopes[start + window - 1 :]
    levels = out if intercepts is None else intercepts[start + window - 1 :]
    rights, totals = scratch[:windows], scratch[windows:]
    y0 = np.float64(run[core])
    slope = (run[window - 1] - y0) / (window - 1 - core)
    # `total` sums the residuals, and `moment` weights them by their distance from the window's
    # centre. Moving the window by one value moves the centre by one, and so the moment by `total`.
    total = moment = dx = 0.0
    half = (window - 1) / 2
    for i in range(core, window):
        r = fma(-slope, dx, run[unsigned(i)] - y0)
        total += r
        moment = fma(dx + (core - half), r, moment)
        dx += 1.0
    rights[0], out[core] = moment, 0.0
    left_total = left_moment = left_dx = 0.0
    if intercepts is not None:
        totals[0], levels[core] = total, 0.0
    for j in range(1, core + 1):
        r = fma(-slope, dx, run[unsigned(window - 1 + j)] - y0)
        moment += fma(half, r, -total)
        rights[unsigned(j)] = moment
        total += r
        dx += 1.0
        left_dx -= 1.0
        r = fma(-slope, left_dx, run[unsigned(core - j)] - y0)
        left_moment += fma(-half, r, left_total)
        out[unsigned(core - j)] = left_moment
        left_total += r
        if intercepts is not None:
            totals[unsigned(j)], levels[unsigned(core - j)] = total, left_total
    per_spread, per_value = 12.0 / (window * (float(window) * window - 1.0)), 1.0 / window
    for j in range(core + 1):
        if intercepts is not None:
            level = (levels[j] + totals[j]) * per_value - (out[j] + rights[j]) * per_spread * half
            levels[j] = fma(slope, float(np.int32(j - core)), y0) + level
        out[j] = fma(out[j] + rights[j], per_spread, slope)
    return abs(moment) + abs(left_moment) < LARGEST / 4


@on_values(nogil=True)
def ordinary_fits(
    tile: np.ndarray,
    window: int,
    first: int,
    last: int,
    pending: np.ndarray,
    x: np.ndarray,
    out: Results,
    lefts: np.ndarray,
    stage: np.ndarray,
) -> bool:
    """Where the core's ends are mostly finite and no square overflows or underflows."""
    unfinished = False
    for row in range(len(tile)):
        values = tile[row]
        column = staged = 0  # the staged windows come just before this column of the tables
        for segment in range(first, last):
            start, windows = segment_at(values, window, segment)
            span = slice(start, start + window + windows - 1)
            run, xs = values[span], x[(out.row + row) % len(x)][span]
            anchor, slope = _chord(run, xs, window) if pending[row, segment] else (-1, 0.0)
            if anchor < 0:
                unfinished |= pending[row, segment]
                finish(stage, staged, window, column, out)
                staged = 0
                continue
            pending[row, segment] = False
            column = (out.row + row) * len(values) + start + window - 1
            x0, y0, sums = position(anchor, 0.0, xs), np.float64(run[anchor]), NOTHING
            for i in range(windows - 1, -1, -1):
                for field in range(len(sums)):
                    lefts[unsigned(i), field] = sums[field]
                if i:
                    sums = _with(sums, run, xs, i - 1, x0, y0, slope)
            sums = NOTHING
            for i in range(windows - 1, len(run)):
                sums = _with(sums, run, xs, i, x0, y0, slope)
                j = i - window + 1
                if j >= 0:
                    slot = stage[unsigned(staged) :]
                    for field in range(len(sums)):
                        slot[field * STAGE] = sums[field] + lefts[unsigned(j), field]
                    slot[6 * STAGE] = x0 if len(xs) else anchor - j
                    slot[7 * STAGE], slot[8 * STAGE] = y0, slope
                    column, staged = column + 1, staged + 1
                    if staged == STAGE:
                        finish(stage, staged, window, column, out)
                        staged = 0
        finish(stage, staged, window, column, out)
    return unfinished


@inlined
def _with(
    sums: Sums, run: np.ndarray, xs: np.ndarray, i: int, x0: float, y0: float, slope: float
) -> Sums:
    y = run[unsigned(i)]
    return with_point(sums, position(i, 0.0, xs) - x0, y, y0, slope) if isfinite(y) else sums


@inlined
def _chord(run: np.ndarray, xs: np.ndarray, window: int) -> tuple[int, float]:
    """An index in the core and the slope from there; index -1 if they will not do."""
    core = len(run) - window
    left, right = core, window - 1
    while left < right and not isfinite(run[left]):
        left += 1
    while left < right and not isfinite(run[right]):
        right -= 1
    extreme = False
    for i in range(len(run)):
        size = abs(run[i])
        extreme |= ((size > 0) & (size < TINY)) | ((size > HUGE) & (size <= LARGEST))
    x0 = position(left, 0.0, xs)
    width = position(right, 0.0, xs) - x0
    for i in range(len(xs)):  # the chord would stray far from a value that lies far beyond it
        extreme |= abs(xs[i] - x0) >= 100 * abs(width)
    if extreme or 2 * (right - left) < window - 1 - core:
        return -1, 0.0
    return left, (run[right] - np.float64(run[left])) / width


@inlined
def put_on_stage(stage: np.ndarray, i: int, x0: float, y0: float, slope: float, sums: Sums) -> None:
    slot = stage[unsigned(i) :]
    for field in range(len(sums)):
        slot[field * STAGE] = sums[field]
    slot[6 * STAGE], slot[7 * STAGE], slot[8 * STAGE] = x0, y0, slope


@inlined
def are_accurate(stage: np.ndarray, staged: int) -> bool:
    accurate = True
    for i in range(min(staged, STAGE)):
        accurate &= is_accurate(_staged_line(stage, i), _staged_sums(stage, i))
    return accurate


@inlined
def _staged_sums(stage: np.ndarray, i: int) -> Sums:
    n, x, xx = stage[i], stage[i + STAGE], stage[i + 2 * STAGE]
    return Sums(n, x, xx, stage[i + 3 * STAGE], stage[i + 4 * STAGE], stage[i + 5 * STAGE])


@inlined
def _staged_line(stage: np.ndarray, i: int) -> Line:
    x0, y0, slope = stage[i + 6 * STAGE], stage[i + 7 * STAGE], stage[i + 8 * STAGE]
    return from_sums(x0, y0, slope, _staged_sums(stage, i))


@jitable
def finish(stage: np.ndarray, staged: int, window: int, end: int, out: Results) -> None:
    """Rows 0 to 5 of `stage` hold sums, 6 to 8 their reference lines, and the rest get results."""
    size = STAGE
    for i in range(min(staged, size)):
        line = _staged_line(stage, i)
        slope, intercept, sigma, stderr = estimates(line, 0.0)
        stage[i + 9 * size], stage[i + 10 * size] = slope, intercept
        stage[i + 11 * size], stage[i + 12 * size] = sigma, stderr
        stage[i + 15 * size], stage[i + 16 * size] = centroid(line, 0.0)
    if out.counts.size:
        for i in range(min(staged, size)):
            below, above = probabilities(stage[i + 9 * size], stage[i + 12 * size])
            stage[i + 13 * size], stage[i + 14 * size] = below, above
        used, nonfinite = out.counts[0][end - staged :], out.counts[1][end - staged :]
        for i in range(staged):
            used[i] = np.int32(stage[i])
            nonfinite[i] = window - np.int32(stage[i])
    for row in range(len(out.fields)):
        source, target = stage[(9 + out.field + row) * size :], out.fields[row][end - staged :]
        for i in range(staged):
            target[i] = source[i]
