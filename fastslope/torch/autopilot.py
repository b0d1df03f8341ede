"""Autopilot for a torch module and its optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from fastslope._control.autopilot import pilot
from fastslope._control.events import Event
from fastslope._control.rates import GROUP_RATES, Rates
from fastslope._core import checks
from fastslope._core.distributed import AllReduce
from fastslope._core.state import Commit, State, require_same
from fastslope.torch._distributed import default_all_reduce


class Autopilot(pilot.Autopilot):
    """Lowers the rate, rolls back and stops. Call `step(loss)` after each `optimizer.step()`.

    A rollback restores the module's parameters and buffers, the optimizer's parameters and state,
    and whatever `save` and `restore` add. `lr` is the largest group's rate; the others keep their
    ratios to it. `schedulers` are the torch schedulers that also set the rate. `all_reduce`
    defaults to torch.distributed's, if that is running. The other options are those of
    `fastslope.Autopilot`.
    """

    def __init__(
        self,
        module: Any,
        optimizer: Any,
        *,
        schedulers: Any = (),
        save: Callable[[], Any] | None = None,
        restore: Callable[[Any], Any] | None = None,
        all_reduce: AllReduce | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        if (save, restore) != (None, None) and not (callable(save) and callable(restore)):
            raise TypeError("save and restore must both be callable")
        rates = Rates(optimizer, schedulers)
        self._training = training = _Training(module, optimizer, save, restore)
        all_reduce = default_all_reduce() if all_reduce is None else all_reduce
        super().__init__(
            rates, save=training.save, restore=training.restore, all_reduce=all_reduce, **options
        )

    def step(self, loss: Any) -> Event | None:
        """Takes the training loss, as a number or a tensor."""
        return super().step(checks.number("loss", loss))

    def _state(self) -> State:
        """With tensors for arrays, so that `torch.load` accepts it."""
        state = {**super()._state(), **self._training.described()}
        return _converted(state, np.ndarray, torch.from_numpy)

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        require_same(state, **self._training.described())
        return super()._prepare(_converted(state, torch.Tensor, lambda t: t.numpy(force=True)))


class _Training:
    """Everything that a rollback undoes."""

    def __init__(self, module: Any, optimizer: Any, save: Any, restore: Any) -> None:
        self._module, self._optimizer, self._save, self._restore = module, optimizer, save, restore

    def described(self) -> State:
        shapes = {name: list(p.shape) for name, p in self._parameters().items()}
        return {"shapes": shapes, "has_callbacks": self._save is not None}

    def save(self) -> State:
        return {
            "parameters": {name: p.detach() for name, p in self._parameters().items()},
            "buffers": {name: buffer.detach() for name, buffer in self._module.named_buffers()},
            "optimizer": self._optimizer.state_dict(),
            "other": None if self._save is None else self._save(),
        }

    def restore(self, saved: State) -> None:
        with torch.no_grad():
            for name, parameter in self._parameters().items():
                parameter.copy_(saved["parameters"].get(name, parameter))
                parameter.grad = None  # it may be NaN, and may be accumulated into
            for name, buffer in self._module.named_buffers():
                old = saved["buffers"].get(name, buffer)
                if (
                    old.shape == buffer.shape
                    and not buffer.is_inference()
                    and 0 not in buffer.stride()
                ):
                    buffer.copy_(old)
                else:
                    owner, _, attribute = name.rpartition(".")
                    setattr(self._module.get_submodule(owner), attribute, old.to(buffer.device))
        self._restore_optimizer(saved["optimizer"])
        if self._restore is not None:
            self._restore(saved["other"])

    def _restore_optimizer(self, saved: State) -> None:
        """The rates stay as they are, and so do groups that were added since."""
        groups = self._optimizer.state_dict()["param_groups"]
        live = [{n: g[n] for n in GROUP_RATES if n in g} for g in self._optimizer.param_groups]
        groups[: len(saved["param_groups"])] = saved["param_groups"]
        self._optimizer.load_state_dict({**saved, "param_groups": groups})
        for group, rates in zip(self._optimizer.param_groups, live, strict=True):
            group.update(rates)

    def _parameters(self) -> dict[str, Any]:
        named = dict(self._module.named_parameters())
        known = set(named.values())
        listed = (p for group in self._optimizer.param_groups for p in group["params"])
        return named | {f".{index}": p for index, p in enumerate(listed) if p not in known}


def _converted(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _converted(item, kind, convert) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_converted(item, kind, convert) for item in tree]
    return convert(tree) if isinstance(tree, kind) else tree
