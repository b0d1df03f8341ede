"""Autopilot's two snapshots: one that is trusted, and a spare for later weights."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

from fastslope._control.autopilot.plain import from_plain, to_plain
from fastslope._core import checks
from fastslope._core.state import Commit, Saveable, State, together, value
from fastslope._core.swaps import true_weights


class Snapshot(Protocol):
    """What an optimizer's `_snapshot()` returns. It leaves the rate alone."""

    def capture(self) -> None: ...

    def restore(self) -> None: ...

    def is_finite(self) -> bool:
        """Whether the live weights are, as far as can be seen."""

    def _state(self) -> State: ...

    def _prepare(self, state: Mapping[str, Any]) -> Commit: ...


class CallbackSnapshot:
    """Copies both ways, as a trainer's "state" is often a view of its live arrays."""

    def __init__(self, save: Callable[[], Any], restore: Callable[[Any], Any]) -> None:
        self._save, self._restore = save, restore
        self.saved: Any = None

    def capture(self) -> None:
        with true_weights():
            saved = self._save()
            if saved is None:
                raise TypeError("save() must return the state that restore(state) takes, got None")
            self.saved = None  # frees the old copy first
            self.saved = copy.deepcopy(saved)

    def restore(self) -> None:
        with true_weights():
            self._restore(copy.deepcopy(self.saved))


class Snapshots(Saveable):
    """The trusted one begins as the first weights. The spare holds one of these:

    - "nothing";
    - "candidate": recent weights, which later losses have yet to prove;
    - "best": those of the best validation, while the search still needs the first weights.
    """

    _saved: ClassVar = {
        "at_start": value("at_start", checks.flag),
        "spare": value("spare", checks.choice, ("nothing", "candidate", "best")),
    }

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
        self._slots: list[list[Any]] = [[], []]  # the trusted one, and the spare
        for slot in self._slots:
            if hasattr(optimizer, "_snapshot"):
                slot.append(optimizer._snapshot())
            if save is not None:
                slot.append(CallbackSnapshot(save, restore))
        self.at_start, self.spare = True, "nothing"
        self.pickling = False  # which lets a state hold any object that `save` returns

    def capture_start(self) -> None:
        for part in self._slots[0]:
            part.capture()

    def capture(self, kind: str = "candidate") -> None:
        self.spare = "nothing"  # in case `save` raises
        for part in self._slots[1]:
            part.capture()
        self.spare = kind

    def trust_spare(self) -> None:
        self._slots.reverse()
        self.at_start, self.spare = False, "nothing"

    def restore(self, *, spare: bool = False) -> None:
        """A candidate is of no use once earlier weights are back."""
        for part in self._slots[spare]:
            part.restore()
        if not spare and self.spare == "candidate":
            self.spare = "nothing"

    def weights_are_finite(self) -> bool:
        """The last update is in no loss yet. Another trainer's weights cannot be seen."""
        part = self._slots[0][0]
        return isinstance(part, CallbackSnapshot) or part.is_finite()

    def _state(self) -> State:
        def saved(part: Any) -> State:
            if isinstance(part, CallbackSnapshot):
                return {"saved": to_plain(part.saved, self.pickling)}
            return part._state()

        in_use = self._slots[: 1 + (self.spare != "nothing")]
        return {**super()._state(), "slots": [list(map(saved, slot)) for slot in in_use]}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        def prepare(part: Any, saved: Mapping[str, Any]) -> Commit:
            if not isinstance(part, CallbackSnapshot):
                return part._prepare(saved)
            decoded = from_plain(saved["saved"], example=self._slots[0][-1].saved)
            return lambda: setattr(part, "saved", decoded)

        commits = [super()._prepare(state)]
        for index in range(1 + (state["spare"] != "nothing")):
            parts, saved = self._slots[index], state["slots"][index]
            if len(saved) != len(parts):
                raise ValueError("state and this object differ in having save= and restore=")
            commits += map(prepare, parts, saved)
        return together(*commits)
