"""Autopilot's two snapshots, and which of them can be trusted."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from fastslope._control.autopilot.plain import from_plain, to_plain
from fastslope._control.autopilot.record import Record
from fastslope._core import checks
from fastslope._core.state import Commit, State

_ORIGIN = 0  # the slot that begins with the starting weights
_FLAGS = ("pinned", "pending", "advanced", "doubtful")


class Snapshot(Protocol):
    """What an optimizer's `_snapshot()` returns. It leaves the rate alone."""

    def capture(self) -> None: ...

    def restore(self) -> None: ...

    def is_finite(self) -> bool: ...

    def _state(self) -> State: ...

    def _prepare(self, state: Mapping[str, Any]) -> Commit: ...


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

    def is_finite(self) -> bool:
        """Another trainer's weights cannot be seen."""
        return True

    def _state(self) -> State:
        return {"saved": to_plain(self._saved)}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        saved = from_plain(state["saved"])
        return lambda: setattr(self, "_saved", saved)


class Snapshots:
    """One slot holds good weights, and the other takes a candidate until later losses prove it.

    While `pinned`, the starting weights keep their slot, so a capture replaces the good snapshot.
    It is then taken only from a calm run, and is `doubtful` until a calm loss has followed it.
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
                "without a fastslope optimizer, Autopilot needs save= and restore= callbacks; "
                "for a torch module, fastslope.torch.Autopilot supplies them"
            )
        self._slots: tuple[list[Snapshot], ...] = ([], [])
        for slot in self._slots:
            if hasattr(optimizer, "_snapshot"):
                slot.append(optimizer._snapshot())
            if save is not None:
                slot.append(CallbackSnapshot(save, restore))
        self.pinned, self.pending, self.good = True, False, _ORIGIN
        self.advanced = False  # whether any weights have beaten the starting ones
        self.doubtful = False
        for part in self._slots[_ORIGIN]:
            part.capture()

    @property
    def at_origin(self) -> bool:
        """Whether a restore brings back the starting weights, with more restarts possible."""
        return self.pinned and self.good == _ORIGIN

    def review(self, record: Record, rising: bool) -> None:
        """Runs after each block. That block proves the candidate taken just before it."""
        self.doubtful &= rising
        longest = 8 if self.pinned else (record.trial + 1) // 2
        if not self.pending and record.count % min(2 ** (record.count.bit_length() - 1), longest):
            return
        beats_start = self.advanced or not self.pinned or record.levels[-1] <= record.first
        if not (beats_start and record.near_best()):
            self.pending = False
        elif self.pending:
            self.trust()
        elif not (self.pinned and self.advanced):
            self.propose()
        elif not rising and all(part.is_finite() for part in self._slots[0]):
            self.propose()
            self.trust()
            self.doubtful = True

    def propose(self) -> None:
        if self.pinned:
            self.good = _ORIGIN
        for part in self._slots[1 - self.good]:
            part.capture()
        self.pending = True

    def trust(self) -> None:
        self.good, self.pending, self.advanced = 1 - self.good, False, True

    def start_over(self) -> None:
        """Distrusts all but the starting weights, if they are still held."""
        if self.pinned:
            self.good, self.advanced, self.doubtful = _ORIGIN, False, False

    def restore(self) -> None:
        self.pending = False
        for part in self._slots[self.good]:
            part.restore()

    def state(self) -> State:
        """A slot that will be overwritten before it is read is left out."""
        needed = _needed(self.pinned, self.pending, self.good)
        slots = [
            [part._state() for part in slot] if index in needed else None
            for index, slot in enumerate(self._slots)
        ]
        return {**{name: getattr(self, name) for name in _FLAGS}, "good": self.good, "slots": slots}

    def prepare(self, state: Mapping[str, Any]) -> Commit:
        flags = {name: checks.flag(f"state's {name}", state[name]) for name in _FLAGS}
        good = checks.integer("state's good", state["good"], 0, 1)
        commits = []
        for index in _needed(flags["pinned"], flags["pending"], good):
            parts, saved = self._slots[index], state["slots"][index]
            if len(saved) != len(parts):
                raise ValueError("state and this object differ in having save= and restore=")
            commits += [part._prepare(item) for part, item in zip(parts, saved, strict=True)]

        def commit() -> None:
            for adopt in commits:
                adopt()
            vars(self).update(flags, good=good)

        return commit


def _needed(pinned: bool, pending: bool, good: int) -> set[int]:
    return {good, 1 - good if pending else good, _ORIGIN if pinned else good}
