"""The learning rate, which kernels read from device memory."""

import math
from typing import Any

import numpy as np

from fastslope._core import checks, interop
from fastslope._core.devices import Array, Device
from fastslope._core.state import Commit, Saveable, together
from fastslope._fused.layout import address_of

# The cell at ADDRESS says where the rate is: in one of the other two, or in the caller's float64.
NUMBER, ADDRESS, COPY = range(3)


class Rate(Saveable):
    """A number, or a one-element array of the caller's, whose changes are followed.

    Kernels read a float64 array on their device where it is. Any other, and any tensor, whose
    memory may be replaced, is `polled`: the owner calls `poll` before each step.
    """

    def __init__(self, device: Device, stream_of: Any, least: float = 0.0) -> None:
        self._device, self._stream_of, self._least = device, stream_of, least
        with device.active(stream_of):
            self._cells = device.xp.zeros(3)
        self.address = address_of(self._cells)
        self._written = [math.nan] * 3
        self._source: Any = None
        self._view: Array | None = None
        self._lent = self.polled = False

    @property
    def source(self) -> Any:
        """What was last set, here or in compiled code."""
        if self._lent and self._cells[ADDRESS] == self.address:
            self._written, self._view, self.polled = self._cells.tolist(), None, False
            self._source = self._written[NUMBER]
        return self._source

    def lend(self) -> int:
        """The address of the cells, for compiled code that may set a number."""
        self._lent = True
        return self.address

    def get(self) -> float:
        source = self.source
        if type(source) is float or not interop.on_gpu(source):
            return checks.number("lr", source)
        return float(self._device.to_host(self._viewed(source)).item())

    def set(self, value: Any) -> None:
        old, view, polled = self.source, None, False
        if isinstance(value, float | int) or not _can_change(value):
            value = checks.real("lr", value, self._least)
            self._write(NUMBER, value)
            address = self.address
        else:
            view = self._viewed(value, old)
            in_place = view is not None and view.dtype == "float64" and address_of(view) % 8 == 0
            address = address_of(view) if in_place else self._copied(value, view)
            polled = not in_place or interop.is_tensor(value)
        self._write(ADDRESS, float(address))
        self._source, self._view, self.polled = value, view, polled

    def poll(self) -> None:
        self.set(self.source)

    def _viewed(self, value: Any, old: Any = None) -> Array | None:
        """A view on this device, or None for a value that the host reads."""
        if not interop.on_gpu(value):
            checks.real("lr", value, self._least)
            ours = self._device.xp is np and not interop.is_tensor(value)
            return interop.view("lr", value)[0] if ours else None  # type: ignore[index]
        seen = value is old and self._view is not None and interop.is_tensor(value)
        if seen and value.data_ptr() == address_of(self._view):
            return self._view
        array, device = interop.view("lr", value)  # type: ignore[misc]
        if device is not self._device or array.size != 1:
            raise ValueError(
                f"lr must be a number, or a one-element array on {self._device}, "
                f"got shape {array.shape} on {device}"
            )
        return array

    def _copied(self, value: Any, view: Array | None) -> int:
        if view is None:
            self._write(COPY, checks.number("lr", value))
        else:
            self._written[COPY] = math.nan
            with self._device.active(value):
                self._cells[COPY : COPY + 1] = view.reshape(1)
        return self.address + 8 * COPY

    def _write(self, index: int, value: float) -> None:
        if value != self._written[index]:
            self._written[index] = math.nan  # in case of an interrupt
            with self._device.active(self._stream_of):
                self._cells[index] = value
            self._written[index] = value

    def _state(self) -> Any:
        return self.get()

    def _prepare(self, state: Any) -> Commit:
        """An array's owner restores it."""
        number = checks.real("lr", state, self._least)
        return (lambda: self.set(number)) if type(self.source) is float else together()


def _can_change(value: Any) -> bool:
    if isinstance(value, np.ndarray) or interop.is_tensor(value) or interop.on_gpu(value):
        return True
    return hasattr(value, "__dlpack__") and not hasattr(value, "__array_namespace__")
