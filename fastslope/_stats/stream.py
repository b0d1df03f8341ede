"""What the streaming objects share: their input, their store on a device, and its state."""

from collections.abc import Mapping
from typing import Any, ClassVar

from fastslope._compile.bound import declined
from fastslope._core import checks, inputs
from fastslope._core.devices import CPU, Array, device_named
from fastslope._core.inputs import MAX_WINDOW
from fastslope._core.state import Commit, State, Stateful, same
from fastslope._stats.store import MAX_HELD, Design

MAX_SERIES = 10_000_000


class Stream(Stateful):
    """One or several streams of values, on one device."""

    __slots__ = ("_device", "_direct", "_push", "_read", "_series", "_shape", "_store")
    _saved: ClassVar = {"window": same("window"), "series": same("_series")}

    def __init__(
        self, window: int | None, shortest: int, series: int | None, device: str, **design: Any
    ) -> None:
        if window is not None:
            window = checks.integer("window", window, shortest, MAX_WINDOW)
        if series is not None:
            series = checks.integer("series", series, 1, MAX_SERIES)
        if (window or 1) * (series or 1) > MAX_HELD:
            raise ValueError(f"window * series must be at most {MAX_HELD:,}")
        self._series, self._shape = series, () if series is None else (series,)
        self._device = device_named(device)
        streams = self._device.backend("_stats.streams")
        with self._device.active():
            store = streams.new_store(self._device, Design(series or 1, window, **design))
        # A direct stream binds these to its kernels, each on first use.
        self._push: Any = declined
        self._read: Any = None
        self._direct, self._store = series is None and self._device is CPU, store

    @property
    def window(self) -> int | None:
        return self._store.design.window

    @property
    def series(self) -> int | None:
        return self._series

    @property
    def device(self) -> str:
        return self._device.name

    def reset(self) -> None:
        """Forgets every value."""
        with self._device.active():
            self._store.clear()

    def _bind_read(self) -> Any:
        """None for a stream that is not direct."""
        if self._direct:
            self._read = self._store.bound("read")
        return self._read

    def _one_step(self, y: Any) -> Any:
        if self._direct and self._push is declined:
            self._push = self._store.bound("push")
        if self._series is None:
            return y if type(y) is float else inputs.scalar("y", y, self._device)
        value = inputs.on_device("y", y, self._device, halves=True)
        if value.shape != self._shape:
            raise ValueError(f"y must have shape {self._shape}, got {value.shape}")
        return inputs.scalar("y", value, self._device) if self._series == 1 else value

    def _many_steps(self, ys: Any) -> Array:
        """With a row for each series."""
        values = inputs.on_device("ys", ys, self._device)
        if values.shape != (0,) and (values.ndim == 0 or values.shape[1:] != self._shape):
            wanted = "(steps,)" if self._series is None else f"(steps, {self._series})"
            raise ValueError(f"ys must have shape {wanted}, got {values.shape}")
        return values.reshape(len(values), self._series or 1).T

    def _state(self) -> State:
        with self._device.active():
            return {**super()._state(), **self._store._state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        super()._prepare(state)
        load = self._store._prepare(state)

        def commit() -> None:
            with self._device.active():
                load()

        return commit

    def _arguments(self) -> dict[str, Any]:
        return {**super()._state(), "device": self.device}

    @property
    def _numba_type_(self) -> Any:
        if not self._direct:
            raise TypeError(f"a compiled function takes a stream of one series on the CPU: {self}")
        return CPU.backend("_stats.compiled").type_of(self)

    def _enter_compiled(self) -> tuple[int, Any]:
        return self._store.linked()

    def __repr__(self) -> str:
        arguments = self._arguments()
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})"
