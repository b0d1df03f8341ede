"""Autopilot for a torch module and its optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fastslope._control.autopilot import pilot
from fastslope._control.events import Event
from fastslope._core import checks
from fastslope._core.distributed import AllReduce
from fastslope._core.state import Commit, State, require_same
from fastslope.torch._distributed import default_all_reduce
from fastslope.torch._training import TorchTraining, with_arrays, with_tensors


class Autopilot(pilot.Autopilot):
    """Finds a rate, anneals, rolls back and stops. Call `step(loss)` after `optimizer.step()`.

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
        all_reduce = default_all_reduce() if all_reduce is None else all_reduce
        self._training = training = TorchTraining(module, [optimizer], schedulers, all_reduce)
        if save and restore:
            training.others["other"] = save, restore
        training.exempt_nonfinite()
        super().__init__(training, all_reduce=all_reduce, **options)

    def step(self, loss: Any) -> Event | None:
        """Takes the training loss, as a number or a tensor."""
        if type(loss) is not float:
            loss = checks.number("loss", loss)
        if self._training.watched:
            self._training.check_held()
        return super().step(loss)

    def _described(self) -> State:
        training = self._training
        return {
            "shapes": {name: list(p.shape) for name, p in training.parameters().items()},
            "has_callbacks": "other" in training.others,
            "rank": torch.distributed.get_rank() if training.is_sharded else None,
        }

    def _state(self) -> State:
        return with_tensors({**super()._state(), **self._described()})

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        require_same({"rank": None, **state}, **self._described())
        return super()._prepare(with_arrays(state))
