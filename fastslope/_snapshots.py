"""Autopilot's two snapshots, and which of them can be trusted."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from fastslope import _checks
from fastslope._plain import from_plain, to_plain
from fastslope._stateful import Commit, State

ORIGIN = 0  # the slot that begins with the starting weights


class Snapshot(Protocol):
    """What an optimizer's `_snapshot()` returns. It leaves the rate alone."""

    def capture(self) -> None: ...

    def restore(self) -> None: ...

    def state(self) -> State: ...

    def prepare(self, state: Mapping[str, Any]) -> Commit: ...


class CallbackSnapshot:
    """Copies both ways, as a trainer's "state" is often a view of its live arrays."""

    def __init__(self, save: Callable[[], Any], restore: Callable[[Any], Any]) -> None:
        self._save, self._restore = save, restore
        self._saved: Any = None

    def capture(self) -> None:
        saved = self._save()
        if saved is None:
            raise TypeError("save() must return the state that restore(state) takes, got None")
        self._saved = None  # frees the old copy first
        self._saved = copy.deepcopy(saved)

    def restore(self) -> None:
        self._restore(copy.deepcopy(self._saved))

    def state(self) -> State:
        return {"saved": to_plain(self._saved)}

    def prepare(self, state: Mapping[str, Any]) -> Commit:
        saved = from_plain(state["saved"])
        return lambda: setattr(self, "_saved", saved)


class Snapshots:
    """One slot holds good weights, and the other takes a candidate until later losses prove it.

    While `pinned`, the starting weights keep their slot, and stand in whenever the other is unproved.
    """

    def __init__(self, optimizer: Any, save: Any, restore: Any) -> None:
        if save is not None or restore is not None:
            for name, callback in (("save", save), ("restore", restore)):
                if not callable(callback):
                    raise TypeError(
                        f"{name} must be callable, as save= and restore= go together; "
                        f"got {type(callback).__name__}"
                    )
        elif not hasattr(optimizer, "_snapshot"):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}, not one of fastslope's, "
                "so it needs save= and restore= callbacks"
            )
        self._slots: tuple[list[Snapshot], ...] = ([], [])
        for slot in self._slots:
            if hasattr(optimizer, "_snapshot"):
                slot.append(optimizer._snapshot())
            if save is not None:
                slot.append(CallbackSnapshot(save, restore))
        self.pinned, self.pending, self.good = True, False, ORIGIN
        for part in self._slots[ORIGIN]:
            part.capture()

    def propose(self) -> None:
        if self.pinned:
            self.good = ORIGIN
        for part in self._slots[1 - self.good]:
            part.capture()
        self.pending = True

    def settle(self, proved: bool) -> None:
        if proved and self.pending:
            self.good = 1 - self.good
        self.pending = False

    def restore(self, *, origin: bool = False) -> None:
        self.good, self.pending = ORIGIN if origin else self.good, False
        for part in self._slots[self.good]:
            part.restore()

    def state(self) -> State:
        """A slot that will be overwritten before it is read is left out."""
        needed = _needed(self.pinned, self.pending, self.good)
        slots = [
            [part.state() for part in slot] if index in needed else None
            for index, slot in enumerate(self._slots)
        ]
        return {"pinned": self.pinned, "pending": self.pending, "good": self.good, "slots": slots}

    def prepare(self, state: Mapping[str, Any]) -> Commit:
        pinned = _checks.flag("state's pinned", state["pinned"])
        pending = _checks.flag("state's pending", state["pending"])
        good = _checks.integer("state's good", state["good"], 0, 1)
        commits = []
        for index in _needed(pinned, pending, good):
            parts, saved = self._slots[index], state["slots"][index]
            if len(saved) != len(parts):
                raise ValueError("state and this object differ in having save= and restore=")
            commits += [part.prepare(item) for part, item in zip(parts, saved, strict=True)]

        def commit() -> None:
            for adopt in commits:
                adopt()
            self.pinned, self.pending, self.good = pinned, pending, good

        return commit


def _needed(pinned: bool, pending: bool, good: int) -> set[int]:
    return {good, 1 - good if pending else good, ORIGIN if pinned else good}
