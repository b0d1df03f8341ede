"""The learning rate, which kernels read from device memory."""

import math
from typing import Any

from fastslope import _arrays, _checks
from fastslope._devices import Array, Device
from fastslope._fused.layout import address_of


class Rate:
    """A number kept in `cell`, or a one-element float64 array of the caller's that is followed."""

    def __init__(self, device: Device, cell: Array) -> None:
        self._device, self._cell, self._own_address = device, cell, address_of(cell)
        self._number, self._followed, self.source = math.nan, None, None
        self.address = self._own_address

    def get(self) -> float:
        followed = self._followed
        return self._number if followed is None else self._device.to_host(followed).item()

    def set(self, value: Any, stream_of: Any) -> None:
        found = None if isinstance(value, float | int) else _arrays.view("lr", value)
        if found is not None and found[0].size == 1:
            array, device = found
            if device is self._device and array.dtype == "float64" and address_of(array) % 8 == 0:
                if not _arrays.on_gpu(value):
                    _checks.real("lr", array, 0.0)
                self._followed, self.source, self.address = array, value, address_of(array)
                return
            if _arrays.on_gpu(value):
                raise ValueError(
                    f"lr must be a number or a float64 array on {self._device}, "
                    f"got {array.dtype} on {device}"
                )
        number = _checks.real("lr", value, 0.0)
        if number != self._number:
            with self._device.active(stream_of):
                self._cell.fill(number)
        self._number, self._followed, self.source = number, None, number
        self.address = self._own_address
