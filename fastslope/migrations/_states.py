"""State dicts of each format as the next. A class that is not listed has not changed its layout."""

from collections.abc import Callable, Mapping
from typing import Any

from fastslope.migrations import _autopilot, _optimizers

Step = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def _plateau_callback(kind: str) -> Step:
    """Its state was that of an inner object."""
    return lambda state: (
        {**state, "kind": kind} if state["kind"].lstrip("_") == "Schedule" else state
    )


def _torch_autopilot(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """What `save=` returned lay within the module's snapshot, as its entry "other"."""

    def split(slot: Any) -> list[Any]:
        entries = dict(slot[0]["saved"][1])
        other = [{"saved": entries.pop("other")}][: state["has_callbacks"]]
        return [{"saved": ["dict", list(map(list, entries.items()))]}, *other]

    slots = [
        split(slot) if slot and slot[0]["saved"] else None for slot in state["snapshots"]["slots"]
    ]
    snapshots = {**state["snapshots"], "slots": slots}
    return {**_autopilot.from_format_1({**state, "snapshots": snapshots}), "shard": None}


_CALLBACKS = [f"{name}.PlateauCallback" for name in ("keras", "lightning", "transformers")]

# By the public name of a class or of its base. A step leaves the state that it is given unchanged.
_FROM_FORMAT_1: dict[str, Step] = {
    "RunningTrend": lambda state: {**state, "correlated": False},
    "Autopilot": _autopilot.from_format_1,
    "torch.Autopilot": _torch_autopilot,
    **{kind: _plateau_callback(kind) for kind in _CALLBACKS},
    "Optimizer": _optimizers.optimizer,
    **dict.fromkeys(("EMA", "Polyak", "SWA"), _optimizers.average),
}
FROM_FORMAT: dict[int, dict[str, Step]] = {
    1: _FROM_FORMAT_1,
    2: {"Autopilot": _autopilot.from_format_2},
}
