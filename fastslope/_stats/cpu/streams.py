"""Streams of values, k at a time. Their kernels hold the GIL, so threads cannot tear an index."""

from typing import Any

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._core.devices import CPU, Device
from fastslope._core.state import State
from fastslope._stats.cpu import heaps, tree
from fastslope._stats.cpu.select import select_rows
from fastslope._stats.cpu.summarise import (
    LARGEST,
    Tables,
    read_line,
    summarise,
    trend_tables,
    write_line,
    write_trend,
)
from fastslope._stats.line import EMPTY, merge, shifted


def _slots(buffer: np.ndarray) -> Any:
    """Indexed by step. A memoryview stores a float several times faster than NumPy does."""
    return buffer[0].data if len(buffer) == 1 else buffer.T


class Totals:
    """The fit to all values, in constant memory: values wait in a block to be folded."""

    def __init__(self, device: Device, series: int) -> None:
        self.lines = np.zeros((series, len(EMPTY)))
        self.block = np.empty((series, 256 if series == 1 else 32))
        self.slots, self.capacity = _slots(self.block), self.block.shape[1]
        self.folded = self.waiting = 0

    def push(self, value: Any) -> None:
        if self.waiting == self.capacity:
            self._fold()
        self.slots[self.waiting] = value
        self.waiting += 1

    def extend(self, values: np.ndarray) -> None:
        """Folds at the same steps as `push` would, so that both give the same bits."""
        start, size = 0, values.shape[1]
        bulk = max(2**16 // self.block.size, 1) * self.capacity
        while start < size:
            if self.waiting == self.capacity:
                self._fold()
            if self.waiting == 0 and size - start > bulk:
                whole = np.ascontiguousarray(values[:, start : start + bulk], np.float64)
                _fold(whole, self.capacity, self.folded, self.lines)
                self.folded += bulk
                start += bulk
            else:
                taken = min(self.capacity - self.waiting, size - start)
                self.block[:, self.waiting : self.waiting + taken] = values[
                    :, start : start + taken
                ]
                self.waiting += taken
                start += taken

    def _fold(self) -> None:
        self.folded, self.waiting = self.folded + self.capacity, 0
        _fold(self.block, self.capacity, self.folded - self.capacity, self.lines)

    def trends(self) -> Tables:
        counts, fields = trend_tables(len(self.lines))
        _total_trends(self.block, self.waiting, self.folded, self.lines, counts, fields)
        return counts, fields

    def state(self) -> State:
        count, values = self.folded + self.waiting, self.block[:, : self.waiting].copy()
        return {"count": count, "values": values, "lines": self.lines.copy()}

    def restore(self, state: State) -> None:
        self.lines[:] = state["lines"]
        self.folded = state["count"] - state["values"].shape[1]
        self.extend(state["values"])


def joined(earlier: State, later: State) -> State:
    """The state of `Totals` that has seen one stream and then the other."""
    lines = earlier["lines"].copy()
    values = earlier["values"]
    _fold(values, max(values.shape[1], 1), earlier["count"] - values.shape[1], lines)
    _append(later["lines"], earlier["count"], lines)
    return {"count": earlier["count"] + later["count"], "values": later["values"], "lines": lines}


class Window:
    """The last `capacity` values. A push only writes to a ring; indexes catch up when read."""

    def __init__(self, device: Device, series: int, capacity: int, quantile: float) -> None:
        self.ring = np.empty((series, capacity))
        self.slots, self.capacity, self.quantile = _slots(self.ring), capacity, quantile
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self.nodes: np.ndarray | None = None
        self._heaps: tuple[np.ndarray, ...] | None = None
        self._last_read = 0

    def push(self, value: Any) -> None:
        self.slots[self.count % self.capacity] = value
        self.count += 1

    def extend(self, values: np.ndarray) -> None:
        count = self.count + values.shape[1]
        values = values[:, -self.capacity :]
        start = (count - values.shape[1]) % self.capacity
        before_wrap = min(self.capacity - start, values.shape[1])
        self.ring[:, start : start + before_wrap] = values[:, :before_wrap]
        self.ring[:, : values.shape[1] - before_wrap] = values[:, before_wrap:]
        self.count = count

    def grown(self, capacity: int) -> "Window":
        """The same values in a larger window."""
        larger = Window(CPU, len(self.ring), capacity, self.quantile)
        larger.restore(self.state())
        return larger

    def cutoffs(self) -> np.ndarray:
        count = self.count
        size, new, self._last_read = min(count, self.capacity), count - self._last_read, count
        # After many new values, one selection costs less than taking each into the heaps.
        if new > 1 and new * 16 >= size:
            return select_rows(self.ring, size, self.quantile)
        arrays = self._heaps = self._heaps or heaps.allocate(*self.ring.shape)
        cutoffs = np.empty(len(self.ring))
        _from_heaps(self.ring, count, self.quantile, *arrays, cutoffs)
        return cutoffs

    def tree(self) -> np.ndarray:
        nodes = self.nodes
        if nodes is None:
            nodes = self.nodes = tree.allocate(*self.ring.shape)
        return nodes

    def trends(self) -> Tables:
        series = len(self.ring)
        cutoffs = self.cutoffs() if self.quantile < 1 else np.full(series, LARGEST)
        counts, fields = trend_tables(series)
        _window_trends(self.ring, self.count, cutoffs, self.tree(), counts, fields)
        return counts, fields

    def values(self) -> np.ndarray:
        """A copy, oldest first."""
        count = max(self.count, 0)
        head = count % self.capacity
        return np.concatenate((self.ring[:, head:count], self.ring[:, :head]), axis=1)

    def state(self) -> State:
        # Where many values tie, the ceiling decides the order of a sum, and so its last bit.
        ceilings = np.full(len(self.ring), LARGEST)
        if self.nodes is not None:
            ceilings[:] = self.nodes[:, 0, tree.CEILING]
        return {"count": self.count, "values": self.values(), "ceilings": ceilings}

    def restore(self, state: State) -> None:
        self.count = state["count"] - state["values"].shape[1]
        self.extend(state["values"])
        if (state["ceilings"] < LARGEST).any():
            self.tree()[:, 0, tree.CEILING] = state["ceilings"]


@on_values()
def _fold(values: np.ndarray, block: int, first_x: int, lines: np.ndarray) -> None:
    for row in range(len(lines)):
        line = read_line(lines[row], 0)
        for start in range(0, values.shape[1], block):
            part = values[row][start : start + block]
            line = merge(line, summarise(part, float(first_x + start), LARGEST, None))
        write_line(lines[row], 0, line)


@on_values()
def _append(later: np.ndarray, shift: int, lines: np.ndarray) -> None:
    for row in range(len(lines)):
        line = shifted(read_line(later[row], 0), shift)
        write_line(lines[row], 0, merge(read_line(lines[row], 0), line))


@on_values()
def _total_trends(
    block: np.ndarray,
    waiting: int,
    folded: int,
    lines: np.ndarray,
    counts: np.ndarray,
    fields: np.ndarray,
) -> None:
    for row in range(len(lines)):
        recent = summarise(block[row][:waiting], float(folded), LARGEST, None)
        line = merge(read_line(lines[row], 0), recent)
        write_trend(counts, fields, row, line, folded + waiting - int(line.n), 0.0)


@on_values()
def _from_heaps(
    ring: np.ndarray,
    count: int,
    quantile: float,
    keys: np.ndarray,
    slots: np.ndarray,
    places: np.ndarray,
    sizes: np.ndarray,
    cutoffs: np.ndarray,
) -> None:
    for row in range(len(ring)):
        order = heaps.Heaps(keys[row], slots[row], places[row], sizes[row])
        heaps.catch_up(order, ring[row], count, quantile)
        cutoffs[row] = heaps.cutoff(order)


@on_values()
def _window_trends(
    ring: np.ndarray,
    count: int,
    cutoffs: np.ndarray,
    nodes: np.ndarray,
    counts: np.ndarray,
    fields: np.ndarray,
) -> None:
    size = min(count, ring.shape[1])
    for row in range(len(ring)):
        line = tree.summary(nodes[row], ring[row], count, cutoffs[row])
        nonfinite = size - tree.finite_count(nodes[row])
        write_trend(counts, fields, row, line, nonfinite, float(count - size))
