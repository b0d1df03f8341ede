"""Losses that wait on a GPU, so that reading them stalls it only now and then."""

from typing import Any

import numpy as np

from fastslope._core import checks, inputs, interop
from fastslope._core.devices import CPU, Array, Device

CAPACITY = 32


class Readback:
    """A queue of at most `CAPACITY` losses: first those on the host, then those on a device."""

    def __init__(self) -> None:
        self.count = 0
        self._on_host: list[float] = []
        self._device: Device = CPU
        self._buffer: Array = None

    def push(self, loss: Any) -> bool:
        """Whether the loss has stayed on a GPU."""
        if not interop.on_gpu(loss):
            self.replace([*self.values(), checks.number("loss", loss)])
            return False
        array, device = inputs.floats("loss", loss)
        with device.active(loss):
            if array.size != 1:
                raise ValueError(f"loss must be a single number, got shape {array.shape}")
            if device is not self._device:
                self.replace(self.values())
                self._device, self._buffer = device, device.xp.empty(CAPACITY, np.float64)
            self._buffer[self.count : self.count + 1] = array.reshape(1)
        self.count += 1
        return True

    def values(self) -> list[float]:
        known = len(self._on_host)
        if known == self.count:
            return list(self._on_host)
        return self._on_host + self._device.to_host(self._buffer)[known : self.count].tolist()

    def replace(self, losses: list[float]) -> None:
        self._on_host, self.count = losses, len(losses)

    def __getstate__(self) -> dict[str, Any]:
        return {"count": self.count, "_on_host": self.values(), "_device": CPU, "_buffer": None}
