"""A Lightning callback. Needs the `lightning` extra."""

import functools
from typing import Any

import torch
from lightning.pytorch import Callback

from fastslope._control.callbacks import Schedule, Scheduling
from fastslope._control.rates import Rates
from fastslope._core import checks


class PlateauCallback(Scheduling, Callback):
    """Lowers the rate of every optimizer on a plateau, and finally stops the fit.

    It takes the loss that `training_step` returns, once for each optimizer step, or else the
    logged metric named `monitor` after each validation. The other options are those of
    `fastslope.PlateauScheduler`. Its state goes into Lightning's checkpoints.
    """

    def __init__(self, *, monitor: str | None = None, **options: Any) -> None:
        self._schedule = Schedule(monitor, options)
        self._losses: list[float] = []
        self._global_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not (trainer.global_step and self._schedule.steps):
            self._schedule.start(max(rates.lr for rates in _rates(trainer)))
        distributed = trainer.world_size > 1
        self._schedule.connect(functools.partial(_sum, trainer.strategy) if distributed else None)
        self._losses, self._global_step = [], trainer.global_step
        trainer.should_stop |= self.done

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._schedule.monitor:
            return
        loss = outputs.get("loss") if outputs else None
        if loss is not None:
            # Lightning hands over the loss divided by this.
            self._losses.append(checks.number("loss", loss) * trainer.accumulate_grad_batches)
        elif not (pl_module.automatic_optimization or self._losses or self._schedule.steps):
            raise ValueError("PlateauCallback needs training_step to return the loss, or monitor=")
        if self._losses and trainer.global_step != self._global_step:
            self._step(trainer, sum(self._losses) / len(self._losses))
            self._losses = []
        self._global_step = trainer.global_step

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._schedule.monitor and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._step(trainer, self._schedule.metric(trainer.callback_metrics))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._schedule.connect(None)

    def _step(self, trainer: Any, loss: Any) -> None:
        def scale_rate(factor: float) -> None:
            for rates in _rates(trainer):
                rates.scale(factor)

        self._schedule.step(loss, scale_rate)
        trainer.should_stop |= self.done


def _rates(trainer: Any) -> list[Rates]:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [
        Rates(optimizer, [s for s in schedulers if s.optimizer is optimizer])
        for optimizer in trainer.optimizers
    ]


def _sum(strategy: Any, value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64, device=strategy.root_device)
    return strategy.reduce(tensor, reduce_op="sum").item()
