"""A callback for the Hugging Face Trainer. Needs the `transformers` extra."""

import functools
import sys
import traceback
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from fastslope._control.callbacks import Schedule, Scheduling
from fastslope._control.rates import Rates
from fastslope._core.state import State


class PlateauCallback(Scheduling, TrainerCallback, ExportableState):
    """Lowers the rate on a plateau, on top of the Trainer's own schedule, and finally stops.

    It takes the loss of each optimizer step, unfiltered and whatever `logging_steps` is, or else
    the metric named `monitor` after each evaluation. The other options are those of
    `fastslope.PlateauScheduler`. Its state goes into the Trainer's checkpoints.
    """

    def __init__(self, *, monitor: str | None = None, **options: Any) -> None:
        self._schedule = Schedule(monitor, options)
        self._arguments = {"monitor": monitor, **options}
        self._trainer: Any = None
        self._loss: Any = 0.0

    def state(self) -> State:
        return {"args": self._arguments, "attributes": {}, "schedule": self.state_dict()}

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        # The Trainer gives callbacks neither itself nor a step's loss, only logged means in which
        # NaN is replaced. So it is found among our callers, and its training_step is watched.
        callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
        trainer = next(caller for caller in callers if isinstance(caller, Trainer))
        _unwatch(trainer)  # in case an exception ended the last run
        trainer.training_step = _Watched(trainer.training_step, self)
        self._trainer, self._loss = trainer, 0.0

        saved = state.stateful_callbacks.get(type(self).__name__)
        if saved and state.global_step:
            self.load_state_dict(saved["schedule"])
        else:
            self._schedule.start(_rates(trainer).lr)
        state.stateful_callbacks[type(self).__name__] = self.state()
        distributed = args.world_size > 1
        self._schedule.connect(
            functools.partial(_sum, trainer.accelerator) if distributed else None
        )
        control.should_training_stop |= self.done

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        loss, self._loss = self._loss, 0.0
        if not self._schedule.monitor:
            self._step(args, control, loss)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **others: Any) -> None:
        monitor, trainer = self._schedule.monitor, self._trainer
        # Each of several evaluation sets is reported on its own.
        if (
            monitor
            and trainer
            and (monitor in metrics or not isinstance(trainer.eval_dataset, dict))
        ):
            self._step(args, control, self._schedule.metric(metrics))

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        _unwatch(self._trainer)
        self._schedule.connect(None)
        self._trainer = None

    def _step(self, args: Any, control: Any, loss: Any) -> None:
        self._schedule.step(loss, lambda factor: _rates(self._trainer).scale(factor))
        if self.done:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # as at the Trainer's own end


class _Watched:
    def __init__(self, training_step: Any, callback: PlateauCallback) -> None:
        self.training_step, self._callback = training_step, callback

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        loss = self.training_step(*arguments, **options)
        self._callback._loss += loss.detach().float()  # already divided among accumulated batches
        return loss


def _unwatch(trainer: Any) -> None:
    if isinstance(trainer.training_step, _Watched):
        trainer.training_step = trainer.training_step.training_step


def _rates(trainer: Any) -> Rates:
    scheduler = trainer.lr_scheduler
    return Rates(trainer.optimizer, [getattr(scheduler, "scheduler", scheduler)])


def _sum(accelerator: Any, value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64, device=accelerator.device)
    return accelerator.reduce(tensor, "sum").item()
