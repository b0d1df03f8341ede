"""State dicts of format 1 as format 2. A class that is not listed has not changed its layout."""

from collections.abc import Callable, Mapping
from typing import Any

from fastslope.migrations import _autopilot

# By the public name of a class or of its base. A step leaves the state that it is given unchanged.
FROM_FORMAT_1: dict[str, Callable[[Mapping[str, Any]], Mapping[str, Any]]] = {
    "Autopilot": _autopilot.from_format_1,
}
