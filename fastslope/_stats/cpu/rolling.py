"""Fits to every window of a series.

Windows are taken a segment at a time. Those of a segment share a core, and each is the core plus
some values to its left and some to its right. Sums run outwards from the core, so nothing is ever
subtracted, and they are of residuals from the core's chord, which lies close to every such fit.

Three kernels go from fast to general. Each does the segments flagged `pending` that it can do
accurately, clears their flags, and says whether any are left.
"""

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._compile.jit import inlined, jitable
from fastslope._stats.cpu import tree
from fastslope._stats.cpu.summarise import HUGE, LARGEST, NOTHING, TINY, with_point, write_trend
from fastslope._stats.line import (
    Line,
    Sums,
    centroid,
    estimates,
    from_sums,
    probabilities,
)
from fastslope.ops import fma, isfinite

unsigned = np.uintp  # an index of this type needs no test for wrapping around
# Windows' sums are gathered in rows of this length, so that divisions and roots run in vectors.
STAGE = 128
STAGE_SIZE = 17 * STAGE


@jitable
def segment_length(window: int) -> int:
    """How many windows share a core of an eighth of their length."""
    return window - max(window // 8, 2) + 1


@inlined
def _segment(values: np.ndarray, window: int, segment: int) -> tuple[int, int]:
    """Where its first window starts, and how many windows it has."""
    start = segment * segment_length(window)
    return start, min(segment_length(window), len(values) - window + 1 - start)


@on_values(nogil=True)
def finite_slopes(
    tile: np.ndarray,
    window: int,
    first: int,
    last: int,
    pending: np.ndarray,
    out: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Slopes alone, where every value is finite."""
    unfinished = False
    per_spread = 12.0 / (window * (float(window) * window - 1.0))
    for row in range(len(tile)):
        values = tile[row]
        for segment in range(first, last):
            start, windows = _segment(values, window, segment)
            run = values[start : start + window + windows - 1]
            slopes = out[row][start + window - 1 :]
            pending[row, segment] = not _slopes(run, window, per_spread, slopes, scratch)
            unfinished |= pending[row, segment]
    return unfinished


@inlined
def _slopes(
    run: np.ndarray, window: int, per_spread: float, out: np.ndarray, rights: np.ndarray
) -> bool:
    core = len(run) - window  # where it starts, and how many values lie on each side of it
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
    rights[0] = moment
    left_total = left_moment = left_dx = 0.0
    out[core] = 0.0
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
    for j in range(core + 1):
        out[j] = fma(out[j] + rights[j], per_spread, slope)
    return abs(moment) + abs(left_moment) < LARGEST / 4


@on_values(nogil=True)
def ordinary_fits(
    tile: np.ndarray,
    window: int,
    first: int,
    last: int,
    pending: np.ndarray,
    at: int,
    counts: np.ndarray,
    fields: np.ndarray,
    lefts: np.ndarray,
    stage: np.ndarray,
) -> bool:
    """Where the core's ends are mostly finite and no square overflows or underflows."""
    unfinished = False
    for row in range(len(tile)):
        values = tile[row]
        column = staged = 0  # the staged windows come just before this column of the tables
        for segment in range(first, last):
            start, windows = _segment(values, window, segment)
            run = values[start : start + window + windows - 1]
            anchor, y0, slope = _chord(run, window) if pending[row, segment] else (-1, 0.0, 0.0)
            if anchor < 0:
                unfinished |= pending[row, segment]
                _finish(stage, staged, window, column, counts, fields)
                staged = 0
                continue
            pending[row, segment] = False
            column = at + row * len(values) + start + window - 1
            sums = NOTHING
            for i in range(windows - 1, -1, -1):
                for field in range(len(sums)):
                    lefts[unsigned(i), field] = sums[field]
                if i:
                    sums = with_point(sums, float(i - 1 - anchor), run[unsigned(i - 1)], y0, slope)
            sums = NOTHING
            for i in range(windows - 1, len(run)):
                sums = with_point(sums, float(i - anchor), run[unsigned(i)], y0, slope)
                j = i - window + 1
                if j >= 0:
                    slot = stage[unsigned(staged) :]
                    for field in range(len(sums)):
                        slot[field * STAGE] = sums[field] + lefts[unsigned(j), field]
                    slot[6 * STAGE], slot[7 * STAGE], slot[8 * STAGE] = anchor - j, y0, slope
                    column, staged = column + 1, staged + 1
                    if staged == STAGE:
                        _finish(stage, staged, window, column, counts, fields)
                        staged = 0
        _finish(stage, staged, window, column, counts, fields)
    return unfinished


@inlined
def _chord(run: np.ndarray, window: int) -> tuple[int, float, float]:
    """A position in the core, its value and the slope from it; position -1 if they will not do."""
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
    if extreme or 2 * (right - left) < window - 1 - core:
        return -1, 0.0, 0.0
    y0 = np.float64(run[left])
    return left, y0, (run[right] - y0) / (right - left)


@jitable
def _finish(
    stage: np.ndarray, staged: int, window: int, end: int, counts: np.ndarray, fields: np.ndarray
) -> None:
    """Rows 0 to 5 of `stage` hold sums, 6 to 8 their reference lines, and the rest get results."""
    size = STAGE
    for i in range(min(staged, size)):
        n, x, xx = stage[i], stage[i + size], stage[i + 2 * size]
        sums = Sums(n, x, xx, stage[i + 3 * size], stage[i + 4 * size], stage[i + 5 * size])
        line = from_sums(stage[i + 6 * size], stage[i + 7 * size], stage[i + 8 * size], sums)
        slope, intercept, sigma, stderr = estimates(line, 0.0)
        stage[i + 9 * size], stage[i + 10 * size] = slope, intercept
        stage[i + 11 * size], stage[i + 12 * size] = sigma, stderr
        stage[i + 15 * size], stage[i + 16 * size] = centroid(line, 0.0)
    if len(fields) > 1:
        for i in range(min(staged, size)):
            below, above = probabilities(stage[i + 9 * size], stage[i + 12 * size])
            stage[i + 13 * size], stage[i + 14 * size] = below, above
        used, nonfinite = counts[0][end - staged :], counts[1][end - staged :]
        for i in range(staged):
            used[i] = np.int32(stage[i])
            nonfinite[i] = window - np.int32(stage[i])
    for field in range(len(fields)):
        source, target = stage[(9 + field) * size :], fields[field][end - staged :]
        for i in range(staged):
            target[i] = source[i]


@jitable
def _write(
    counts: np.ndarray, fields: np.ndarray, at: int, line: Line, nonfinite: int, origin: float
) -> None:
    """A table of one row takes the slopes alone."""
    if len(fields) == 1:
        fields[0, at] = estimates(line, origin)[0]
    else:
        write_trend(counts, fields, at, line, nonfinite, origin)


@on_values(nogil=True)
def any_fits(
    tile: np.ndarray,
    window: int,
    first: int,
    last: int,
    pending: np.ndarray,
    at: int,
    counts: np.ndarray,
    fields: np.ndarray,
    cutoffs: np.ndarray,
    ring: np.ndarray,
    nodes: np.ndarray,
) -> None:
    """By the streaming tree. Each window keeps its values up to its cut-off, if those are given."""
    for row in range(len(tile)):
        values = tile[row]
        count = 0
        tree.forget(nodes)
        for segment in range(first, last):
            if not pending[row, segment]:
                continue
            start, windows = _segment(values, window, segment)
            for end in range(start + window, start + window + windows):
                for i in range(max(count, end - window), end):
                    ring[i % window] = values[i]
                count = end
                column = at + row * len(values) + end - 1
                cutoff = cutoffs[column] if len(cutoffs) else LARGEST
                line, finite = tree.summary(nodes, ring, ring[:0], end - window, end, cutoff)
                _write(counts, fields, column, line, window - finite, float(end - window))
