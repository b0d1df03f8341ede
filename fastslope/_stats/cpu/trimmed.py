"""Fits to every window of a series that leave out the values above each window's cut-off.

Windows are taken a batch at a time. The streaming tree sums the core that they share, up to the
lowest of their cut-offs. That leaves a few values in doubt: those at the edges, and a band of the
core's between the lowest cut-off and the highest. Each window sums its share of these by itself.

It is also the general route for plain fits, as it is accurate for any values.
"""

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._compile.jit import inlined
from fastslope._stats.cpu import tree
from fastslope._stats.cpu.rolling import Results, segment_at
from fastslope._stats.cpu.summarise import LARGEST, count_finite, summarise, trend_fields
from fastslope._stats.line import merge

BATCH = 32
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
) -> None:
    """`cutoffs` may be empty. `rings` and `doubts` have a row for values and one for positions."""
    ring, x_ring = rings[0], rings[1][: x.shape[1]]
    for row in range(len(tile)):
        values, xs = tile[row], x[(out.row + row) % len(x)]
        offset, written = (out.row + row) * len(values) + window - 1, 0
        tree.forget(nodes)
        for segment in range(first, last):
            start, windows = segment_at(values, window, segment)
            stop, singly_until = start + windows * pending[row, segment], 0
            while start < stop:
                size = 1 if start < singly_until else min(BATCH, stop - start)
                core, end = start + size - 1, start + window
                for i in range(max(written, start), end):
                    ring[i % window] = values[i]
                    if len(xs):
                        x_ring[i % window] = xs[i]
                written = end
                low, high = _extremes(cutoffs[offset + start : offset + start + size])
                shared, finite = tree.summary(nodes, ring, x_ring, core, end, low)
                band = tree.find(nodes, ring, core, end, low, high, steps[size - 1 :][:BAND])
                if band < 0:
                    singly_until = start + size
                    continue
                for i in range(size - 1):
                    steps[i], steps[size - 1 + band + i] = start + i, end + i
                for i in range(2 * (size - 1) + band):
                    doubts[0, i] = values[steps[i]]
                    doubts[1, i] = xs[steps[i]] if len(xs) else steps[i]
                for i in range(size):
                    column, own = offset + start + i, slice(i, i + size - 1 + band)
                    cutoff = cutoffs[column] if len(cutoffs) else LARGEST
                    line = merge(shared, summarise(doubts[0][own], 0.0, cutoff, doubts[1][own]))
                    fields = trend_fields(line, 0.0 if len(xs) else float(start + i))
                    for field in range(len(out.fields)):
                        out.fields[field, column] = fields[out.field + field]
                    if out.counts.size:
                        nonfinite = window - (finite - band + count_finite(doubts[0][own]))
                        out.counts[0, column], out.counts[1, column] = line.n, nonfinite
                start += size


@inlined
def _extremes(cutoffs: np.ndarray) -> tuple[float, float]:
    """A window with no finite value has NaN, and keeps nothing under any cut-off."""
    low, high = LARGEST, -LARGEST
    for cutoff in cutoffs:
        low, high = cutoff if cutoff < low else low, cutoff if cutoff > high else high
    return low, high
