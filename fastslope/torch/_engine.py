"""Steps a torch optimizer's parameters and state, for as long as they stay where they are."""

import functools
import operator
import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from fastslope._fused.buffers import row_addresses
from fastslope._fused.nest import ARRAY, Structure
from fastslope._fused.rows import SparseElements, SparseRows
from fastslope._fused.tensors import announce_writes, local, local_reals, outgrows_storage
from fastslope._fused.weights import Weights
from fastslope._optim import norm
from fastslope._optim.groups import Group
from fastslope._optim.rate import Rate
from fastslope._optim.stepper import Stepper, needs_norm, take_step
from fastslope.torch import _mesh
from fastslope.torch._moments import (
    MOST_STEPS_OF_AN_ENGINE,
    count_dtype,
    fills_one_block,
    has_values,
)

_gradient_of = operator.attrgetter("grad")
_parameters_of = operator.itemgetter("params")


class Member(NamedTuple):
    """A parameter. `state` has its count and moments, and lacks those if it is only averaged."""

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
        self._options, self._groups = None, optimizer._core_groups()
        self._needs = list(map(optimizer._needs, self._groups))
        places, state = numbered(optimizer.param_groups), optimizer.state
        counts = count_dtype([state[p] for p in places if p in state])
        self._active, self._idle, self._fresh = set(), [], {}
        by_device: dict[Any, list[Member]] = {}
        for p, (position, index) in places.items():
            present, kept = p.grad is not None, state.get(p) or {}
            wanted = present or bool(kept) or (old is not None and id(p) in old._active)
            faults = wanted and optimizer._faults(p, self._groups[index], kept, counts)
            if present or (wanted and not faults and not outgrows_storage(local(p))):
                self._active.add(id(p))
                self._fresh[p] = optimizer._made(
                    p, f"parameter {position}", optimizer.param_groups[index], kept, faults, counts
                )
                tensors = {**kept, **self._fresh[p]}
            else:
                self._idle.append(p)
                tensors = {}
            if id(p) in self._active or optimizer.average is not None:
                by_device.setdefault(p.device, []).append(Member(p, position, index, tensors))
        if len(by_device) > 1 and optimizer.average is not None:
            raise ValueError(f"average needs all parameters on one device, got {list(by_device)}")
        mesh, before = _mesh.widest_mesh(places), {} if old is None else old.parts
        self.parts = {
            device: _Part(optimizer, members, self._groups, counts, mesh, before.get(device))
            for device, members in by_device.items()
        }
        self._reduce: Any = None
        if optimizer._all_reduce is not None or (mesh is None and len(self.parts) != 1):
            self._reduce = functools.partial(norm.add_up, optimizer._all_reduce or float)
        elif mesh is not None:
            self._reduce = functools.partial(_mesh.add_up, mesh)
        self._adapted = [p for part in self.parts.values() for p in part.adapted]
        simple = self._reduce is None and mesh is None and not self._adapted
        self._only = next(iter(self.parts.values())) if simple else None
        self._steps_left, self._ids = MOST_STEPS_OF_AN_ENGINE, None

    def step(self, optimizer: Any) -> bool:
        """Everything is checked before anything changes. Once false, it is false for good."""
        self._steps_left -= 1
        if self._steps_left < 0 or not (self._is_current(optimizer) and self._follows(optimizer)):
            self._steps_left = 0
            return False
        if self._only is not None and self._ids is not None and self._only.repeat():
            return True
        calls = [part.check(optimizer, self._groups) for part in self.parts.values()]
        if None in calls:
            self._steps_left = 0
            return False
        if self._ids is None:
            self._take_charge(optimizer)
        if calls:
            take_step(calls, 1.0, self._reduce)
        elif any(map(needs_norm, self._groups)):
            self._reduce(calls)  # other ranks are waiting
        for part in self.parts.values():
            part.finish()
        return True

    def _take_charge(self, optimizer: Any) -> None:
        """State is held weakly, so that whoever drops or offloads it frees its memory."""
        for p, fresh in self._fresh.items():
            if fresh:
                optimizer.state[p].update(fresh)
        self._fresh = {}
        states = chain(*map(dict.values, (optimizer.state.get(p, {}) for p in self._parameters())))
        self._tensors = [
            weakref.ref(t) for t in states if isinstance(t, torch.Tensor) and not t.is_sparse
        ]
        self._addresses, self._ids = self._located(), _identities(optimizer)

    def _parameters(self) -> list[Any]:
        return [p for part in self.parts.values() for p in part.parameters]

    def _located(self) -> list[int]:
        tensors: Any = map(operator.call, self._tensors)
        if self._adapted:
            tensors = map(local, chain(tensors, self._adapted))
        return list(map(torch.Tensor.data_ptr, tensors))

    def _is_current(self, optimizer: Any) -> bool:
        if self._ids is None:
            return True
        try:
            in_place = _identities(optimizer) == self._ids and self._located() == self._addresses
        except TypeError:  # a tensor is gone, and another has taken its id
            return False
        return in_place and not (self._idle and any(p.grad is not None for p in self._idle))

    def _follows(self, optimizer: Any) -> bool:
        """Takes up the groups' options and rates, unless they call for other moments."""
        groups = optimizer.param_groups
        if [tuple(map(group.get, optimizer._option_keys)) for group in groups] != self._options:
            new = optimizer._core_groups()
            if list(map(optimizer._needs, new)) != self._needs:
                return False
            for part in self.parts.values() if new != self._groups else ():
                part.configure(new)
            options = [tuple(map(group.get, optimizer._option_keys)) for group in groups]
            self._groups, self._options = new, options if _is_immutable(tuple(options)) else None
        for part in self.parts.values():
            part.follow_rates(groups)
        return True


