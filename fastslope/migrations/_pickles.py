"""Pickles of version 0.1.0, which held attributes, as arguments and a state dict of format 1.

Each step takes an object's pickled attributes, and returns its arguments, its state and the
attributes that were the user's. Private objects arrive as `Remnant`s.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastslope.migrations._unpickler import Remnant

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
        kind, keys, given = structure.arguments
        nest = {"array": 0, "list": list(keys), "dict": dict.fromkeys(given, 0)}[kind]
        arguments |= {"nest": nest, "device": _device(device)}
    return arguments, {"format": 1, **old["state"]}, old["attributes"]


def _plain(value: Any) -> Any:
    """What a `save=` callback returned, with the tags of format 1."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is dict:
        return ["dict", [[_plain(key), _plain(item)] for key, item in value.items()]]
    if type(value) in (list, tuple):
        return [type(value).__name__, list(map(_plain, value))]
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return ["object", value]
    if str(value.dtype) == "torch.bfloat16":
        return ["bfloat16", value.float().numpy(force=True)]
    return ["tensor", value.numpy(force=True)]


def _snapshots(snapshots: Any) -> Attributes:
    def saved(part: Any) -> Attributes:
        return {"saved": _plain(part["_saved"])} if "_saved" in part.state else part.state

    flags = {n: snapshots[n] for n in ("pinned", "pending", "advanced", "doubtful", "good")}
    return {**flags, "slots": [list(map(saved, slot)) for slot in snapshots["_slots"]]}


def _autopilot(old: Attributes) -> Parts:
    ours = _take(old, "ranks decider waiting given calm room bar")
    decider, calm = ours["decider"].state, ours["calm"]  # `calm` losses were not yet passed on
    stages, watch, record = (decider[f"_{name}"] for name in ("stages", "watch", "record"))
    watch = {**watch.state, "_calm": watch["_calm"] + calm, "_left": watch["_left"] - len(calm)}
    record = {**record.state, "block": record["block"] + calm}
    marks = "first jolt peak early best count from_start"
    counts = "validations began failures mishaps restarts hunches verdict_block"
    state = {
        **_take(decider, f"{counts} best_validation abandoned"),
        "steps": decider["_steps"] + len(calm),
        "lr": None,  # it is the optimizer's, which may not have been rebuilt yet
        "done": decider["done"],
        "events": list(map(_event, decider["events"])),
        "schedule": {
            **stages["options"],
            "drops": stages["drops"],
            "floor": stages["floor"],
            "test": stages["test"]["_schedule"],
        },
        "detector": _detector(watch)[1],
        "record": {name: record[name] for name in marks.split()}
        | {n: np.array(record[n], float) for n in ("block", "earlier", "levels", "spreads")},
        "snapshots": _snapshots(decider["_snapshots"]),
        "waiting": np.array(ours["waiting"]["_on_host"], float),
    }
    optimizer, save, restore = ours["given"]
    if isinstance(optimizer, Remnant):  # the rates of a torch optimizer
        optimizer = optimizer["optimizer"]
    arguments = {"optimizer": optimizer, "save": save, "restore": restore}
    return (
        {**arguments, "all_reduce": _all_reduce(ours["ranks"])},
        _stamped("Autopilot", state),
        old,
    )


def _event(event: Any) -> Attributes:
    trend = "n nonfinite slope intercept sigma stderr p_decreasing p_increasing"
    fields = {name: getattr(event, name) for name in ("kind", "step", "lr", "reason")}
    return {**fields, "trend": {name: getattr(event.trend, name) for name in trend.split()}}


def _torch_autopilot(old: Attributes) -> Parts:
    training, rates = old.pop("_training").state, old["_given"][0]
    parameters = old["_decider"]["_snapshots"]["_slots"][0][0]["_saved"]["parameters"]
    arguments, state, old = _autopilot(old)
    arguments |= _take(training, "module save restore") | {"schedulers": rates["schedulers"]}
    arguments |= {"scaler": None, "masks": []}
    state |= {
        "kind": "torch.Autopilot",
        "shapes": {name: list(parameter.shape) for name, parameter in parameters.items()},
        "has_callbacks": arguments["save"] is not None,
    }
    return arguments, state, old


def _with_lists(state: Attributes) -> Attributes:
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in state.items()}


def _scheduler_state(scheduler: Any) -> Attributes:
    """An inner scheduler has been rebuilt by now, so its state is of today's format."""
    return _with_lists(scheduler.state_dict())


def _torch_scheduler(old: Attributes) -> Parts:
    rates, floors, core = _take(old, "rates floors core").values()
    arguments = {
        "optimizer": old.pop("optimizer"),
        "patience": core.patience,
        "schedulers": rates["schedulers"],
        "all_reduce": core._arguments()["all_reduce"],
    }
    state = {"scheduler": _scheduler_state(core), "floors": floors}
    state["last_epoch"] = old.pop("last_epoch")
    return arguments, _stamped("torch.PlateauScheduler", state), old


def _callback(old: Attributes) -> Parts:
    schedule = old.pop("_schedule")
    arguments = {"monitor": schedule["monitor"], **schedule["_options"]}
    state = {
        "scheduler": _scheduler_state(schedule["scheduler"]),
        "events": list(map(_event, schedule["events"])),
        "steps": schedule["steps"],
        "nonfinite": schedule["_nonfinite"],
    }
    if "_file" in old:  # Keras's
        arguments["state_file"] = old["_file"]
        state["iterations"] = schedule.state.get("iterations", 0)
    ours = "losses global_step arguments trainer loss file started means sums"
    users = {name: v for name, v in old.items() if name.removeprefix("_") not in ours.split()}
    return arguments, _stamped(type(schedule).__name__, state), users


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
    "Autopilot": _autopilot,
    "torch.Autopilot": _torch_autopilot,
    "torch.PlateauScheduler": _torch_scheduler,
    "keras.PlateauCallback": _callback,
    "lightning.PlateauCallback": _callback,
    "transformers.PlateauCallback": _callback,
}
