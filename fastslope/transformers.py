"""Callbacks for the Hugging Face Trainer. Needs the `transformers` extra."""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fastslope._control.callbacks.autopilot import Piloting
from fastslope._control.callbacks.base import Callback, callers
from fastslope._control.callbacks.plateau import Scheduling
from fastslope._control.events import Event
from fastslope._core.state import State
from fastslope._core.state_file import load, save
from fastslope.torch._training import TorchTraining

__all__ = ["AutopilotCallback", "PlateauCallback"]


class _Run(TorchTraining):
    """Finds the Trainer among our callers.

    Its hooks are given neither it, nor the checkpoint that it resumes from, nor a step's loss:
    only logged means, in which NaN is replaced. So two of its public methods are watched.
    """

    covers_frozen = False  # under LoRA they are nearly the whole model

    def __init__(self) -> None:
        call = _training_call()
        self.trainer = trainer = call["self"]
        self.checkpoint = call["resume_from_checkpoint"]
        distributed = trainer.args.world_size > 1
        all_reduce = functools.partial(_sum, trainer.accelerator) if distributed else None
        scaler = trainer.accelerator.scaler
        super().__init__(trainer.model, trainer.optimizer, trainer.lr_scheduler, scaler, all_reduce)
        self.loss: Any = 0.0
        self.owes_checkpoint = False

    def check_restorable(self) -> None:
        trainer = self.trainer
        if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not self.shard):
            raise ValueError(
                "AutopilotCallback cannot steer DeepSpeed or FSDP 1, which keep the weights and "
                "moments where a rollback cannot reach them. Use DDP, FSDP 2 or PlateauCallback"
            )
        super().check_restorable()

    def watch(self, method: str, then: Any) -> None:
        self.unwatch(method)  # in case an exception ended the last run
        setattr(self.trainer, method, _Watched(getattr(self.trainer, method), then))

    def unwatch(self, *methods: str) -> None:
        for method in methods:
            if isinstance(watched := getattr(self.trainer, method), _Watched):
                setattr(self.trainer, method, watched.method)

    def add_loss(self, loss: Any, *_: Any, **__: Any) -> None:
        self.loss += loss.detach().float()  # already divided among accumulated batches


class _Watched:
    def __init__(self, method: Any, then: Any) -> None:
        self.method, self._then = method, then

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = self.method(*arguments, **keywords)
        self._then(result, *arguments, **keywords)
        return result


class _Hooks(Callback, TrainerCallback):
    __slots__ = ()

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        run = _Run()
        self._begin(run, self._resume(run, state), state.max_steps)
        run.watch("training_step", run.add_loss)
        control.should_training_stop |= self.done

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        run = self._training
        loss, run.loss = float(run.loss), 0.0
        self._take(loss)
        self._steer(args, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **others: Any) -> None:
        run = self._training
        if not (self._monitor and run and _training_call()):  # an exception may have ended the run
            return
        # Each of several evaluation sets is reported on its own.
        if self._monitor in metrics or not isinstance(run.trainer.eval_dataset, dict):
            self._validate(metrics)
            self._steer(args, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._guard_checkpoint(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._training.unwatch("training_step", "save_model")
        self._end()

    def _resume(self, run: _Run, state: Any) -> int:
        """Loads our part of the checkpoint, if any, and returns the steps taken."""
        raise NotImplementedError

    def _steer(self, args: Any, control: Any) -> None:
        if self.done:
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"  # as at the Trainer's own end
        self._guard_checkpoint(control)

    def _guard_checkpoint(self, control: Any) -> None:
        """One that is held back is written at the first step that allows it."""
        run = self._training
        if control.should_save or run.owes_checkpoint:
            control.should_save = self._may_save()
            run.owes_checkpoint = not control.should_save

    def _report(self, event: Event) -> None:
        trainer = self._training.trainer
        should_log = trainer.control.should_log  # which any log clears
        trainer.log({f"fastslope/{event.kind}": event.lr})
        trainer.control.should_log = should_log


class PlateauCallback(_Hooks, Scheduling, ExportableState):
    """Lowers the rate on a plateau, on top of the Trainer's own schedule, and finally stops.

    It takes the loss of each optimizer step, unfiltered and whatever `logging_steps` is, or else
    the metric named `monitor` after each evaluation. The other options are those of
    `fastslope.PlateauScheduler`. Its state goes into the Trainer's checkpoints.
    """

    def state(self) -> State:
        return {"args": self._arguments(), "attributes": {}, "schedule": self.state_dict()}

    def _resume(self, run: _Run, state: Any) -> int:
        saved = state.stateful_callbacks.get(type(self).__name__)
        if saved and state.global_step:
            self.load_state_dict(saved["schedule"])
        else:
            self._steps = 0
        state.stateful_callbacks[type(self).__name__] = self.state()
        return state.global_step


class AutopilotCallback(_Hooks, Piloting):
    """Finds a rate, anneals it to the Trainer's last step, and rolls back a run that diverges.

    The Trainer's own warm-up and schedule no longer set the rate. `monitor` is "loss", for each
    optimizer step's, "validation", for "eval_loss", or another evaluation metric. The other
    options are those of `fastslope.Autopilot`. Its state is a file in each checkpoint's folder.
    """

    _validation_loss = "eval_loss"

    def _resume(self, run: _Run, state: Any) -> int:
        self._step = 0
        if state.global_step and (file := _state_file(run, run.checkpoint)).exists():
            load(file, autopilot=self)
        run.watch("save_model", self._save_beside)
        return state.global_step

    def _save_beside(self, _: Any, output_dir: Any = None, *__: Any, **___: Any) -> None:
        """A checkpoint begins with the model, so our file is whole before an older one goes."""
        run = self._training
        args, step = run.trainer.args, run.trainer.state.global_step
        is_checkpoint = output_dir and Path(output_dir).name == f"{PREFIX_CHECKPOINT_DIR}-{step}"
        if is_checkpoint and not args.save_only_model and (args.should_save or run.shard):
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            save(_state_file(run, output_dir), autopilot=self)


def _training_call() -> dict[str, Any]:
    return next((names for names in callers(Trainer) if "resume_from_checkpoint" in names), {})


def _state_file(run: _Run, checkpoint: Any) -> Path:
    return Path(checkpoint, f"autopilot-{run.shard}.state" if run.shard else "autopilot.state")


def _sum(accelerator: Any, value: float) -> float:
    tensor = torch.tensor(value, dtype=torch.float64, device=accelerator.device)
    return accelerator.reduce(tensor, "sum").item()
