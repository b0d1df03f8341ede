"""Steps a torch optimizer's parameters and state, for as long as they stay where they are."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fastslope._fused.buffers import row_addresses
from fastslope._fused.nest import ARRAY, Structure
from fastslope._fused.tensors import announce_writes, local, local_reals, outgrows_storage
from fastslope._fused.weights import Weights
from fastslope._optim import norm
from fastslope._optim.groups import Group
from fastslope._optim.rate import Rate
from fastslope._optim.stepper import Call, Stepper, needs_norm, take_step
from fastslope.torch import _mesh, _moments
from fastslope.torch._sparse import sparse_rows
from fastslope.torch._watch import StateGuard, address_of

_gradient_of = operator.attrgetter("grad")
_IMMUTABLE = (float, int, type(None), str, torch.dtype)


class Member(NamedTuple):
    """A parameter. `state` has its count and moments, and is empty if it is only averaged."""

    parameter: Any
    position: int
    group: int
    state: dict[str, Any]


def numbered(groups: Sequence[Any]) -> dict[Any, tuple[int, int]]:
    """The position and the group of each parameter that could be trained."""
    found = {p: index for index, group in enumerate(groups) for p in group["params"]}
    real = [p for p in found if p.is_floating_point() or p.is_complex()]
    return {p: (position, found[p]) for position, p in enumerate(real)}


def list_of(positions: Sequence[int]) -> Structure:
    return Structure("list", positions, [ARRAY] * len(positions))


class Engine:
    """torch owns all the tensors, so anyone may replace or move them. Then `step` declines, and
    the optimizer makes a new engine. Making one changes nothing of the optimizer's.
    """

    def __init__(self, optimizer: Any, old: "Engine | None") -> None:
        self._options: Any = None
        self._groups: list[Group] = optimizer._core_groups()
        self._needs = list(map(optimizer._moments_of, self._groups))
        self._active: set[int] = set()  # by id
        self._idle: list[Any] = []
        self._new_state: dict[Any, dict[str, Any]] = {}
        places = numbered(optimizer.param_groups)
        counts = _moments.count_dtype([optimizer.state.get(p, {}) for p in places])
        by_device: dict[Any, list[Member]] = {}
        for p, (position, group) in places.items():
            state = self._admit(optimizer, p, position, group, counts, old)
            if id(p) in self._active or optimizer.average is not None:
                by_device.setdefault(p.device, []).append(Member(p, position, group, state))
        if len(by_device) > 1 and optimizer.average is not None:
            raise ValueError(f"average needs all parameters on one device, got {list(by_device)}")
        mesh, before = _mesh.widest_mesh(places), {} if old is None else old.parts
        self.parts: dict[Any, Part] = {
            device: Part(optimizer, members, self._groups, counts, mesh, before.get(device))
            for device, members in by_device.items()
        }
        self._reduce: Any = None
        if optimizer._all_reduce is not None or (mesh is None and len(self.parts) != 1):
            self._reduce = functools.partial(norm.add_up, optimizer._all_reduce or float)
        elif mesh is not None:
            self._reduce = functools.partial(_mesh.add_up, mesh)
        self._adapted = [p for part in self.parts.values() for p in part.adapted]
        simple = self._reduce is None and not self._adapted
        self._only = next(iter(self.parts.values())) if simple else None
        self._watch: StateGuard | None = None  # from the first step
        self._steps_left = _moments.MOST_STEPS_OF_AN_ENGINE

    def _admit(
        self, optimizer: Any, p: Any, position: int, group: int, counts: Any, old: "Engine | None"
    ) -> dict[str, Any]:
        """A parameter gets its state with its first gradient. Without one, it stays active only
        if all is in order, as its memory or its state's may be elsewhere for now.
        """
        state, present = optimizer.state.get(p, {}), p.grad is not None
        if present or state or (old is not None and id(p) in old._active):
            faults = optimizer._unfit_entries(p, self._groups[group], state, counts)
            if present or not (faults or outgrows_storage(local(p))):
                label, options = f"parameter {position}", optimizer.param_groups[group]
                self._new_state[p] = optimizer._new_entries(
                    p, label, options, state, faults, counts
                )
                self._active.add(id(p))
                return {**state, **self._new_state[p]}
        self._idle.append(p)
        return {}

    def step(self, optimizer: Any) -> bool:
        """Everything is checked before anything changes. Once false, it is false for good."""
        self._steps_left -= 1
        current = self._watch is None or self._watch.sees_no_change(optimizer)
        if self._steps_left < 0 or not (current and self._follows(optimizer)):
            return self._decline()
        if self._only is not None and self._only.repeat():
            return True
        calls: Any = [part.check(optimizer, self._groups) for part in self.parts.values()]
        if None in calls:
            return self._decline()
        if self._watch is None:
            for p in filter(self._new_state.get, self._new_state):
                optimizer.state[p].update(self._new_state[p])
            self._new_state, self._watch = {}, StateGuard(optimizer, self._adapted, self._idle)
        if not calls and any(map(needs_norm, self._groups)):
            self._reduce(calls)  # other ranks are waiting
        take_step(calls, 1.0, self._reduce)
        for part in self.parts.values():
            part.finish()
        return True

    def _decline(self) -> bool:
        self._steps_left = 0
        return False

    def _follows(self, optimizer: Any) -> bool:
        """Takes up the groups' options and rates, unless they call for other moments."""
        if optimizer._option_values() != self._options:
            groups = optimizer._core_groups()
            if list(map(optimizer._moments_of, groups)) != self._needs:
                return False
            for part in self.parts.values() if groups != self._groups else ():
                part.configure(groups)
            options = optimizer._option_values()
            self._groups, self._options = groups, options if _is_immutable(tuple(options)) else None
        for part in self.parts.values():
            part.follow_rates(optimizer.param_groups)
        return True


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


