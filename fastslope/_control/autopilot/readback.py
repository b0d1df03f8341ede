"""Losses that wait on a GPU, so that reading them stalls it only now and then."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastslope._control.autopilot.settings import UNREAD
from fastslope._control.levels import saved_floats
from fastslope._core import checks, inputs, interop
from fastslope._core.devices import CPU, Array, Device
from fastslope._core.state import Commit, Saveable, State


class Readback(Saveable):
    """A queue of at most `UNREAD` losses: first those on the host, then those on a device."""

    def __init__(self) -> None:
        self.count = 0
        self._on_host: list[float] = []
        self._device: Device = CPU
        self._buffer: Array = None

    def push(self, loss: Any) -> bool:
        """Whether the loss has stayed on a GPU."""
        if not interop.on_gpu(loss):
            self._replace([*self._values(), checks.number("loss", loss)])
            return False
        array, device = inputs.floats("loss", loss)
        with device.active(loss):
            if array.size != 1:
                raise ValueError(f"loss must be a single number, got shape {array.shape}")
            if device is not self._device:
                self._replace(self._values())
                self._device, self._buffer = device, device.xp.empty(UNREAD, np.float64)
            self._buffer[self.count : self.count + 1] = array.reshape(1)
        self.count += 1
        return True

    def pop_all(self) -> list[float]:
        losses = self._values()
        self._replace([])
        return losses

    def _values(self) -> list[float]:
        known = len(self._on_host)
        if known == self.count:
            return list(self._on_host)
        return self._on_host + self._device.to_host(self._buffer)[known : self.count].tolist()

    def _replace(self, losses: list[float]) -> None:
        self._on_host, self.count = losses, len(losses)

    def _state(self) -> State:
        return {"losses": np.array(self._values(), np.float64)}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        losses = saved_floats("state's unread losses", state["losses"], UNREAD - 1)
        return lambda: self._replace(losses)
