"""What streams do to their record. These kernels hold the GIL, so threads cannot tear an index.

A push only writes to a ring. Trees and heaps catch up when they are read.
"""

import functools
from typing import Any

import numpy as np
from numba import types

from fastslope._compile.bound import READS_FIELD, TAKES_POINT, TAKES_VALUE
from fastslope._compile.entry import Entry, call_kernel, on_values
from fastslope._compile.jit import inlined, jitable, returns_view
from fastslope._compile.memory import pointer, record, row_at
from fastslope._stats import trend
from fastslope._stats.cpu import correlation, edges, heaps, rolling, select, tree
from fastslope._stats.cpu.record import STORE, folded_of, positions_of, ring_of
from fastslope._stats.cpu.summarise import LARGEST, Tables, read_line, write_line, write_trend
from fastslope._stats.line import EMPTY, Line, estimates, merge, probabilities, shifted
from fastslope._stats.positions import LIMIT


@inlined
def _has_room(store: Any, address: int) -> bool:
    if store.count == store.limit and store.fold:
        call_kernel(store.fold, np.bool_, (address,))
    return store.count < store.limit


@inlined
def append(store: Any, y: float) -> None:
    ring_of(store, 0)[np.uintp(store.count - store.folded) % np.uintp(store.capacity)] = y
    store.count += 1


def _push(address: int, y: float) -> bool:
    """True, with nothing done, if Python must first make room or see to the positions."""
    store = record(address, STORE)
    if store.xs or not _has_room(store, address):
        return True
    append(store, y)
    return False


def _push_at(address: int, y: float, x: float) -> bool:
    store = record(address, STORE)
    if not (store.xs and -LIMIT < x < LIMIT and _has_room(store, address)):
        return True
    positions_of(store)[(store.count - store.folded) % store.capacity] = x
    append(store, y)
    return False


@on_values(layout="A")
def extend(values: np.ndarray, xs: np.ndarray, address: int) -> bool:
    """As pushes would, so that both give the same bits. It declines as `_push` does."""
    store, size = record(address, STORE), values.shape[1]
    if (store.count + size > store.limit and not store.fold) or (store.xs != 0) != (len(xs) > 0):
        return True
    start = 0 if store.lines else max(size - store.capacity, 0)
    store.count += start
    while start < size and _has_room(store, address):
        slot = (store.count - store.folded) % store.capacity
        taken = min(store.capacity - slot, size - start)
        for row in range(len(values)):
            ring = ring_of(store, row)
            for i in range(taken):
                ring[np.uintp(slot + i)] = values[row, np.uintp(start + i)]
        for i in range(taken if store.xs else 0):
            positions_of(store)[slot + i] = xs[start + i]
        store.count += taken
        start += taken
    return False


def _fold(address: int) -> bool:
    """Empties the rings of a store of totals into its lines."""
    store = record(address, STORE)
    for row in range(store.series):
        line = edges.total_line(store, row, store.count)
        write_line(folded_of(store, row), 0, line)
        edges.start_over(store, row, LARGEST)
    store.folded, store.limit = store.count, store.count + store.capacity
    return False


@on_values()
def append_lines(later: np.ndarray, shift: float, lines: np.ndarray) -> None:
    for row in range(len(lines)):
        line = shifted(read_line(later[row], 0), shift)
        write_line(lines[row], 0, merge(read_line(lines[row], 0), line))


@jitable
def clear(store: Any) -> None:
    store.count = store.folded = 0
    for row in range(store.series):
        if store.lines:
            write_line(folded_of(store, row), 0, EMPTY)
            store.limit = store.capacity
        if store.trimmed:
            tree.forget(tree.nodes_at(store.trimmed, row, store.leaves))
    for row in range(store.edge_rows):
        edges.start_over(store, row, LARGEST)
        if store.cores:
            tree.forget(tree.nodes_at(store.cores, row, store.leaves))
    for index in range(store.series * heaps.SIZES if store.sizes else 0):
        pointer(store.sizes, np.int64)[index] = 0


def _clear(address: int) -> bool:
    """True, with nothing done, if a new store would have other arrays than this one has."""
    store = record(address, STORE)
    if not store.altered:
        clear(store)
    return store.altered != 0


@inlined
def _heaps_of(store: Any, row: int) -> heaps.Heaps:
    size = store.capacity
    return heaps.Heaps(
        row_at(store.keys, row, (2, size + heaps.WAYS), np.float64),
        row_at(store.slots, row, (2, size), np.int32),
        row_at(store.places, row, (size,), np.int32),
        row_at(store.sizes, row, (heaps.SIZES,), np.int64),
    )


