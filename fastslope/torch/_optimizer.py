"""The base of the torch optimizers: torch's groups, state and checkpoints, on the core's steps."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from fastslope import migrations
from fastslope._core import checks
from fastslope._core.atomic import give_lock, uninterrupted
from fastslope._core.distributed import AllReduce, check_all_reduce
from fastslope._core.state import State
from fastslope._fused.layout import HALVES
from fastslope._optim import optimizer, pipeline
from fastslope._optim.averages.base import Average, check_average
from fastslope._optim.groups import Group
from fastslope._optim.recipe import Recipe
from fastslope.torch import _moments
from fastslope.torch._checkpoints import loading
from fastslope.torch._engine import Engine, list_of, numbered
from fastslope.torch._hooks import may_be_observed

# These choose among torch's ways to the same result. Ours is fused, and can always be captured.
_IMPLEMENTATIONS = ("foreach", "fused", "capturable")


class Optimizer(torch.optim.Optimizer):
    """Takes the options of its `core` class and `maximize`, for all parameters or in each group.

    `clip_norm` and `skip_nonfinite` measure the gradient over all groups, over the shards of
    DTensors, and with `all_reduce` over ranks that each own a shard. `average` is an `EMA`,
    `Polyak` or `SWA`. To use a rule of your own, subclass this and set `core`.
    """

    core: ClassVar[type[optimizer.Optimizer]]
    # torch's names for the rule's moments, so that checkpoints pass both ways.
    moment_names: ClassVar[Mapping[str, str]] = {}

    # The class of torch's that this one stands for. Its groups then have only that one's keys, and
    # any of ours that were given.
    _like: ClassVar[Any] = None
    _lock: Any

    def __init__(
        self,
        params: Any,
        lr: Any = None,
        *,
        average: Average | None = None,
        all_reduce: AllReduce | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(self, "core"):
            raise TypeError(
                "Optimizer needs a subclass whose `core` is a fastslope optimizer class"
            )
        check_average(average)
        check_all_reduce(all_reduce)
        rule = self.core._rule
        self._set_up(None, all_reduce)
        for name in options.keys() - {*self._option_keys, *_IMPLEMENTATIONS}:
            rule.checked({name: None})  # which lists those that there are
        if "state_dtype" in options:
            options["state_dtype"] = _state_dtype(options["state_dtype"])
        others = {} if self._like else {**rule.defaults, "state_dtype": None}
        defaults = {"lr": rule.default_lr if lr is None else lr, **others, **options}
        self._checked_group(dict(defaults))
        super().__init__(params, defaults)
        self._set_up(average, all_reduce)

    def _set_up(self, average: Average | None, all_reduce: AllReduce | None) -> None:
        self._average, self._all_reduce = average, all_reduce
        self._recipe = Recipe(self.core._rule, average)
        self._engine: Engine | None = None
        torchs = ("maximize", "differentiable", *self._more_keys())
        self._option_keys = (*self.core._rule.defaults, "state_dtype", *torchs)
        give_lock(self, None if average is None else average._lock)
        self._share_parameters()

    def _share_parameters(self) -> None:
        if self._average is not None:
            parameters = tuple(numbered(self.param_groups))
            self._average._belong_to(list_of(range(len(parameters))), parameters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._respell(param_group)
            self._checked_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self._share_parameters()

    @property
    def average(self) -> Average | None:
        return self._average

    @property
    def grad_norm(self) -> float | None:
        """The last gradient's norm before clipping; None if no step has measured one."""
        steppers = self._steppers()
        return steppers[0].report(pipeline.GRAD_NORM) if steppers and steppers[0].measures else None

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped. Like `grad_norm`, it is no part of the state."""
        return int(max((s.report(pipeline.SKIPPED_STEPS) for s in self._steppers()), default=0))

    def _steppers(self) -> list[Any]:
        return [] if self._engine is None else [p.stepper for p in self._engine.parts.values()]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` returns."""
        return self._dispatch_step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    @torch.compiler.disable
    def _dispatch_step(self, closure: Callable[[], Any] | None) -> Any:
        if may_be_observed(self):
            return self._observed_step(**({} if closure is None else {"closure": closure}))
        return self._fused_step(closure)

    def _fused_step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock:
            engine = self._engine
            while engine is None or not engine.step(self):
                engine = Engine(self, self._engine)
            self._engine = engine
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_fused_step)

    # What differs from class to class.

    def _more_keys(self) -> tuple[str, ...]:
        """The keys of a group, besides the core's options, that can change a result."""
        return ()

    def _respell(self, group: dict[str, Any]) -> None:
        """Gives a group torch's name for an option that it has under another."""

    def _core_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: _flag(name, group[name]) if isinstance(default, bool) else group[name]
            for name, default in self.core._rule.defaults.items()
            if name in group
        }

    def _usable_gradient(self, grad: Any, group: Group) -> Any:
        """What to step with, dense or sparse."""
        return grad if grad.is_sparse or grad.layout is torch.strided else grad.to_sparse()

    def _first_value(self, group: Mapping[str, Any]) -> float:
        """Of a moment."""
        return 0.0

    def _keeps_count(self, parameter: Any, group: Group) -> bool:
        return True

    # From torch's groups and state to the core's.

    def _checked_group(self, group: dict[str, Any], least_lr: float = 0) -> Group:
        checks.real("lr", group["lr"], least_lr)
        self._first_value(group)
        self._moments_of(core_group := self._core_group(group))
        return core_group

    def _core_group(self, group: Mapping[str, Any]) -> Group:
        for name in ("differentiable", "centered"):
            if group.get(name) and name not in self.core._rule.defaults:
                raise ValueError(f"{type(self).__name__} has no option {name!r}")
        key, decoupled = "decoupled_weight_decay", self.core.decoupled
        return Group(
            self.core._rule.checked(self._core_options(group)),
            _flag(key, group.get(key, decoupled)) if key in self._option_keys else decoupled,
            _state_dtype(group.get("state_dtype")),
            maximize=_flag("maximize", group.get("maximize")),
        )

    def _option_values(self) -> list[tuple[Any, ...]]:
        """Quick to compare. The core's groups cannot change unless this does."""
        return [tuple(map(group.get, self._option_keys)) for group in self.param_groups]

    def _core_groups(self) -> list[Group]:
        for group in self.param_groups:
            self._respell(group)
        return list(map(self._core_group, self.param_groups))

    def _moments_of(self, group: Group) -> tuple[list[str], str | None]:
        """The moments of a group's parameters, by torch's names, and their dtype."""
        names = self._recipe.moments(group.options)
        return [self.moment_names.get(name, name) for name in names], group.state_dtype

    def _unfit_entries(
        self, p: Any, group: Group, state: Mapping[str, Any], counts: Any
    ) -> list[str]:
        """The entries of a parameter's state that are missing, or not as kernels need them."""
        names, dtype = self._moments_of(group)[0], _moments.moment_dtype(p, group.state_dtype)
        counted = "step" in state or self._keeps_count(p, group)
        miscounted = counted and not _moments.is_count_of(p, state.get("step"), counts)
        wrong = [name for name in names if not _moments.is_moment_of(p, state.get(name), dtype)]
        return ["step"] * miscounted + wrong

    def _new_entries(
        self, p: Any, label: str, group: State, state: Mapping[str, Any], names: Any, counts: Any
    ) -> State:
        """New tensors for these entries, with the values that they have in `state`, if any."""
        dtype, made = _moments.moment_dtype(p, _state_dtype(group.get("state_dtype"))), {}
        for name in names:
            value, what = state.get(name), f"for {label}, state's {name}"
            if name == "step":  # torch's SGD keeps no count
                value = _moments.has_values(state) if value is None else value
                made[name] = _moments.new_count(what, p, value, counts)
            else:
                value = self._first_value(group) if value is None else value
                made[name] = _moments.new_moment(what, p, value, dtype)
        return made

    # Checkpoints.

    def state_dict(self) -> State:
        """As torch's. An average's state is under the key "average"."""
        state = super().state_dict()
        return state if self._average is None else {**state, "average": self._average.state_dict()}

    @uninterrupted
    def load_state_dict(self, state_dict: State) -> None:
        """Also takes the state of torch's own class. What does not fit changes nothing."""
        with self._lock, loading(self):
            super().load_state_dict(state_dict)

    def _completed_group(self, saved: State, live: State) -> State:
        """Options that a checkpoint lacks, as torch's lack `clip_norm`, stay as they are."""
        group, options = dict(saved), {*self.defaults, *self._option_keys}
        self._respell(group)
        self._respell(live)
        return {name: value for name, value in live.items() if name in options} | group

    def __getstate__(self) -> dict[str, Any]:
        if self._average is not None and self._average._is_swapped():
            raise RuntimeError("cannot copy an optimizer while its weights hold an average")
        return {
            **super().__getstate__(),
            "_all_reduce": self._all_reduce,
            "_average": self._average,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch also calls this at the end of a load, with the groups and their state alone."""
        super().__setstate__(state)
        if "defaults" not in state:
            return
        self._set_up(state.get("_average"), state["_all_reduce"])
        kept = migrations.upgraded_torch_optimizer(self.param_groups, self.state)
        for p in self.state.keys() - kept.keys():
            del self.state[p]
        theirs = {} if self._like is None else self._like([torch.zeros(1)]).defaults
        for group in (self.defaults, *self.param_groups):
            self._respell(group)
            group.update(theirs | group)


def rounds_at_random(parameter: Any, group: Group) -> bool:
    return str(parameter.dtype).removeprefix("torch.") in HALVES or group.state_dtype in HALVES


def _flag(name: str, value: Any) -> bool:
    """torch also takes None, 0 and 1."""
    return bool(value) if value in (None, 0, 1) else checks.flag(name, value)


def _state_dtype(dtype: Any) -> str | None:
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    return name and checks.choice("state_dtype", name, ("bfloat16", "float32"))
