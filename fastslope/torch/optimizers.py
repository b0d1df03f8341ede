"""The classes of `torch.optim`, with their signatures and results, on fused kernels.

Each also takes, by keyword, `clip_norm`, `skip_nonfinite`, `average`, `state_dtype`, `seed` and
`all_reduce`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from fastslope._core import checks
from fastslope._core.state import State
from fastslope._optim import rules
from fastslope._optim.groups import Group
from fastslope.torch._engine import numbered
from fastslope.torch._moments import count_dtype
from fastslope.torch._optimizer import Optimizer, rounds_at_random


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """From a constructor's `locals()`, all that it was given."""
    named = {n: v for n, v in arguments.items() if n not in ("self", "options", "__class__")}
    return named | arguments["options"]


def _dense(owner: Optimizer, grad: Any, hint: str = "") -> Any:
    if grad.layout is not torch.strided:
        raise RuntimeError(f"{type(owner).__name__} does not support sparse gradients{hint}")
    return grad


class SGD(Optimizer):
    """`torch.optim.SGD`. With momentum or decay, a sparse gradient moves every row."""

    core = rules.SGD
    moment_names: ClassVar = {"velocity": "momentum_buffer"}
    _like = torch.optim.SGD

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Any = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        if nesterov and not momentum:
            raise ValueError("nesterov needs a momentum above zero")
        super().__init__(**_given(locals()))

    def _core_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        options = super()._core_options(group)  # a schedule may take the momentum to zero
        return options if group["momentum"] else options | {"nesterov": False}

    def _usable_gradient(self, grad: Any, group: Group) -> Any:
        grad = super()._usable_gradient(grad, group)
        moves_all = group.options["momentum"] or group.options["weight_decay"]
        return grad.to_dense() if grad.is_sparse and moves_all else grad

    def _keeps_count(self, parameter: Any, group: Group) -> bool:
        return rounds_at_random(parameter, group)


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`."""

    core = rules.AdaGrad
    moment_names: ClassVar = {"sum_of_squares": "sum"}
    _like = torch.optim.Adagrad

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**_given(locals()))
        for p, (_, index) in numbered(self.param_groups).items():  # torch's has state at once
            group = self.param_groups[index]
            self.state[p] = self._new_entries(p, "", group, {}, ("step", "sum"), count_dtype([]))

    def share_memory(self) -> None:
        """Lets other processes update the same sums."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _first_value(self, group: Mapping[str, Any]) -> float:
        return checks.real("initial_accumulator_value", group["initial_accumulator_value"], 0)

    def _core_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return super()._core_options(group) | {"initial_accumulator_value": 0.0}

    def _usable_gradient(self, grad: Any, group: Group) -> Any:
        if group.options["weight_decay"]:
            return _dense(self, grad, " together with weight_decay")
        return super()._usable_gradient(grad, group)


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`. It also takes `bias_correction`, and `rho` for `alpha`."""

    core = rules.RMSProp
    moment_names: ClassVar = {
        "mean_square": "square_avg",
        "velocity": "momentum_buffer",
        "mean": "grad_avg",
    }
    _like = torch.optim.RMSprop

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        if "rho" in options and alpha not in (0.99, options["rho"]):
            raise TypeError("rho is another name for alpha: give only one of them")
        alpha = options.pop("rho", alpha)
        super().__init__(**_given(locals()))

    def _more_keys(self) -> tuple[str, ...]:
        return ("alpha",)

    def _respell(self, group: dict[str, Any]) -> None:
        if "rho" in group:
            group["alpha"] = group.pop("rho")

    def _core_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        rho = checks.real("alpha", group["alpha"], 0, 1, "[)")
        return super()._core_options(group) | {"rho": rho}

    def _usable_gradient(self, grad: Any, group: Group) -> Any:
        return _dense(self, grad)


class Adam(Optimizer):
    """`torch.optim.Adam`."""

    core = rules.Adam
    moment_names: ClassVar = {
        "mean": "exp_avg",
        "mean_square": "exp_avg_sq",
        "largest_mean_square": "max_exp_avg_sq",
    }
    _like = torch.optim.Adam

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        betas = tuple(betas) if hasattr(betas, "__len__") else betas
        super().__init__(**_given(locals()))

    def _more_keys(self) -> tuple[str, ...]:
        return ("decoupled_weight_decay",)

    def _usable_gradient(self, grad: Any, group: Group) -> Any:
        return _dense(self, grad, "; SparseAdam does")


class AdamW(Adam):
    """`torch.optim.AdamW`."""

    core = rules.AdamW
    _like = torch.optim.AdamW

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**_given(locals()), decoupled_weight_decay=True)

    def _completed_group(self, saved: State, live: State) -> State:
        return super()._completed_group(saved, live) | {"decoupled_weight_decay": True}


class SparseAdam(Optimizer):
    """`torch.optim.SparseAdam`."""

    core = rules.SparseAdam
    moment_names = Adam.moment_names
    _like = torch.optim.SparseAdam

    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        if "weight_decay" in options:
            raise TypeError("SparseAdam has no option 'weight_decay'")
        super().__init__(**_given(locals()))

    def _core_options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """To torch's, a group's `weight_decay` means nothing."""
        return super()._core_options(group) | {"weight_decay": 0.0}

    def _usable_gradient(self, grad: Any, group: Group) -> Any:
        if grad.layout is torch.strided:
            raise RuntimeError("SparseAdam does not support dense gradients; Adam does")
        return super()._usable_gradient(grad, group)

    def state_dict(self) -> State:
        """With plain numbers for counts, as torch's has."""
        saved = super().state_dict()
        counted = {k: {**s, "step": int(s["step"])} for k, s in saved["state"].items() if s}
        return {**saved, "state": saved["state"] | counted}
