"""Pickles of version 0.1.0, which held attributes, as arguments and a state dict of format 1.

Each step takes an object's pickled attributes, and returns its arguments, its state and the
attributes that were the user's. Private objects arrive as `Remnant`s.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Attributes = dict[str, Any]
Parts = tuple[Attributes, Attributes, Attributes]


def _take(old: Attributes, names: str) -> Attributes:
    """Removes private attributes, and returns them without their underscores."""
    return {name: old.pop(f"_{name}") for name in names.split()}


def _stamped(kind: str, state: Attributes) -> Attributes:
    return {"format": 1, "kind": kind, **state}


def _device(remnant: Any) -> str:
    return remnant.arguments[0]


def _all_reduce(ranks: Any) -> Any:
    return ranks and ranks["_all_reduce"]


def _stream(old: Attributes) -> Parts:
    ours = _take(old, "window series quantile shape device direct store")
    old.pop("_discard", None)
    state = ours["store"]
    sizes = {n: state[n] for n in ("q", "window", "series", "quantile_discard") if n in state}
    return {**sizes, "device": _device(ours["device"])}, state, old


def _scheduler(old: Attributes) -> Parts:
    ours = _take(old, "device ranks rate options schedule")
    arguments = {"patience": ours["options"]["patience"], "rate": ours["rate"]}
    place = {"device": _device(ours["device"]), "all_reduce": _all_reduce(ours["ranks"])}
    return arguments | place, ours["schedule"], old


def _detector(old: Attributes) -> Parts:
    ours = _take(old, "first second highest ceiling bar steep count left lasting")
    ours |= {name: np.array(losses, float) for name, losses in _take(old, "calm rise").items()}
    options, plain, *_ = _take(old, "options plain window patience spreads probability").values()
    ours["plain"] = None if plain is None else plain.state_dict()
    return options, _stamped("DivergenceDetector", options | ours), old


def _optimizer(old: Attributes) -> Parts:
    arguments = {name: old[name] for name in ("weights", "lr", "average", "all_reduce")}
    state = old["state"]
    arguments |= {"state_dtype": state["state_dtype"], **state["options"]}
    return arguments, {"format": 1, **state}, old["attributes"]


def _average(old: Attributes) -> Parts:
    arguments = {**old["state"]["options"]}
    if old["layout"] is not None:
        structure, _, device = old["layout"].arguments
        arguments |= {"keys": structure.arguments[1:], "device": _device(device)}
    return arguments, {"format": 1, **old["state"]}, old["attributes"]


# By the public name of a class or of its base.
FROM_FORMAT_1: dict[str, Callable[[Attributes], Parts]] = {
    "RunningTrend": _stream,
    "RunningQuantile": _stream,
    "PlateauScheduler": _scheduler,
    "DivergenceDetector": _detector,
    "Optimizer": _optimizer,
    "EMA": _average,
    "Polyak": _average,
    "SWA": _average,
}