class Part:
    """The parameters on one device."""

    def __init__(
        self,
        optimizer: Any,
        members: list[Member],
        groups: list[Group],
        counts: Any,
        mesh: Any,
        old: "Part | None",
    ) -> None:
        parameters, positions, memberships, states = zip(*members, strict=True)
        self._parameters, recipe = parameters, optimizer._recipe
        # A parameter with gaps in memory is updated in a copy.
        gapped = [p for p in parameters if not _moments.fills_one_block(local(p))]
        self._copies = {p: local(p).detach().clone() for p in gapped}
        arrays = tuple(local_reals(self._copies.get(p, p)) for p in parameters)
        self.adapted = [p for p, array in zip(parameters, arrays, strict=True) if array is not p]
        weights = Weights(list_of(positions), arrays)
        device, count_dtype = weights.layout.device, str(counts).removeprefix("torch.")
        self._rates = [Rate(device, arrays[0], -math.inf) for _ in groups]
        # Where torch keeps no count, all that matters is whether the moments are new.
        begun = [_moments.has_values(optimizer.state.get(p, {})) for p in parameters]
        portions = [1.0 if mesh is None else _mesh.portion(p, mesh) for p in parameters]
        with device.active(arrays[0]):
            xp = device.xp
            self._memory = (
                xp.asarray(begun, count_dtype),
                xp.asarray(portions),
                xp.zeros(len(arrays)),
            )
        own_counts, portion, steps = map(row_addresses, self._memory)
        pairs = zip(states, own_counts, strict=True)
        self._operands: dict[str, Any] = {
            "index": positions,  # which seeds the rounding
            "rate": [self._rates[group].address for group in memberships],
            "steps": steps,
            "updates": [address_of(state.get("step")) or own for state, own in pairs],
            **({} if mesh is None else {"portion": portion}),
        }
        for name in sorted({name for group in groups for name in recipe.moments(group.options)}):
            key = optimizer.moment_names.get(name, name)
            self._operands[recipe.rule.operand(name)] = [address_of(s.get(key)) for s in states]
        if recipe.average is not None:
            recipe.average._fuse(weights)
            self._operands |= recipe.average._operands()
        over = None if old is None else old.stepper
        self.stepper: Stepper = Stepper(
            recipe, weights, memberships, len(groups), over, count_dtype
        )
        self.configure(groups)

    def configure(self, groups: list[Group]) -> None:
        self.stepper.configure(groups, self._operands)

    def follow_rates(self, groups: Sequence[Any]) -> None:
        for rate, group in zip(self._rates, groups, strict=True):
            if (lr := group["lr"]) is not rate.source or rate.polled:
                elsewhere = isinstance(lr, torch.Tensor) and lr.device != self._parameters[0].device
                rate.set(float(lr) if elsewhere else lr)

    def repeat(self) -> bool:
        runner = self.stepper.runners.get(0)
        return runner is not None and runner.repeat(tuple(map(_gradient_of, self._parameters)), 1.0)

    def check(self, optimizer: Any, groups: list[Group]) -> Call | None:
        given, stepper = [], self.stepper
        for p, group, array in zip(
            self._parameters, stepper.members, stepper.weights.given, strict=True
        ):
            if (grad := p.grad) is not None:
                grad = optimizer._usable_gradient(_mesh.placed_like(p, grad), groups[group])
                grad = sparse_rows(array, grad) if grad.is_sparse else local_reals(grad)
            given.append(grad)
        for p, copy in self._copies.items():
            copy.copy_(local(p).detach())
        return stepper.check(tuple(given), 0)

    def finish(self) -> None:
        moved = [p for p in self.adapted if p.grad is not None]
        for p in self._copies.keys() & moved:
            local(p).detach().copy_(self._copies[p])
        announce_writes(moved)
