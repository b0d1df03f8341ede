"""Callbacks for Lightning. Needs the `lightning` extra."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning import pytorch
from lightning.pytorch import strategies

from fastslope._control.callbacks.autopilot import Piloting
from fastslope._control.callbacks.base import Callback
from fastslope._control.callbacks.plateau import Scheduling
from fastslope._control.events import Event
from fastslope._core import checks
from fastslope._core.state import Commit, State
from fastslope.torch._training import TorchTraining, with_arrays, with_tensors

__all__ = ["AutopilotCallback", "PlateauCallback"]

_SHARDING = ("DeepSpeedStrategy", "FSDPStrategy", "ModelParallelStrategy")


class _Fit(TorchTraining):
    def __init__(self, trainer: Any, module: Any) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        all_reduce = functools.partial(_sum, trainer.strategy) if trainer.world_size > 1 else None
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        super().__init__(module, trainer.optimizers, schedulers, scaler, all_reduce)
        self.trainer, self.global_step = trainer, trainer.global_step
        self.losses: list[float] = []  # of the batches that are being accumulated
        self.last_loss: float | None = None
        self.savers = [c for c in trainer.checkpoint_callbacks if hasattr(c, "save_top_k")]
        self._settings: list[tuple[Any, int, Any]] = []
        if not self.global_step:
            self.expect_warm_up()

    def allow_checkpoints(self, allowed: bool) -> None:
        for saver, save_top_k, save_last in self._settings:
            saver.save_top_k, saver.save_last = save_top_k, save_last
        self._settings = [] if allowed else [(s, s.save_top_k, s.save_last) for s in self.savers]
        for saver, _, _ in self._settings:
            saver.save_top_k, saver.save_last = 0, False

    def may_checkpoint_now(self) -> bool:
        """Lightning keeps the intervals private; without them any step may be the one."""
        intervals = [
            1 if getattr(s, "_train_time_interval", 1) else getattr(s, "_every_n_train_steps", 1)
            for s in self.savers
        ]
        return any(n and self.global_step % n == 0 for n in intervals)


class _Hooks(Callback, pytorch.Callback):
    __slots__ = ()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # global_step and max_steps count the steps of each optimizer.
        count = len(trainer.optimizers) or 1
        limits = (trainer.estimated_stepping_batches, trainer.max_steps // count)
        total = min((int(limit) for limit in limits if 0 < limit < math.inf), default=None)
        self._begin(_Fit(trainer, pl_module), trainer.global_step // count, total)
        trainer.should_stop |= self.done

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit, loss = self._training, outputs.get("loss") if outputs else None
        if loss is not None:  # which Lightning has divided
            fit.losses.append(checks.number("loss", loss) * trainer.accumulate_grad_batches)
        if trainer.global_step == fit.global_step:
            return
        if fit.losses:
            fit.last_loss = sum(fit.losses) / len(fit.losses)
            self._take(fit.last_loss)
        else:
            self._miss(fit, pl_module.automatic_optimization)
        fit.losses, fit.global_step = [], trainer.global_step
        trainer.should_stop |= self.done
        if fit.may_checkpoint_now():
            self._guard_checkpoints()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            if self._monitor:
                self._validate(trainer.callback_metrics)
                trainer.should_stop |= self.done
            self._guard_checkpoints()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._guard_checkpoints()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._guard_checkpoints()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._training is not None:
            self._training.allow_checkpoints(True)
            self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """No hook follows `save_on_exception`, so it is told that this step is saved already."""
        fit = self._training
        if fit is None:
            return
        fit.allow_checkpoints(True)
        savers = [saver for saver in fit.savers if getattr(saver, "save_on_exception", False)]
        if savers and not self._may_save(alone=True):  # the other ranks may never get here
            for saver in savers:
                saver._last_global_step_saved = trainer.global_step
        Callback._end(self)

    def _miss(self, fit: _Fit, automatic: bool) -> None:
        """Takes a step for which `training_step` returned nothing."""
        raise NotImplementedError

    def _guard_checkpoints(self) -> None:
        """Lightning runs a `ModelCheckpoint`'s hooks after ours."""
        if self._training.savers:
            self._training.allow_checkpoints(self._may_save())

    def _report(self, event: Event) -> None:
        trainer = self._training.trainer
        for logger in trainer.loggers:
            logger.log_metrics({f"fastslope/{event.kind}": event.lr}, step=trainer.global_step)


class PlateauCallback(_Hooks, Scheduling):
    """Lowers the rate of every optimizer on a plateau, and finally stops the fit.

    It takes the loss that `training_step` returns, once for each optimizer step, or else the
    logged metric named `monitor` after each validation. The other options are those of
    `fastslope.PlateauScheduler`. Its state goes into Lightning's checkpoints.
    """

    def _miss(self, fit: _Fit, automatic: bool) -> None:
        if not (automatic or self._monitor or self._steps):
            raise ValueError("PlateauCallback needs training_step to return the loss, or monitor=")


class AutopilotCallback(_Hooks, Piloting):
    """Finds a rate, anneals it to the trainer's last step, and rolls back a run that diverges.

    Schedulers from `configure_optimizers` no longer set the rate. `monitor` is "loss", for what
    `training_step` returns, "validation", for the logged "val_loss", or another logged metric.
    The other options are those of `fastslope.Autopilot`. Its state goes into Lightning's
    checkpoints.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        sharding = tuple(getattr(strategies, n) for n in _SHARDING if hasattr(strategies, n))
        if stage == "fit" and isinstance(trainer.strategy, sharding):
            raise ValueError(
                f"AutopilotCallback cannot steer a {type(trainer.strategy).__name__}: each rank "
                "has its own shard to roll back, and Lightning saves a callback's state for one "
                "rank only. Use DDP, or PlateauCallback"
            )

    def _miss(self, fit: _Fit, automatic: bool) -> None:
        """The step counts against the budget all the same."""
        if fit.last_loss is not None:
            self._take(fit.last_loss)
        elif not automatic:
            raise ValueError("AutopilotCallback needs training_step to return the loss")

    def _state(self) -> State:
        return with_tensors(super()._state())

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        return super()._prepare(with_arrays(state))


def _sum(strategy: Any, value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64, device=strategy.root_device)
    return strategy.reduce(tensor, reduce_op="sum").item()
