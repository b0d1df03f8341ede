"""A copy of an optimizer's state on its own device, for rolling back."""

from collections.abc import Mapping
from typing import Any

from fastslope._core import checks
from fastslope._core.state import Commit, Saveable, State, together
from fastslope._fused.buffers import Buffer
from fastslope._fused.weights import announce_writes
from fastslope._optim.optimizer_state import OptimizerState


class Snapshot(Saveable):
    """Holds the weights, moments, counts and fused average, but no rate or other option.

    `capture` and `restore` never wait for the device, and allocate only if new options have
    added a moment.
    """

    def __init__(self, optimizer: OptimizerState) -> None:
        layout = optimizer._weights.layout
        self._optimizer, self._captured, self._ready = optimizer, False, False
        with layout.device.active(optimizer._source):
            self._weights = Buffer("weights", layout, [slot.dtype for slot in layout.slots])
            self._parts = {name: part.twin() for name, part in optimizer._parts().items()}

    @property
    def nbytes(self) -> int:
        return sum(part.memory.nbytes for part in (self._weights, *self._parts.values()))

    def capture(self) -> None:
        optimizer, weights = self._optimizer, self._optimizer._weights
        with optimizer._lock:
            weights.refresh()
            with optimizer._device.active(optimizer._source):
                for copy, live in zip(self._weights.bits, weights.bits, strict=True):
                    copy[...] = live
                for name, part in optimizer._parts().items():
                    if name not in self._parts:
                        self._parts[name] = part.twin()
                    self._parts[name].memory[...] = part.memory
            self._mark_captured(optimizer._ready)

    def _mark_captured(self, ready: bool) -> None:
        self._ready, self._captured = ready, True
        early = self._optimizer._early_snapshots
        (early.discard if ready else early.add)(self)

    def restore(self) -> None:
        if not self._captured:
            raise RuntimeError("the snapshot has captured nothing yet")
        optimizer, weights = self._optimizer, self._optimizer._weights
        with optimizer._lock:
            weights.refresh()
            with optimizer._device.active(optimizer._source):
                for copy, live in zip(self._weights.bits, weights.bits, strict=True):
                    live[...] = copy
                for name, part in optimizer._parts().items():
                    part.memory[...] = self._parts[name].memory if name in self._parts else 0
            optimizer._ready = self._ready
            announce_writes(weights.tensors)

    def is_finite(self) -> bool:
        """Whether the optimizer's live weights are. On a GPU this waits."""
        optimizer, weights = self._optimizer, self._optimizer._weights
        with optimizer._lock, optimizer._device.active(optimizer._source):
            weights.refresh()
            return all(optimizer._device.xp.isfinite(view).all() for view in weights.views)

    def _state(self) -> State:
        """Host copies of what was captured."""
        if not self._captured:
            return {"captured": False}
        parts = {name: part._state() for name, part in self._parts.items()}
        return {
            "captured": True,
            "ready": self._ready,
            "weights": self._weights._state(),
            "parts": parts,
        }

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        if not checks.flag("captured", state["captured"]):
            return lambda: setattr(self, "_captured", False)
        ready, optimizer = checks.flag("ready", state["ready"]), self._optimizer
        with optimizer._device.active(optimizer._source):
            parts = {
                name: self._parts.get(name) or optimizer._new_part(name) for name in state["parts"]
            }
        if missing := self._parts.keys() - parts.keys() - set(optimizer._rule.moments):
            raise ValueError(f"the snapshot's state lacks {', '.join(sorted(missing))}")

        def adopt() -> None:
            self._parts = parts
            self._mark_captured(ready)

        return together(
            self._weights._prepare(state["weights"]),
            *(part._prepare(state["parts"][name]) for name, part in parts.items()),
            adopt,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._optimizer,), self._state()

    def __setstate__(self, state: State) -> None:
        self._prepare(state)()
