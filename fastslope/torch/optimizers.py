"""The fused optimizers as `torch.optim.Optimizer` classes."""

import math
import operator
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from fastslope._core import checks
from fastslope._core.distributed import AllReduce, check_all_reduce
from fastslope._core.state import State
from fastslope._optim import optimizer, rules
from fastslope.torch._engine import Engine, gradient_of

_parameters_of = operator.itemgetter("params")


class Optimizer(torch.optim.Optimizer):
    """Takes the options of its `core` class, for all parameters or in each group.

    `clip_norm` and `skip_nonfinite` measure the gradient over all groups, and with `all_reduce`
    over ranks that each own a shard. To use a rule of your own, subclass this and set `core`.
    """

    core: ClassVar[type[optimizer.Optimizer]]
    # torch's names for the rule's moments, so that checkpoints pass both ways.
    moment_names: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        *,
        state_dtype: Any = None,
        all_reduce: AllReduce | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(self, "core"):
            raise TypeError(
                "Optimizer needs a subclass whose `core` is a fastslope optimizer class"
            )
        check_all_reduce(all_reduce)
        if state_dtype is not None:
            name = str(state_dtype).removeprefix("torch.")
            state_dtype = checks.choice("state_dtype", name, ("bfloat16", "float32"))
        rule = self.core._rule
        defaults = {"lr": rule.default_lr if lr is None else lr, **rule.checked(options)}
        self._all_reduce = all_reduce
        self._forget()
        super().__init__(params, {**defaults, "state_dtype": state_dtype})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._check({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` returns."""
        # torch's wrapper costs as much as a small update, so it runs only when it has work to do.
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        ):
            return self._observed_step(closure=closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]

    @torch.compiler.disable
    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._is_stale():
            self._adopt(self._built(self.param_groups, self.state))
        for index, engine in self._engines:
            if engine.follow(self.param_groups[index]):
                self._adopt(self._engines)
        if len(self._engines) > 1:
            self._measure()
        for _, engine in self._engines:
            engine.core.step(list(map(gradient_of, engine.parameters)))
        return loss

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)

    def load_state_dict(self, state_dict: State) -> None:
        """Also takes the state of torch's own class. What does not fit changes nothing."""
        engines: list[tuple[int, Engine]] = []

        # torch would round the moments to the parameters' dtype, so they go around it.
        def take_state(_: Any, saved: State) -> State | None:
            sizes = [
                [len(g["params"]) for g in gs] for gs in (saved["param_groups"], self.param_groups)
            ]
            if sizes[0] != sizes[1]:
                return None  # torch says what is wrong
            groups = [self._check({**self.defaults, **_renamed(g)}) for g in saved["param_groups"]]
            live = [
                {**g, "params": ours["params"]}
                for g, ours in zip(groups, self.param_groups, strict=True)
            ]
            pairs = zip(*(chain(*map(_parameters_of, gs)) for gs in (live, groups)), strict=True)
            states = {p: saved["state"][key] for p, key in pairs if key in saved["state"]}
            engines.extend(self._built(live, states))
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self._adopt(engines), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _check(self, group: dict[str, Any]) -> dict[str, Any]:
        checks.real("lr", group["lr"], 0)
        self.core._rule.checked({name: group[name] for name in self.core._rule.defaults})
        for name in ("maximize", "centered", "differentiable"):
            if group.get(name):
                raise ValueError(f"{type(self).__name__} has no option {name!r}")
        return group

    def _built(self, groups: list[Any], states: Mapping[Any, Any]) -> list[tuple[int, Engine]]:
        """One engine for each group and device. Frozen parameters get no state."""
        parts: dict[tuple[int, Any], list[Any]] = {}
        for index, group in enumerate(groups):
            for p in dict.fromkeys(group["params"]):
                if p.requires_grad or p.grad is not None or states.get(p):
                    parts.setdefault((index, p.device), []).append(p)
        # An engine asks this for the sum of squares beyond its own parameters.
        total = self._all_reduce if len(parts) == 1 else self._squares
        engines = []
        for (index, _), parameters in parts.items():
            engine = Engine(self.core, self.moment_names, groups[index], parameters, total)
            engine.load(states)
            engines.append((index, engine))
        return engines

    def _adopt(self, engines: list[tuple[int, Engine]]) -> None:
        for _, engine in engines:
            self.state.update(engine.states())
        active = {p for _, engine in engines for p in engine.parameters}
        self._frozen = [p for g in self.param_groups for p in g["params"] if p not in active]
        self._engines, self._seen = engines, self._objects()

    def _forget(self) -> None:
        self._engines, self._seen, self._frozen = [], [], []
        self._squares = _Total()

    def _objects(self) -> list[Any]:
        return [
            *chain(*map(_parameters_of, self.param_groups)),
            *chain(*map(dict.values, self.state.values())),
        ]

    def _is_stale(self) -> bool:
        """Whether parameters or state were added, replaced or cleared behind our back."""
        objects = self._objects()
        return (
            len(objects) != len(self._seen)
            or any(map(operator.is_not, objects, self._seen))
            or any(p.grad is not None for p in self._frozen)
        )

    def _measure(self) -> None:
        if any(g["clip_norm"] is not None or g["skip_nonfinite"] for g in self.param_groups):
            grads = (p.grad for _, engine in self._engines for p in engine.parameters)
            total = sum((_squared_norm(grad) for grad in grads if grad is not None), 0.0)
            self._squares.value = total if self._all_reduce is None else self._all_reduce(total)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_all_reduce": self._all_reduce}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_engines" not in vars(self):
            self._forget()


class _Total:
    value = 0.0

    def __call__(self, _: float) -> float:
        return self.value


def _squared_norm(grad: Any) -> float:
    norm = torch.linalg.vector_norm(grad).item()
    if norm == math.inf or grad.element_size() < 4:
        norm = torch.linalg.vector_norm(grad, dtype=torch.float64).item()
    return norm * norm


def _renamed(group: State) -> State:
    return {
        "rho" if name == "alpha" and "centered" in group else name: v for name, v in group.items()
    }


class SGD(Optimizer):
    """`fastslope.SGD`, in the place of `torch.optim.SGD`."""

    core = rules.SGD
    moment_names: ClassVar = {"velocity": "momentum_buffer"}


class AdaGrad(Optimizer):
    """`fastslope.AdaGrad`, in the place of `torch.optim.Adagrad`."""

    core = rules.AdaGrad
    moment_names: ClassVar = {"sum_of_squares": "sum"}


class RMSProp(Optimizer):
    """`fastslope.RMSProp`, in the place of `torch.optim.RMSprop`, whose `alpha` is `rho`."""

    core = rules.RMSProp
    moment_names: ClassVar = {"mean_square": "square_avg", "velocity": "momentum_buffer"}


class Adam(Optimizer):
    """`fastslope.Adam`, in the place of `torch.optim.Adam`."""

    core = rules.Adam
    moment_names: ClassVar = {
        "mean": "exp_avg",
        "mean_square": "exp_avg_sq",
        "largest_mean_square": "max_exp_avg_sq",
    }


class AdamW(Adam):
    """`fastslope.AdamW`, in the place of `torch.optim.AdamW`."""

    core = rules.AdamW
