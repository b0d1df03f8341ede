"""Streams of values, k at a time. A push is one launch; the work of a result waits for a read."""

import math
import sys
from typing import Any

import numpy as np

from fastslope._core.atomic import uninterrupted
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._core.state import State
from fastslope._stats.cuda.fits import fit, fit_program, summarise
from fastslope._stats.cuda.select import select_rows
from fastslope._stats.cuda.statistics import (
    BLOCK,
    LINE,
    WARP,
    Tables,
    as_losses,
    divide_up,
    for_each,
    program,
    trend_tables,
)
from fastslope._stats.store import Design, Store, in_order, origin_of, positions_state


def new_store(device: Gpu, design: Design) -> Store:
    return (Totals if design.totals else Window if design.window else History)(device, design)


class _Rows:
    """A row and a count for each series, and the kernel that pushes to them."""

    def __init__(self, device: Gpu, kernel: str, rows: Array, *sizes: int) -> None:
        self.device, self.rows, self.pushed = device, rows, device.xp.zeros(len(rows), np.int64)
        threads = WARP if len(rows) <= WARP else BLOCK
        code, blocks = program("streams.cu", rows.dtype, threads), divide_up(len(rows), threads)
        self.push = code.bind(device, kernel, blocks, rows, self.pushed, len(rows), *sizes)

    def count(self) -> int:
        return self.device.to_host(self.pushed[:1]).item()


class _Rings(_Rows):
    """Slots not yet written hold NaN, which no selection counts."""

    def __init__(self, device: Gpu, series: int, capacity: int) -> None:
        rows = device.xp.full((series, capacity), np.nan, np.float64)
        super().__init__(device, "push_rings", rows, capacity)

    def extend(self, values: Array) -> None:
        self.pushed += values.shape[1]
        y = self.device.xp.ascontiguousarray(values[:, -self.rows.shape[1] :])
        arguments = (self.rows, self.pushed, *self.rows.shape, y, y.shape[1])
        for_each(program("streams.cu", y.dtype), self.device, "extend_rings", y.size, *arguments)

    def load(self, values: np.ndarray, count: int) -> None:
        self.rows.fill(np.nan)
        self.pushed.fill(count - values.shape[1])
        if values.size:
            self.extend(self.device.xp.asarray(values))

    def grown(self, capacity: int) -> "_Rings":
        """The same values in larger rings. These must not have wrapped round."""
        larger = _Rings(self.device, len(self.rows), capacity)
        larger.rows[:, : self.rows.shape[1]] = self.rows
        larger.pushed[...] = self.pushed
        return larger


def _refuse_capture(device: Gpu) -> None:
    if device.capturing():
        raise RuntimeError(
            "a CUDA graph would replay the same x for ever: push it outside the graph"
        )


class Totals(Store):
    """The fit to all values, in constant memory."""

    device: Gpu

    def __init__(self, device: Gpu, design: Design) -> None:
        super().__init__(device, design)
        lines = device.xp.zeros((design.series, LINE), np.float64)
        self._lines = _Rows(device, "push_totals", lines)
        self._memory = (lines, self._lines.pushed)

    def push(self, value: Any, x: float | None) -> None:
        if x is not None:
            _refuse_capture(self.device)
        self._lines.push(*as_losses(value), math.nan if x is None else x)

    def extend(self, values: Array, x: Array) -> None:
        parts = summarise(self.device, values, None if x is None else x[None])
        code = fit_program(values.dtype, x is not None)
        for_each(code, self.device, "append_fits", len(values), *parts, *self._memory)

    def count(self) -> int:
        return self._lines.count()

    def trends(self) -> Tables:
        rows = self.design.series
        code, tables = fit_program(self._lines.rows.dtype), trend_tables(self.device, rows)
        for_each(code, self.device, "write_totals", rows, *self._memory, rows, *tables)
        return tables

    def _state(self) -> State:
        lines = self.device.to_host(self._lines.rows)
        state = {"count": self.count(), "values": np.empty((len(lines), 0)), "lines": lines}
        return state | positions_state(np.empty(0), self.origin)

    @uninterrupted
    def _load(self, state: State) -> None:
        xp, values, self.origin = self.device.xp, state["values"], origin_of(state)
        self._lines.rows[...] = xp.asarray(state["lines"]) if state["count"] else 0.0
        self._lines.pushed.fill(state["count"] - values.shape[1])
        if values.size:
            self.extend(xp.asarray(values), self.origin and xp.asarray(state["positions"]))


class Window(Store):
    """The last values, and in a second ring their positions if they have any."""

    device: Gpu

    def __init__(self, device: Gpu, design: Design) -> None:
        super().__init__(device, design)
        self._ys = _Rings(device, design.series, design.capacity_for(0))
        self._xs: Any = None

    def push(self, value: Any, x: float | None) -> None:
        if x is None:
            self._ys.push(*as_losses(value))
        else:
            self._push_both(value, x)

    @uninterrupted
    def _push_both(self, value: Any, x: float) -> None:
        _refuse_capture(self.device)
        self._ys.push(*as_losses(value))
        self._xs.push(*as_losses(x))

    @uninterrupted
    def extend(self, values: Array, x: Array) -> None:
        self._ys.extend(values)
        if x is not None:
            self._xs.extend(x[None])

    def count(self) -> int:
        return self._ys.count()

    def cutoffs(self) -> Array:
        return select_rows(self.device, self._ys.rows, self.design.quantile)

    def trends(self) -> Tables:
        design, ys, xs = self.design, self._ys, self.origin and self._xs.rows
        return fit(self.device, ys.rows, xs, design.quantile, design.correlated, ys.pushed)

    def _state(self) -> State:
        count, to_host = self.count(), self.device.to_host
        xs = in_order(to_host(self._xs.rows)[0], count) if self.origin else np.empty(0)
        return ring_state(to_host(self._ys.rows), count) | positions_state(xs, self.origin)

    @uninterrupted
    def _load(self, state: State) -> None:
        self.origin = origin_of(state)
        self._ys.load(state["values"], state["count"])
        if self.origin:
            self._xs = self._xs or _Rings(self.device, 1, self._ys.rows.shape[1])
            self._xs.load(state["positions"][None], state["count"])


class History(Window):
    """Every value so far: a window that moves into one twice the size before it can fill."""

    _held = 0  # no less than the count, which the host would have to wait for

    def _reserve(self, extra: int) -> None:
        if self.device.capturing():
            raise RuntimeError("a CUDA graph cannot make room for more values: give a window")
        capacity = self.design.capacity_for(self._held + extra)
        if capacity > self._ys.rows.shape[1]:
            self._ys, self._xs = self._ys.grown(capacity), self._xs and self._xs.grown(capacity)
        self._held += extra

    def push(self, value: Any, x: float | None) -> None:
        self._reserve(1)
        super().push(value, x)

    def extend(self, values: Array, x: Array) -> None:
        self._reserve(values.shape[1])
        super().extend(values, x)

    @uninterrupted
    def _load(self, state: State) -> None:
        self._held, capacity = state["count"], self.design.capacity_for(state["count"])
        self._ys, self._xs = _Rings(self.device, self.design.series, capacity), None
        super()._load(state)


def ring_state(ring: np.ndarray, count: int) -> State:
    """The saved form of ring buffers. Only the CPU has a use for the ceilings."""
    ceilings = np.full(len(ring), sys.float_info.max)
    return {"count": count, "values": in_order(ring, count), "ceilings": ceilings}
