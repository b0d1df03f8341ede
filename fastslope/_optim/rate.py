"""The learning rate, which kernels read from device memory."""

import math
from typing import Any

from fastslope._core import checks, interop
from fastslope._core.devices import Array, Device
from fastslope._fused.layout import address_of
from fastslope._optim.signature import LR, LR_ADDRESS


class Rate:
    """A number among the `settings`, or a float64 of the caller's. Another setting says where."""

    def __init__(self, device: Device, settings: Array) -> None:
        self._device, self._settings = device, settings
        self._own_address = address_of(settings) + 8 * LR
        self._number, self._address = math.nan, 0
        self._followed: Array | None = None
        self.source: Any = None

    def get(self) -> float:
        followed = self._followed
        return self._number if followed is None else self._device.to_host(followed).item()

    def set(self, value: Any, stream_of: Any) -> None:
        followed = None if isinstance(value, float | int) else self._to_follow(value)
        address = self._own_address if followed is None else address_of(followed)
        if followed is None:
            value = checks.real("lr", value, 0.0)
            if value != self._number:
                self._write(LR, value, stream_of)
                self._number = value
        if address != self._address:
            self._write(LR_ADDRESS, float(address), stream_of)
        self._address, self._followed, self.source = address, followed, value

    def _write(self, index: int, value: float, stream_of: Any) -> None:
        with self._device.active(stream_of):
            self._settings[index] = value

    def _to_follow(self, value: Any) -> Array | None:
        found = interop.view("lr", value)
        if found is None or found[0].size != 1:
            return None
        array, device = found
        if device is self._device and array.dtype == "float64" and address_of(array) % 8 == 0:
            if not interop.on_gpu(value):
                checks.real("lr", array, 0.0)
            return array
        if interop.on_gpu(value):
            raise ValueError(
                f"lr must be a number or a float64 array on {self._device}, "
                f"got {array.dtype} on {device}"
            )
        return None
