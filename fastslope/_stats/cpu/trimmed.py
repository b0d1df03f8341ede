"""Fits to every window of a series that leave out the values above each window's cut-off.

Windows are taken a batch at a time. The streaming tree sums the core that they share, up to the
lowest of their cut-offs. That leaves a few values in doubt: those at the edges, and a band of the
core's between the lowest cut-off and the highest. Each window adds its share of these to the core's
sums or, where that would not be accurate, summarises them by itself and merges the two.

It is also the general route for plain fits, as it is accurate for any values.
"""

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._compile.jit import inlined, jitable
from fastslope._stats.cpu import tree
from fastslope._stats.cpu.rolling import (
    STAGE,
    Results,
    are_accurate,
    finish,
    put_on_stage,
    segment_at,
)
from fastslope._stats.cpu.summarise import (
    LARGEST,
    NOTHING,
    count_finite,
    is_kept,
    summarise,
    trend_fields,
    with_point,
)
from fastslope._stats.line import Line, merge, to_sums
from fastslope.ops import isfinite, where

BATCH = STAGE
MERGED_BATCH = 32  # windows that summarise their own share take longer in a longer batch
BAND = 2 * BATCH  # only ties make a band longer, and then windows are taken one at a time
DOUBTS = BAND + 2 * BATCH


@on_values(nogil=True)
def any_fits(
    tile: np.ndarray,
    window: int,
    first: int,
    last: int,
    pending: np.ndarray,
    x: np.ndarray,
    out: Results,
    cutoffs: np.ndarray,
    rings: np.ndarray,
    nodes: np.ndarray,
    doubts: np.ndarray,
    steps: np.ndarray,
    stage: np.ndarray,
) -> None:
    """`cutoffs` may be empty. `rings` and `doubts` have a row for values and one for positions."""
    ring, x_ring = rings[0], rings[1][: x.shape[1]]
    for row in range(len(tile)):
        values, xs = tile[row], x[(out.row + row) % len(x)]
        offset, written = (out.row + row) * len(values) + window - 1, 0
        tree.forget(nodes)
        for segment in range(first, last):
            start, windows = segment_at(values, window, segment)
            stop = start + windows * pending[row, segment]
            fewer, until = MERGED_BATCH, 0 if len(cutoffs) else stop
            while start < stop:
                size = min(fewer if start < until else BATCH, stop - start)
                core, end = start + size - 1, start + window
                for i in range(max(written, start), end):
                    ring[i % window] = values[i]
                    if len(xs):
                        x_ring[i % window] = xs[i]
                written = end
                column = offset + start
                own_cutoffs = cutoffs[column : column + size]
                low, high = _extremes(own_cutoffs)
                shared, finite = tree.summary(nodes, ring, x_ring, core, end, low)
                band = tree.find(nodes, ring, core, end, low, high, steps[size - 1 :][:BAND])
                if band < 0:
                    fewer, until = 1, start + size
                    continue
                for i in range(size - 1):
                    steps[i], steps[size - 1 + band + i] = start + i, end + i
                ys, at = doubts[0][: 2 * (size - 1) + band], doubts[1]
                for i in range(len(ys)):
                    ys[i], at[i] = values[steps[i]], xs[steps[i]] if len(xs) else steps[i]
                origin, step = (0.0, 0.0) if len(xs) else (float(start), 1.0)
                if len(cutoffs) and _add_up(shared, ys, at, own_cutoffs, low, high, stage):
                    for i in range(size):
                        stage[6 * STAGE + i] -= origin + step * i
                    finish(stage, size, window, column + size, out)
                elif size > MERGED_BATCH:
                    fewer, until = MERGED_BATCH, start + size
                    continue
                else:
                    for i in range(size):
                        own = slice(i, i + size - 1 + band)
                        cutoff = own_cutoffs[i] if len(cutoffs) else LARGEST
                        line = merge(shared, summarise(ys[own], 0.0, cutoff, at[own]))
                        _write(out, column + i, line, origin + step * i)
                finite += count_finite(ys[: size - 1])
                for i in range(size if out.counts.size else 0):
                    out.counts[1, column + i] = window - finite
                    if i < size - 1:
                        finite += int(isfinite(ys[size - 1 + band + i])) - int(isfinite(ys[i]))
                start += size


@jitable
def _add_up(
    core: Line,
    ys: np.ndarray,
    xs: np.ndarray,
    cutoffs: np.ndarray,
    low: float,
    high: float,
    stage: np.ndarray,
) -> bool:
    """Stages each window's sums for `finish`, and says whether they are all accurate."""
    size, (slope, left), right = len(cutoffs), to_sums(core), NOTHING
    share = len(ys) - size + 1  # of the values in doubt, that lie in each window
    for i in range(size - 1, -1, -1):
        if i < size - 1 and is_kept(ys[i], low):
            left = with_point(left, xs[i] - core.x0, ys[i], core.y0, slope)
        put_on_stage(stage, i, core.x0, core.y0, slope, left)
    for i in range(1, size):
        if is_kept(ys[share + i - 1], low):
            right = with_point(
                right, xs[share + i - 1] - core.x0, ys[share + i - 1], core.y0, slope
            )
        for field in range(len(right)):
            stage[np.uintp(field * STAGE + i)] += right[field]
    for j in range(len(ys)):
        y = ys[j]
        if low < y <= high:
            terms, first = (
                with_point(NOTHING, xs[j] - core.x0, y, core.y0, slope),
                max(j - share + 1, 0),
            )
            sums, ceilings = stage[first:], cutoffs[first : j + 1]
            for field in range(len(terms)):
                row, term = sums[field * STAGE :], terms[field]
                for i in range(len(ceilings)):
                    row[i] += where(y <= ceilings[i], term, 0.0)
    return core.n > 0 and are_accurate(stage, size)


@inlined
def _write(out: Results, column: int, line: Line, origin: float) -> None:
    fields = trend_fields(line, origin)
    for field in range(len(out.fields)):
        out.fields[field, column] = fields[out.field + field]
    if out.counts.size:
        out.counts[0, column] = line.n


@inlined
def _extremes(cutoffs: np.ndarray) -> tuple[float, float]:
    """A window with no finite value has NaN, and keeps nothing under any cut-off."""
    low, high = LARGEST, -LARGEST
    for cutoff in cutoffs:
        low, high = cutoff if cutoff < low else low, cutoff if cutoff > high else high
    return low, high
