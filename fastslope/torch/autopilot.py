"""Autopilot for a torch module and its optimizer."""

from collections.abc import Mapping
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
    a `GradScaler` given as `scaler`, and whatever `save` and `restore` add. `lr` is the largest
    group's rate; the others keep their ratios to it. `schedulers` are the torch schedulers that
    also set the rate. `all_reduce` defaults to torch.distributed's, if that is running. The other
    options are those of `fastslope.Autopilot`.
    """

    __slots__ = ("_training",)

    def __init__(
        self,
        module: Any,
        optimizer: Any,
        *,
        schedulers: Any = (),
        scaler: Any = None,
        all_reduce: AllReduce | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        all_reduce = default_all_reduce() if all_reduce is None else all_reduce
        self._training = TorchTraining(module, [optimizer], schedulers, scaler, all_reduce)
        self._training.note_masks()
        self._training.recover_cuts()
        self._training.expect_warm_up()
        super().__init__(self._training, all_reduce=all_reduce, **options)

    def step(self, loss: Any) -> Event | None:
        """Takes the training loss, as a number or a tensor."""
        if type(loss) is not float:
            loss = checks.number("loss", loss)
        if self._training.watched:
            self._training.check_held()
        return pilot.Autopilot.step(self, loss)  # super() would cost as much as the step

    def _shapes(self) -> dict[str, list[int]]:
        return {name: list(p.shape) for name, p in self._training.parameters().items()}

    def _state(self) -> State:
        described = {"shapes": self._shapes(), "shard": self._training.shard}
        return with_tensors({**super()._state(), **described})

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        if state["lr"] is not None:  # or it is a pickle's, whose module may be half built
            require_same(state, shard=self._training.shard)
            saved, ours = state["shapes"], self._shapes()
            for name in (name for name in {**ours, **saved} if saved.get(name) != ours.get(name)):
                found, wanted = (shapes.get(name, "absent") for shapes in (saved, ours))
                raise ValueError(f"shapes differ: {name} is {found} in the state, {wanted} here")
        return super()._prepare(with_arrays(state))

    def _arguments(self) -> dict[str, Any]:
        training = self._training
        return super()._arguments() | {
            "module": training.module,
            "optimizer": training.optimizers[0],
            "schedulers": training.schedulers,
            "scaler": training.scaler,
            "masks": sorted(training.masks),
        }

    def _rebuild(self, state: State, **arguments: Any) -> None:
        parts = {name: arguments.pop(name) for name in ("module", "schedulers", "scaler")}
        optimizers, all_reduce = [arguments.pop("optimizer")], arguments["all_reduce"]
        self._training = TorchTraining(optimizers=optimizers, all_reduce=all_reduce, **parts)
        self._training.masks = frozenset(arguments.pop("masks"))
        super()._rebuild(state, optimizer=self._training, **arguments)
