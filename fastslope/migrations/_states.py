"""State dicts of format 1 as format 2. A class that is not listed has not changed its layout."""

from collections.abc import Callable, Mapping
from typing import Any

from fastslope.migrations import _autopilot

Step = Callable[[Mapping[str, Any]], Mapping[str, Any]]


def _plateau_callback(kind: str) -> Step:
    """Its state was that of an inner object."""
    return lambda state: {**state, "kind": kind} if state["kind"].lstrip("_") == "Schedule" else state


_CALLBACKS = [f"{name}.PlateauCallback" for name in ("keras", "lightning", "transformers")]

# By the public name of a class or of its base. A step leaves the state that it is given unchanged.
FROM_FORMAT_1: dict[str, Step] = {
    "Autopilot": _autopilot.from_format_1,
    **{kind: _plateau_callback(kind) for kind in _CALLBACKS},
}
