"""Opens what earlier releases saved. It works on plain data, and knows every layout there has been.

`load` and `load_state_dict` come here by themselves. A pickle of version 0.1.0 names modules that
are gone, so it needs `load_pickle`, or `torch.load(..., pickle_module=fastslope.migrations)`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO

from fastslope.migrations import _pickles, _states
from fastslope.migrations._optimizers import upgraded_snapshot as upgraded_snapshot
from fastslope.migrations._optimizers import upgraded_torch_optimizer as upgraded_torch_optimizer
from fastslope.migrations._unpickler import Unpickler

__all__ = ["Unpickler", "load_pickle"]

FORMAT = 3


def load_pickle(file: BinaryIO, **options: Any) -> Any:
    """`pickle.load` for a pickle of any release, and like it only for a file that you trust."""
    return Unpickler(file, **options).load()


load = load_pickle  # what torch.load asks of a pickle_module, besides Unpickler


def check_format(name: str, version: Any) -> None:
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ValueError(
            f"{name} has format version {version!r}; this fastslope reads versions 1 to {FORMAT}"
        )


def upgraded_state(lineage: Sequence[str], state: Mapping[str, Any]) -> Mapping[str, Any]:
    """A state in today's format, for a loader whose class and bases have these public names."""
    for version in range(state["format"], FORMAT):
        step = _nearest(_states.FROM_FORMAT[version], lineage)
        state = {**(state if step is None else step(state)), "format": version + 1}
    return state


def upgraded_pickle(lineage: Sequence[str], pickled: dict[str, Any]) -> dict[str, Any]:
    """The arguments, state and user's attributes in what an object's pickle holds."""
    if pickled.keys() == {"format", "arguments", "state", "attributes"}:
        check_format("the pickle", pickled["format"])
        return pickled
    step = _nearest(_pickles.FROM_FORMAT_1, lineage)
    if step is None:
        raise ValueError(f"the pickle of a {lineage[0]} is damaged: it has no format version")
    return dict(zip(("arguments", "state", "attributes"), step(dict(pickled)), strict=True))


def upgraded_trend(pickled: Any) -> Mapping[str, Any]:
    """A `Trend` of version 0.1.0 was the list of its eight fields, and had no centroid."""
    if isinstance(pickled, list):
        return {"values": [*pickled, math.nan, math.nan], "origin": (), "labels": None}
    check_format("the pickle", pickled["format"])
    return pickled


def _nearest(steps: Mapping[str, Callable[..., Any]], lineage: Sequence[str]) -> Any:
    return next((steps[name] for name in lineage if name in steps), None)
