"""The states of Autopilot. Each keeps its options, rate, events, detector and snapshots."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_OPTIONS = "patience factor min_lr probability quantile_discard min_improvement warmup mode monitor"


def from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """It had no search and no budget, so it is training. Its plateau test starts afresh."""
    schedule, record, nothing = old["schedule"], old["record"], np.empty(0)
    # Without a rate, the pilot finds the optimizer's to differ from its own, and follows that.
    lr = old["lr"] or 1.0
    seen = old["steps" if schedule["monitor"] == "loss" else "validations"]
    known_start = math.isfinite(record["first"])
    first_losses = np.array([record["first"]]) if known_start else nothing
    run = {
        "options": {name: schedule[name] for name in _OPTIONS.split()}
        | {"steps": None, "restarts": schedule["restarts"]},
        "restarts": schedule["restarts"],  # all used, so no search discards its training
        "phase": "done" if old["done"] else "warmup" if seen < schedule["warmup"] else "train",
        **{name: old[name] for name in ("steps", "began", "events", "detector")},
        "deadline": 2**53,
        "searched": False,
        "drops": schedule["drops"],
        "latest": record["block"],
        "rate": {"peak": lr, "floor": schedule["floor"] or lr * 1e-12, "applied": lr}
        | {"ramp_start": 0, "ramp_end": 0, "first_share": 1, "last_share": 1},
        "search": {"centre": lr},
        "progress": {"block": record["block"], "levels": nothing, "blocks": 0, "best": math.inf}
        | {"first_losses": first_losses, "wanted": int(not known_start), "first_window": math.inf},
        "validation": {"count": old["validations"], "best": old["best_validation"]}
        | {"window": nothing, "last_step": old["steps"], "promising_step": 0},
        "failures": {"count": old["failures"], "last_step": old["steps"], "cut": 1}
        | {"telling_level": math.inf, "nonfinite": 0, "bad_batches": 0},
        "snapshots": _snapshots(old["snapshots"]),
    }
    # What a subclass added stays.
    others = {name: old[name] for name in ("kind", "shapes", "has_callbacks") if name in old}
    return {**others, "lr": old["lr"], "unread": {"losses": old["waiting"]}, "run": run}


def from_format_2(old: Mapping[str, Any]) -> dict[str, Any]:
    """It compared trials. One under way becomes a sweep that is about to start over."""
    run = {name: item for name, item in old["run"].items() if name != "may_retry"}
    lr, blown_up = run["search"]["centre"], np.array([-1e300] * 2 + [1e300] * 6)
    run["search"] = {
        **dict.fromkeys(("estimate", "first_rate", "spare_rate"), 10 * lr),
        **dict.fromkeys(("losses", "earlier"), np.empty(0)),
        **{"sweeping": True, "length": 1, "levels": blown_up},
        **{"first_losses": np.zeros(1), "errors": np.ones(8)},
    }
    run["failures"] = {**run["failures"], "last_nonfinite": run["steps"]}
    if run["phase"] == "search":
        run["began"], run["restarts"] = run["steps"], 0
    return {**old, "run": run}


def _snapshots(old: Mapping[str, Any]) -> dict[str, Any]:
    good, slots = old["good"], old["slots"]
    return {
        "at_start": not old["advanced"] and good == 0,
        "spare": "candidate" if old["pending"] else "nothing",
        "slots": [slots[good], slots[1 - good]],
    }
