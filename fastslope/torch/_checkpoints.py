"""Loads an optimizer's moments around torch, which would round them to the parameters' dtype."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from fastslope import migrations
from fastslope._core.state import Commit, State, together
from fastslope.torch._moments import count_dtype
from fastslope.torch._watch import parameters_of


@contextmanager
def loading(optimizer: Any) -> Iterator[None]:
    """Our part of a load comes after the user's pre-hooks, and before the user's post-hooks."""
    commits: list[Commit] = []

    def take_state(_: Any, saved: State) -> State | None:
        theirs, ours = saved["param_groups"], optimizer.param_groups
        if [len(g["params"]) for g in theirs] != [len(g["params"]) for g in ours]:
            return None  # torch says what is wrong
        rest, commit = _prepare(optimizer, saved)
        commits.append(commit)
        return rest

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda _: commits[0](), prepend=True),
    ):
        yield


def _prepare(optimizer: Any, saved: State) -> tuple[State, Commit]:
    """What is left for torch to load, and the action that adds the parameters' state."""
    states = migrations.upgraded_torch_optimizer(saved["param_groups"], saved["state"])
    groups = list(map(optimizer._completed_group, saved["param_groups"], optimizer.param_groups))
    keys, loaded = set(chain(*map(parameters_of, groups))), dict[Any, State]()
    counts = count_dtype([states[key] for key in keys if key in states])
    known = {"step", *(optimizer.moment_names.get(n, n) for n in optimizer.core._rule.moments)}
    for group, live in zip(groups, optimizer.param_groups, strict=True):
        core_group = optimizer._checked_group(group, -math.inf)  # a schedule may end below zero
        labels = live.get("param_names", group["params"])
        for key, label, p in zip(group["params"], labels, live["params"], strict=True):
            given = {n: value for n, value in states.get(key, {}).items() if value is not None}
            if unknown := given.keys() - known:
                raise ValueError(f"state has {sorted(unknown)}, so it is of another optimizer")
            if not optimizer._keeps_count(p, core_group):
                given.pop("step", None)
            # The live tensors stay if they are what is given, as after a load made in place.
            others = [n for n in given if given[n] is not optimizer.state.get(p, {}).get(n)]
            copies = optimizer._new_entries(p, f"parameter {label!r}", group, given, others, counts)
            loaded |= {p: given | copies} if given else {}
    commits = [lambda: optimizer.state.update(loaded)]
    if optimizer.average is not None and "average" in saved:
        commits.append(optimizer.average._checked(saved["average"]))
    rest = {key: state for key, state in states.items() if key not in keys}
    return {"state": rest, "param_groups": groups}, together(*commits)