def _identities(optimizer: Any) -> list[Any]:
    listed = list(map(_parameters_of, optimizer.param_groups))
    state = optimizer.state
    return [*map(len, listed), *map(id, chain(*listed, state, *map(dict.values, state.values())))]


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, float | int | str | torch.dtype)


class _Part:
    """The parameters on one device."""

    def __init__(
        self,
        optimizer: Any,
        members: list[Member],
        groups: list[Group],
        counts: Any,
        mesh: Any,
        old: "_Part | None",
    ) -> None:
        self.parameters = [member.parameter for member in members]
        # A parameter with gaps in memory is updated in a copy.
        self._copies = {
            p: local(p).detach().clone() for p in self.parameters if not fills_one_block(local(p))
        }
        arrays = tuple(local_reals(self._copies.get(p, p)) for p in self.parameters)
        self.adapted = [
            p for p, array in zip(self.parameters, arrays, strict=True) if array is not p
        ]
        weights = Weights(list_of([member.position for member in members]), arrays)
        device, recipe = weights.layout.device, optimizer._recipe
        self._rates = [Rate(device, arrays[0], -float("inf")) for _ in groups]
        # Where torch keeps no count, all that matters is whether a moment is new.
        own = [float(has_values(optimizer.state.get(p, {}))) for p in self.parameters]
        portions = [1.0 if mesh is None else _mesh.portion(p, mesh) for p in self.parameters]
        with device.active(arrays[0]):
            dtype = str(counts).removeprefix("torch.")
            self._memory = (
                device.xp.asarray(own, dtype),
                device.xp.asarray(portions),
                device.xp.zeros(len(members)),
            )
        own_counts, portion, steps = map(row_addresses, self._memory)
        self._operands: dict[str, Any] = {
            "index": [member.position for member in members],
            "rate": [self._rates[member.group].address for member in members],
            "steps": steps,
            "updates": [
                _address(m.state, "step") or at for m, at in zip(members, own_counts, strict=True)
            ],
            **({} if mesh is None else {"portion": portion}),
        }
        for name in sorted({name for group in groups for name in recipe.moments(group.options)}):
            key = optimizer.moment_names.get(name, name)
            self._operands[recipe.rule.operand(name)] = [_address(m.state, key) for m in members]
        if recipe.average is not None:
            recipe.average._fuse(weights)
            self._operands |= recipe.average._operands()
        over, memberships = old and old.stepper, [member.group for member in members]
        self.stepper: Stepper = Stepper(recipe, weights, memberships, len(groups), over, dtype)
        self.configure(groups)

    def configure(self, groups: list[Group]) -> None:
        self.stepper.configure(groups, self._operands)

    def follow_rates(self, groups: Sequence[Any]) -> None:
        for rate, group in zip(self._rates, groups, strict=True):
            if (lr := group["lr"]) is not rate.source or rate.polled:
                elsewhere = isinstance(lr, torch.Tensor) and lr.device != self.parameters[0].device
                rate.set(float(lr) if elsewhere else lr)

    def repeat(self) -> bool:
        runner = self.stepper.runners.get(0)
        return runner is not None and runner.repeat(tuple(map(_gradient_of, self.parameters)), 1.0)

    def check(self, optimizer: Any, groups: list[Group]) -> Any:
        given = []
        for p, member in zip(self.parameters, self.stepper.members, strict=True):
            grad = p.grad
            if grad is not None:
                grad = optimizer._gradient(_mesh.placed_like(p, grad), groups[member])
                grad = (
                    _sparse(self._copies.get(p, p), grad) if grad.is_sparse else local_reals(grad)
                )
            given.append(grad)
        for p, copy in self._copies.items():
            copy.copy_(local(p).detach())
        return self.stepper.check(tuple(given), 0)

    def finish(self) -> None:
        moved = [p for p in self.adapted if p.grad is not None]
        for p in self._copies.keys() & moved:
            local(p).detach().copy_(self._copies[p])
        announce_writes(moved)


def _address(state: dict[str, Any], key: str) -> int:
    value = state.get(key)
    return local(value).data_ptr() if isinstance(value, torch.Tensor) and not value.is_sparse else 0


def _sparse(parameter: Any, grad: Any) -> SparseRows:
    """The uncoalesced entries, since the kernels add up repeats more quickly than torch."""
    indices, values, axes = grad._indices(), local_reals(grad._values()), grad.sparse_dim()
    if axes == 1:
        return SparseRows(indices[0], values)
    array = local_reals(parameter)
    within = torch.zeros((), dtype=torch.int64, device=indices.device)
    for size, stride in zip(array.shape[axes:], array.stride()[axes:], strict=True):
        within = within[..., None] + torch.arange(size, device=indices.device) * stride
    starts = (indices * indices.new_tensor(array.stride()[:axes])[:, None]).sum(0)
    return SparseElements(starts.view(-1, *[1] * within.ndim) + within, values)
