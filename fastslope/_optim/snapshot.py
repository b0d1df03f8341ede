"""A copy of an optimizer's state on its own device, for rolling back."""

from collections.abc import Mapping
from typing import Any

from fastslope import migrations
from fastslope._core import checks
from fastslope._core.atomic import uninterrupted
from fastslope._core.state import Commit, Saveable, State, together
from fastslope._fused.buffers import Buffer
from fastslope._fused.layout import Layout
from fastslope._optim.optimizer_state import OptimizerState


class Snapshot(Saveable):
    """Holds the weights, moments, counts and fused average, but no rate or other option.

    `capture` and `restore` never wait for the device, and allocate only if new options have
    added a moment or the weights' order in memory has changed.
    """

    def __init__(self, optimizer: OptimizerState) -> None:
        layout = optimizer._weights.layout
        self._optimizer, self._captured, self._ready = optimizer, False, False
        with layout.device.active(optimizer._source):
            self._weights = Buffer("weights", layout, layout.dtypes)
            self._parts = {name: part.twin() for name, part in optimizer._parts().items()}

    @property
    def nbytes(self) -> int:
        return sum(part.memory.nbytes for part in (self._weights, *self._parts.values()))

    @uninterrupted
    def capture(self) -> None:
        with self._optimizer._true_weights() as weights:
            self._follow(weights.layout)
            for copy, live in zip(self._weights.bits, weights.bits, strict=True):
                copy[...] = live
            for name, part in self._optimizer._parts().items():
                if name not in self._parts:
                    self._parts[name] = part.twin()
                self._parts[name].memory[...] = part.memory
            self._mark_captured(self._optimizer._ready)

    def _mark_captured(self, ready: bool) -> None:
        self._ready, self._captured = ready, True
        early = self._optimizer._early_snapshots
        (early.discard if ready else early.add)(self)

    @uninterrupted
    def restore(self) -> None:
        if not self._captured:
            raise RuntimeError("the snapshot has captured nothing yet")
        with self._optimizer._true_weights(writes=True) as weights:
            self._follow(weights.layout)
            for copy, live in zip(self._weights.bits, weights.bits, strict=True):
                live[...] = copy
            for name, part in self._optimizer._parts().items():
                part.memory[...] = self._parts[name].memory if name in self._parts else 0
            self._optimizer._ready = self._ready

    def _follow(self, layout: Layout) -> None:
        self._weights = self._weights.laid_out(layout)
        self._parts = {name: part.laid_out(layout) for name, part in self._parts.items()}

    def is_finite(self) -> bool:
        """Whether the optimizer's live weights are. On a GPU this waits."""
        with self._optimizer._true_weights() as weights:
            return all(weights.layout.device.xp.isfinite(view).all() for view in weights.views)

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
        ready, optimizer, saved = (
            checks.flag("ready", state["ready"]),
            self._optimizer,
            state["parts"],
        )
        if (average := optimizer._average) is not None:
            dtypes = self._weights.layout.dtypes
            saved = migrations.upgraded_snapshot(saved, average._options, dtypes)
        with optimizer._device.active(optimizer._source):
            parts = {name: self._parts.get(name) or optimizer._new_part(name) for name in saved}
        if missing := self._parts.keys() - parts.keys() - set(optimizer._rule.moments):
            raise ValueError(f"the snapshot's state lacks {', '.join(sorted(missing))}")

        def adopt() -> None:
            self._parts = parts
            self._mark_captured(ready)

        return together(
            self._weights._prepare(state["weights"]),
            *(part._prepare(saved[name]) for name, part in parts.items()),
            adopt,
        )
