"""A copy of an optimizer's state on its own device, for rolling back."""

from typing import TYPE_CHECKING

from fastslope._devices import Array
from fastslope._fused.buffers import Buffer
from fastslope._fused.weights import announce_writes

if TYPE_CHECKING:
    from fastslope.optimizer import Optimizer


class Snapshot:
    """Holds the weights, moments, counts and fused average, but no rate or other option.

    Neither method waits for the device, or allocates unless new options have added a moment.
    """

    def __init__(self, optimizer: "Optimizer") -> None:
        layout = optimizer._weights.layout
        self._optimizer, self._device, self._captured = optimizer, layout.device, False
        with self._device.active():
            self._weights = Buffer(layout, [slot.dtype for slot in layout.slots])
            self._copies = {n: self._empty(live) for n, live in optimizer._memory().items()}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self._weights.memory, *self._copies.values()))

    def _empty(self, like: Array) -> Array:
        return self._device.xp.empty(like.shape, like.dtype)

    def capture(self) -> None:
        optimizer, weights = self._optimizer, self._optimizer._weights
        with optimizer._lock:
            optimizer._refresh()
            with self._device.active(weights.given[0]):
                for copy, live in zip(self._weights.bits, weights.bits, strict=True):
                    copy[...] = live
                for name, live in optimizer._memory().items():
                    if name not in self._copies:
                        self._copies[name] = self._empty(live)
                    self._copies[name][...] = live
            self._ready, self._captured = optimizer._ready, True

    def restore(self) -> None:
        if not self._captured:
            raise RuntimeError("the snapshot has captured nothing yet")
        optimizer, weights = self._optimizer, self._optimizer._weights
        with optimizer._lock:
            optimizer._refresh()
            with self._device.active(weights.given[0]):
                for copy, live in zip(self._weights.bits, weights.bits, strict=True):
                    live[...] = copy
                for name, live in optimizer._memory().items():
                    live[...] = self._copies.get(name, 0)
            optimizer._ready = self._ready
            announce_writes(weights.tensors)
