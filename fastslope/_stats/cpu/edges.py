"""A stream's fit at every step, in constant time.

For a `stride` of steps, the windows share a core, whose summary is taken once. Each is that core
plus a few values at its edges, which enter as sums of residuals from the core's line. As in
rolling.py, nothing is subtracted. Strides begin at fixed counts, so a result does not depend on
when earlier ones were read.
"""

from typing import Any

import numpy as np

from fastslope._compile.jit import inlined, jitable, returns_view
from fastslope._compile.memory import row_at
from fastslope._stats.cpu import tree
from fastslope._stats.cpu.record import folded_of, positions_of, ring_of
from fastslope._stats.cpu.summarise import (
    LARGEST,
    NOTHING,
    is_accurate,
    is_kept,
    read_line,
    summarise,
    with_point,
    write_line,
)
from fastslope._stats.line import Line, Sums, from_sums, merge, to_sums

STRIDE = 64  # the longest
# A row of `edges`: the count at which its core ends, and up to which `RIGHT` has been summed; the
# ceiling above which values are left out; the reference line; the sums of the core and its right
# edge; and for each step, those of the left.
END, SUMMED, CEILING, X0, Y0, SLOPE, RIGHT = range(7)
SUMS = len(Sums._fields)
LEFTS = RIGHT + SUMS


def stride_for(window: int | None) -> int:
    """A core has at least an eighth of the window, so that its line runs close to all of it."""
    if window is None or window > tree.SHORT:
        return STRIDE
    return min(STRIDE // 2, window - max(window // 8, 2) + 1)


def allocate(series: int, window: int | None) -> np.ndarray:
    edges = np.empty((series, LEFTS + (SUMS * stride_for(window) if window else 0)))
    edges[:, END], edges[:, CEILING] = -STRIDE, LARGEST
    return edges


@returns_view
def _edge_of(store: Any, row: int) -> np.ndarray:
    return row_at(store.edges, row, (store.edge_size,), np.float64)


@inlined
def ceiling_of(store: Any, row: int) -> float:
    return _edge_of(store, row)[CEILING]


@inlined
def start_over(store: Any, row: int, ceiling: float) -> None:
    edge = _edge_of(store, row)
    edge[END], edge[CEILING] = -STRIDE, ceiling


@jitable
def line_of(store: Any, row: int) -> Line:
    """Rows of `edges` beyond the number of series are further fits to the last series."""
    x0, y0, slope, sums = sums_of(store, row)
    line = from_sums(x0, y0, slope, sums)
    if is_accurate(line, sums):
        return line
    return _between(store, row, _first_step(store, store.count), store.count)


@inlined
def sums_of(store: Any, row: int) -> tuple[float, float, float, Sums]:
    """The arguments of `from_sums`."""
    count, edge = store.count, _edge_of(store, row)
    if count - edge[END] >= store.stride:
        _begin_stride(store, row)
    sums, at = _read_sums(edge, RIGHT), int(edge[SUMMED])
    while at < count:
        sums, at = _with_step(sums, store, row, at, edge), at + 1
    write_line(edge, RIGHT, sums)
    edge[SUMMED] = count
    if not store.lines:
        left = _read_sums(edge, LEFTS + SUMS * (count - int(edge[END])))
        n, x, xx, r, xr, rr = sums
        sums = Sums(n + left.n, x + left.x, xx + left.xx, r + left.r, xr + left.xr, rr + left.rr)
    return edge[X0], edge[Y0], edge[SLOPE], sums


@inlined
def _first_step(store: Any, count: int) -> int:
    return 0 if store.lines else max(count - store.capacity, 0)


@jitable
def _begin_stride(store: Any, row: int) -> None:
    count, edge = store.count, _edge_of(store, row)
    end = count - (count - store.folded) % store.stride
    first = _first_step(store, end + store.stride - 1)
    core = _between(store, row, first, end)
    slope, sums = to_sums(core)
    edge[END] = edge[SUMMED] = end
    edge[X0], edge[Y0], edge[SLOPE] = core.x0, core.y0 if core.n else np.nan, slope
    write_line(edge, RIGHT, sums)
    if not store.lines:
        sums = NOTHING
        for step in range(end + store.stride - 1, count - 1, -1):
            if _first_step(store, step) < first:
                first -= 1
                sums = _with_step(sums, store, row, first, edge)
            write_line(edge, LEFTS + SUMS * (step - end), sums)


@inlined
def _with_step(sums: Sums, store: Any, row: int, step: int, edge: np.ndarray) -> Sums:
    slot = np.uintp(step - store.folded) % np.uintp(store.capacity)
    x = positions_of(store)[slot] if store.xs else float(step)
    y = ring_of(store, min(row, store.series - 1))[slot]
    kept = is_kept(y, edge[CEILING])
    return with_point(sums, x - edge[X0], y, edge[Y0], edge[SLOPE]) if kept else sums


@inlined
def _read_sums(edge: np.ndarray, at: int) -> Sums:
    sums = edge[np.uintp(at) :]
    return Sums(sums[0], sums[1], sums[2], sums[3], sums[4], sums[5])


@jitable
def _between(store: Any, row: int, first: int, end: int) -> Line:
    """The summary of a range of steps, by the general route."""
    if store.lines:
        return total_line(store, row, end)
    nodes = tree.nodes_at(store.cores, row, store.leaves)
    ring, ceiling = ring_of(store, min(row, store.series - 1)), ceiling_of(store, row)
    return tree.summary(nodes, ring, positions_of(store), first, end, ceiling)[0]


@jitable
def total_line(store: Any, row: int, end: int) -> Line:
    """Of the folded values, and of those in the ring up to step `end`."""
    waiting = ring_of(store, row)[: end - store.folded]
    recent = summarise(waiting, float(store.folded), LARGEST, positions_of(store))
    return merge(read_line(folded_of(store, row), 0), recent)
