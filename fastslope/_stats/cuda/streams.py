"""Streams of values, k at a time. A push is one launch; the work of a result waits for a read."""

import math
import sys
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._core.state import State
from fastslope._stats.cuda.fits import fit_program, fit_rings, summarise
from fastslope._stats.cuda.select import select_rows
from fastslope._stats.cuda.statistics import (
    BLOCK,
    LINE,
    WARP,
    Tables,
    as_losses,
    for_each,
    program,
    trend_tables,
)


class _Store(ABC):
    """`memory` is everything that a captured graph points to."""

    def __init__(self, device: Gpu, kernel: str, rows: Array, *sizes: int) -> None:
        self.device, self.pushed = device, device.xp.zeros(len(rows), np.int64)
        self.memory = (rows, self.pushed)
        threads = WARP if len(rows) <= WARP else BLOCK
        code, blocks = program("streams.cu", rows.dtype, threads), -(-len(rows) // threads)
        self._push = code.bind(device, kernel, blocks, rows, self.pushed, len(rows), *sizes)

    def push(self, value: Any) -> None:
        self._push(*as_losses(value))

    def take_over(self, other: "_Store") -> None:
        for ours, theirs in zip(self.memory, other.memory, strict=True):
            ours[...] = theirs

    def _count(self) -> int:
        return self.device.to_host(self.pushed[:1]).item()

    def _resume(self, state: State) -> None:
        self.pushed.fill(state["count"] - state["values"].shape[1])
        if state["values"].size:
            self.extend(self.device.xp.asarray(state["values"]))

    @abstractmethod
    def extend(self, values: Array) -> None: ...


class Totals(_Store):
    """The fit to all values, in constant memory."""

    def __init__(self, device: Gpu, series: int) -> None:
        self.lines = device.xp.zeros((series, LINE), np.float64)
        super().__init__(device, "push_totals", self.lines)

    def push(self, value: Any, x: float | None = None) -> None:
        self._push(*as_losses(value), math.nan if x is None else x)

    def extend(self, values: Array, x: Array = None) -> None:
        parts = summarise(self.device, values, None if x is None else x[None], 1.0, None)
        code = fit_program(values.dtype, x is not None)
        for_each(code, self.device, "append_fits", len(values), *parts, *self.memory)

    def trends(self) -> Tables:
        rows = len(self.lines)
        code, tables = fit_program(self.lines.dtype), trend_tables(self.device, rows)
        for_each(code, self.device, "write_totals", rows, *self.memory, rows, *tables)
        return tables

    def state(self) -> State:
        lines = self.device.to_host(self.lines)
        return {"count": self._count(), "values": np.empty((len(lines), 0)), "lines": lines}

    def restore(self, state: State) -> None:
        self.lines[...] = self.device.xp.asarray(state["lines"])
        self._resume(state)


class Window(_Store):
    """The last `capacity` values. Slots not yet written hold NaN, which no selection counts."""

    def __init__(self, device: Gpu, series: int, capacity: int, quantile: float) -> None:
        self.ring = device.xp.full((series, capacity), np.nan, np.float64)
        self.capacity, self.quantile = capacity, quantile
        super().__init__(device, "push_rings", self.ring, capacity)

    def extend(self, values: Array) -> None:
        self.pushed += values.shape[1]
        y = self.device.xp.ascontiguousarray(values[:, -self.capacity :])
        arguments = (*self.memory, len(y), self.capacity, y, y.shape[1])
        for_each(program("streams.cu", y.dtype), self.device, "extend_rings", y.size, *arguments)

    def grown(self, capacity: int) -> "Window":
        """The same values in a larger window. This one must not have wrapped round."""
        larger = Window(self.device, len(self.ring), capacity, self.quantile)
        larger.ring[:, : self.capacity] = self.ring
        larger.pushed[...] = self.pushed
        return larger

    def cutoffs(self) -> Array:
        return select_rows(self.device, self.ring, self.quantile)

    def trends(self) -> Tables:
        return fit_rings(self.device, self.ring, None, self.quantile, self.pushed)

    def state(self) -> State:
        return ring_state(self.device.to_host(self.ring), self._count())

    def restore(self, state: State) -> None:
        self._resume(state)


def ring_state(ring: np.ndarray, count: int) -> State:
    """The saved form of ring buffers. Only the CPU has a use for the ceilings."""
    head = count % ring.shape[1]
    values = np.concatenate((ring[:, head:count], ring[:, :head]), axis=1)
    return {"count": count, "values": values, "ceilings": np.full(len(ring), sys.float_info.max)}