@inlined
def cutoff(store: Any, row: int) -> float:
    order, ring, count = _heaps_of(store, row), ring_of(store, row), store.count
    size, new = min(count, len(ring)), count - order.sizes[heaps.ASKED]
    order.sizes[heaps.ASKED] = count
    # After many new values, one selection costs less than taking each into the heaps.
    if new > 1 and new * 16 >= size:
        scratch = row_at(store.scratch, 0, (select.SAMPLE + size,), np.float64)
        return select.select(ring[:size], store.quantile, scratch)
    heaps.catch_up(order, ring, count, store.quantile)
    return heaps.cutoff(order)


def _quantiles(address: int, _: int) -> float:
    """Writes each series' to `results`, and returns the last."""
    store, found = record(address, STORE), 0.0
    for row in range(store.series):
        pointer(store.results, np.float64)[row] = found = cutoff(store, row)
    return found


@functools.cache
def trend_reader(trimmed: bool, correlated: bool) -> Entry:
    """Returns one field of the first series, or writes `ALL_FIELDS` of all to `results`."""

    def read(address: int, field: int) -> float:
        store = record(address, STORE)
        series, count, xs = store.series, store.count, positions_of(store)
        size = count if store.lines else min(count, store.capacity)
        counts, fields = _tables_of(store, 8 + correlated)
        for row in range(series):
            if trimmed:
                ceiling = cutoff(store, row)
                nodes, ring = tree.nodes_at(store.trimmed, row, store.leaves), ring_of(store, row)
                line, finite = tree.summary(nodes, ring, xs, count - size, count, ceiling)
            else:
                ceiling, line = LARGEST, edges.line_of(store, row)
                finite = int(line.n)
            if field != trend.ALL_FIELDS and not correlated:
                return _field_of(line, field)
            origin = 0.0 if store.xs else float(count - size)
            write_trend(counts, fields, row, line, size - finite, origin)
            if correlated:
                ring, oldest = ring_of(store, row)[:size], (count - size) % store.capacity
                correlation.revise(ring, xs, oldest, ceiling, int(line.n), fields[:, row])
        return fields[max(field - trend.SLOPE, 0), 0]

    return Entry(read, READS_FIELD, f"{trimmed}{correlated}")


def _read_many(address: int, _: int) -> float:
    """A plain `trend_reader`'s `ALL_FIELDS`, bit for bit, with many series in each vector."""
    store = record(address, STORE)
    size = store.count if store.lines else min(store.count, store.capacity)
    origin = 0.0 if store.xs else float(store.count - size)
    counts, fields = _tables_of(store, 8)
    stage = row_at(store.scratch, 0, (rolling.STAGE_SIZE,), np.float64)
    for first in range(0, store.series, rolling.STAGE):
        staged = min(rolling.STAGE, store.series - first)
        for i in range(staged):
            x0, y0, slope, sums = edges.sums_of(store, first + i)
            rolling.put_on_stage(stage, i, x0 - origin, y0, slope, sums)
        rolling.finish(stage, staged, size, first + staged, rolling.Results(counts, fields, 0, 0))
        for i in range(0 if size < 2**31 and rolling.are_accurate(stage, staged) else staged):
            line = edges.line_of(store, first + i)
            write_trend(counts, fields, first + i, line, size - int(line.n), origin)
    return 0.0


@returns_view
def _tables_of(store: Any, fields: int) -> Tables:
    counts = row_at(store.results, 0, (2, store.series), np.int64)
    return counts, row_at(store.results + 16 * store.series, 0, (fields, store.series), np.float64)


@inlined
def _field_of(line: Line, field: int) -> float:
    slope, _, _, stderr = estimates(line, 0.0)
    if field < trend.P_DECREASING:
        return slope if field == trend.SLOPE else stderr
    below, above = probabilities(slope, stderr)
    return below if field == trend.P_DECREASING else above


PUSH = Entry(_push, TAKES_VALUE)
PUSH_AT = Entry(_push_at, TAKES_POINT)
FOLD = Entry(_fold, types.boolean(types.int64))
CLEAR = Entry(_clear, types.boolean(types.int64))
READ_MANY = Entry(_read_many, READS_FIELD)
QUANTILES = Entry(_quantiles, READS_FIELD)
