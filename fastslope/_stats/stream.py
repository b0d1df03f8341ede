"""What the streaming objects share: their input, their store on a device, and its state."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fastslope._core import checks, inputs
from fastslope._core.devices import CPU, Array, Device, device_named
from fastslope._core.inputs import HOST_SCALARS, MAX_WINDOW
from fastslope._core.state import Commit, State, Stateful, same, saved_array
from fastslope._stats.line import EMPTY

MAX_SERIES = 10_000_000
MAX_HELD = 1_000_000_000  # values in all the windows of one object


class History:
    """Every value so far: a window that moves into one twice the size before it can fill."""

    def __init__(self, device: Device, series: int, quantile: float) -> None:
        self._device, self._series, self._quantile = device, series, quantile
        self._count = 0
        self._window = self._empty(64)

    def _empty(self, capacity: int) -> Any:
        streams = self._device.backend("_stats.streams")
        return streams.Window(self._device, self._series, capacity, self._quantile)

    def _reserve(self, extra: int) -> None:
        if self._device.capturing():
            raise RuntimeError("a CUDA graph cannot make room for more values: give a window")
        needed = self._count + extra
        if needed > self._window.capacity:
            if needed * self._series > MAX_HELD:
                raise ValueError(f"with no window, at most {MAX_HELD:,} values can be ranked")
            self._window = self._window.grown(1 << (needed - 1).bit_length())
        self._count = needed

    def push(self, value: Any) -> None:
        self._reserve(1)
        self._window.push(value)

    def extend(self, values: Array) -> None:
        self._reserve(values.shape[1])
        self._window.extend(values)

    def restore(self, state: State) -> None:
        self._reserve(state["count"])
        self._window.restore(state)

    def trends(self) -> tuple[Array, Array]:
        return self._window.trends()

    def cutoffs(self) -> Array:
        return self._window.cutoffs()

    def state(self) -> State:
        return self._window.state()


def checked_store(state: Mapping[str, Any], series: int, held: int | None) -> State:
    """A store's saved state. It holds up to `held` values; None is the running total's."""
    count = checks.integer("state's count", state["count"])
    size = min(state["values"].shape[-1] if held is None else held, count)
    values = saved_array("values", state["values"], (series, size), np.float64)
    if held is None:
        lines = saved_array("lines", state["lines"], (series, len(EMPTY)), np.float64)
        if not np.all((lines[:, 0] >= 0) & (lines[:, 0] <= count - size)):
            raise ValueError("state is damaged: its lines cover more values than it has seen")
        return {"count": count, "values": values, "lines": lines}
    ceilings = saved_array("ceilings", state["ceilings"], (series,), np.float64)
    if np.isnan(ceilings).any():
        raise ValueError("state is damaged: its ceilings are not numbers")
    return {"count": count, "values": values, "ceilings": ceilings}


class Stream(Stateful):
    """One or several streams of values, on one device."""

    __slots__ = ("_device", "_direct", "_quantile", "_series", "_shape", "_store", "_window")
    _saved: ClassVar = {"window": same("_window"), "series": same("_series")}

    def __init__(
        self, window: int | None, shortest: int, series: int | None, device: str, quantile: float
    ) -> None:
        if window is not None:
            window = checks.integer("window", window, shortest, MAX_WINDOW)
        if series is not None:
            series = checks.integer("series", series, 1, MAX_SERIES)
        if (window or 1) * (series or 1) > MAX_HELD:
            raise ValueError(f"window * series must be at most {MAX_HELD:,}")
        self._window, self._series, self._quantile = window, series, quantile
        self._shape = () if series is None else (series,)
        self._device = device_named(device)
        self._direct = series is None and self._device is CPU  # there is no stream to choose
        self.reset()

    @property
    def window(self) -> int | None:
        return self._window

    @property
    def series(self) -> int | None:
        return self._series

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def _keeps_values(self) -> bool:
        return True

    def push(self, y: Any) -> None:
        """Takes one value, or one for each series."""
        if type(y) in HOST_SCALARS and self._direct:
            return self._store.push(float(y))
        if self._series is None:
            value = inputs.scalar("y", y, self._device)
        else:
            value = inputs.on_device("y", y, self._device, halves=True)
            if value.shape != self._shape:
                raise ValueError(f"y must have shape {self._shape}, got {value.shape}")
            if self._series == 1:
                value = inputs.scalar("y", value, self._device)
        with self._device.active(y):
            self._store.push(value)

    def extend(self, ys: Any) -> None:
        """Pushes each item of `ys`, whose shape is (steps,) or, with series, (steps, series)."""
        values = inputs.on_device("ys", ys, self._device)
        if values.shape == (0,):
            return
        if values.ndim == 0 or values.shape[1:] != self._shape:
            wanted = "(steps,)" if self._series is None else f"(steps, {self._series})"
            raise ValueError(f"ys must have shape {wanted}, got {values.shape}")
        with self._device.active(ys):
            self._store.extend(values.reshape(len(values), self._series or 1).T)

    def reset(self) -> None:
        """Forgets every value."""
        self._adopt(None)

    def _adopt(self, state: State | None) -> None:
        device, series = self._device, self._series or 1
        streams = device.backend("_stats.streams")
        with device.active():
            if not self._keeps_values:
                store = streams.Totals(device, series)
            elif self._window is None:
                store = History(device, series, self._quantile)
            else:
                store = streams.Window(device, series, self._window, self._quantile)
            if state is not None:
                store.restore(state)
            self._store: Any = device.supersede(getattr(self, "_store", None), store)

    def _state(self) -> State:
        with self._device.active():
            return {**super()._state(), **self._store.state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        super()._prepare(state)
        held = (self._window or sys.maxsize) if self._keeps_values else None
        checked = checked_store(state, self._series or 1, held)
        return lambda: self._adopt(checked)

    def _arguments(self) -> dict[str, Any]:
        return {**super()._state(), "device": self.device}

    def __repr__(self) -> str:
        arguments = self._arguments()
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
