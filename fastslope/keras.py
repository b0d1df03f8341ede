"""Callbacks for Keras 3, on any of its back ends. Needs the `keras` extra."""

import functools
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from fastslope._control.autopilot.plain import from_plain, to_plain
from fastslope._control.callbacks.autopilot import Piloting
from fastslope._control.callbacks.base import Callback, Training, callers
from fastslope._control.callbacks.plateau import Scheduling
from fastslope._control.events import Event
from fastslope._core import checks
from fastslope._core.atomic import uninterrupted
from fastslope._core.state import Commit, Field, State, require_same, value
from fastslope._core.state_file import load, save

__all__ = ["AutopilotCallback", "PlateauCallback"]

_SAVING = ("save", "save_weights")  # the model's methods that Keras's checkpoints call


class _Fit(Training):
    """The optimizer's rate is a variable, which is copied to and from one group of ours."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        if not isinstance(self.model.optimizer.learning_rate, keras.Variable):
            name = type(callback).__name__
            raise ValueError(f"{name} needs a number as learning_rate, not a schedule")
        self._rate = self.model.optimizer.learning_rate
        lr = float(self._rate.value)
        self._group = {"lr": lr, "initial_lr": lr}  # as a LearningRateScheduler may be at work
        super().__init__(SimpleNamespace(param_groups=[self._group]))
        if keras.backend.backend() == "torch":
            from fastslope.torch._distributed import default_all_reduce

            self.all_reduce = default_all_reduce()
        means = [m for m in self.model.metrics if isinstance(m, keras.metrics.Mean)]
        self.means = [mean for mean in means if mean.name == "loss"]
        self.sums = np.zeros((len(self.means), 2))
        self.losses: list[float] = []  # of the batches that are being accumulated
        self.calls = 0  # of on_train_batch_end
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        batches = optimizer.gradient_accumulation_steps or 1
        self.calls_per_update = max(batches // self.model.steps_per_execution, 1)
        backups = (
            Path(other.backup_dir, f"{type(callback).__name__}.state")
            for other in _listed_callbacks()
            if isinstance(other, keras.callbacks.BackupAndRestore)
            and "://" not in str(other.backup_dir)
        )
        self.file: Path | None = callback._file or next(backups, None)

    @property
    def model(self) -> Any:
        """Reading it brings JAX's state back into the variables."""
        return self._callback.model

    @property
    def iterations(self) -> int:
        return int(ops.convert_to_numpy(self.model.optimizer.iterations))

    def read_rate(self) -> None:
        if np.float32(lr := float(self._rate.value)) != np.float32(self._group["lr"]):
            self._group["lr"] = lr

    def set_groups(self, rates: Any) -> None:
        super().set_groups(rates)
        self.model.optimizer.learning_rate = rates[0]

    def variables(self) -> list[Any]:
        model = self.model
        every = [*model.trainable_variables, *model.non_trainable_variables]
        return [v for v in every + model.optimizer.variables if v is not self._rate]

    def skips_bad_batches(self) -> bool:
        return isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)

    def _nonfinite(self) -> set[Any]:
        variables = enumerate(self.variables())
        return {i for i, v in variables if "float" in v.dtype and not ops.all(ops.isfinite(v))}

    def _snapshot(self) -> "_Snapshot":
        return _Snapshot(self)


class _Snapshot:
    """Copies both ways, as JAX consumes the arrays that a step is given."""

    def __init__(self, fit: _Fit) -> None:
        self._fit = fit
        self._arrays: list[Any] = []

    @uninterrupted
    def capture(self) -> None:
        self._arrays = []  # frees the old copy first
        self._arrays = [ops.copy(ops.stop_gradient(v.value)) for v in self._fit.variables()]

    @uninterrupted
    def restore(self) -> None:
        for variable, array in zip(self._fit.variables(), self._arrays, strict=True):
            variable.assign(ops.copy(ops.convert_to_tensor(array, variable.dtype)))

    def is_finite(self) -> bool:
        return self._fit.is_finite()

    def _state(self) -> State:
        return {"saved": to_plain(list(map(ops.convert_to_numpy, self._arrays)))}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        arrays = from_plain(state["saved"])
        shapes = [tuple(variable.shape) for variable in self._fit.variables()]
        require_same({"shapes": [array.shape for array in arrays]}, shapes=shapes)
        return lambda: setattr(self, "_arrays", arrays)


class _Hooks(Callback, keras.callbacks.Callback):
    """Keras checkpoints hold no callbacks, so the state goes to a file of its own."""

    __slots__ = ()
    _file: Path | None

    def _use_file(self, state_file: str | os.PathLike[str] | None) -> None:
        keras.callbacks.Callback.__init__(self)
        self._file = None if state_file is None else Path(state_file)

    def on_train_begin(self, logs: Any = None) -> None:
        self._training = None  # until BackupAndRestore, wherever it is listed, has had its turn

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._training is None:
            self._resume(_Fit(self), epoch)
            self._guard_checkpoints()
            self.model.stop_training |= self.done
        self._training.sums[:] = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model  # noqa: B018 - reading it brings JAX's state back into the variables
        for mean in self._training.means:
            mean.reset_state()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        fit, model = self._training, self.model
        if "loss" not in logs:
            raise ValueError(f"{type(self).__name__} needs train_step to report a loss")
        self._take_batch(fit, logs["loss"])
        model.stop_training |= self.done
        # The epoch's mean is put back, for the progress bar and the history.
        for mean, sums in zip(fit.means, fit.sums, strict=True):
            sums += float(mean.total.value), float(mean.count.value)
            mean.total.assign(sums[0])
            mean.count.assign(sums[1])
            if sums[1]:
                logs["loss"] = float(sums[0] / sums[1])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # With validation_freq, some epochs have no validation.
        validated = any(name.startswith("val_") for name in logs)
        if self._monitor and (validated or not self._monitor.startswith("val_")):
            self._validate(logs)
            self.model.stop_training |= self.done
        file = self._training.file
        if self._mark(epoch) and file is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            save(file, schedule=self)

    def on_train_end(self, logs: Any = None) -> None:
        if self._training is not None:
            for name in _SAVING:
                self.model.__dict__.pop(name, None)
            self._end()

    def _resume(self, fit: _Fit, epoch: int) -> None:
        """Begins the run, from the state file if that belongs to the restored model."""
        raise NotImplementedError

    def _take_batch(self, fit: _Fit, loss: float) -> None:
        raise NotImplementedError

    def _mark(self, epoch: int) -> bool:
        """Notes which weights the state belongs to, and says whether to write it."""
        raise NotImplementedError

    def _may_replace(self, file: Any) -> bool:
        return not os.path.exists(file) or self._may_save(alone=True)

    def _guard_checkpoints(self) -> None:
        """No hook can skip a checkpoint, so it is the model that declines to overwrite."""
        model = self.model

        def guarded(name: str, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
            # An exception ends a fit without on_train_end, and leaves this in place.
            running = self._training is not None and self in _listed_callbacks()
            if not running or self._may_replace(filepath):
                return getattr(type(model), name)(model, filepath, *arguments, **keywords)

        model.__dict__.update({name: functools.partial(guarded, name) for name in _SAVING})

    def _report(self, event: Event) -> None:
        if (self.params or {}).get("verbose"):
            print(f"\n{event}")

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "state_file": self._file}


class PlateauCallback(_Hooks, Scheduling):
    """Lowers the rate on a plateau, and finally stops the fit.

    It takes each batch's own loss, not the epoch's running mean that Keras logs, or else the
    metric named `monitor` after each epoch. The state is written after each epoch, to `state_file`
    or else to `BackupAndRestore`'s folder, and read back when a restored model resumes. The other
    options are those of `fastslope.PlateauScheduler`.
    """

    __slots__ = ("_file", "_iterations")
    _saved: ClassVar[Mapping[str, Field]] = {
        **Scheduling._saved,
        "iterations": value("_iterations", checks.integer),
    }

    def __init__(
        self,
        *,
        monitor: str | None = None,
        state_file: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(monitor=monitor, **options)
        self._use_file(state_file)
        self._iterations = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self._monitor:
            super().on_train_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self._monitor:
            super().on_train_batch_end(batch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        if self._training is not None and self._monitor and not self._steps:
            warnings.warn(f"PlateauCallback never saw {self._monitor!r}", stacklevel=2)
        super().on_train_end(logs)

    def _resume(self, fit: _Fit, epoch: int) -> None:
        iterations = fit.iterations
        if iterations not in (0, self._iterations) and fit.file and fit.file.exists():
            load(fit.file, schedule=self)
            if iterations == self._iterations and self._monitor:
                fit.set_groups([self._scheduler.lr])  # the model may predate a drop
        stale = iterations and self._steps and iterations != self._iterations
        self._begin(fit, iterations, None)
        if stale:  # the losses in the window are of other weights
            self._start(fit.lr, min_lr=min(self._scheduler.min_lr, fit.lr))
        if math.isclose(self._scheduler.lr, fit.lr, rel_tol=1e-7):  # but for float32's rounding
            fit.set_groups([self._scheduler.lr])

    def _take_batch(self, fit: _Fit, loss: float) -> None:
        self._take(loss)

    def _step(self, loss: float) -> None:
        self._training.read_rate()
        super()._step(loss)

    def _mark(self, epoch: int) -> bool:
        self._iterations = self._training.iterations
        file = self._training.file
        return file is not None and self._may_replace(file)


class AutopilotCallback(_Hooks, Piloting):
    """Finds a rate, anneals it to the fit's last step, and rolls back a run that diverges.

    `monitor` is "loss", for each batch's own, "validation", for "val_loss", or another metric of
    an epoch. The state is written after each epoch, to `state_file` or else to
    `BackupAndRestore`'s folder, and read back by a fit that begins at the next epoch. The other
    options are those of `fastslope.Autopilot`.
    """

    __slots__ = ("_epochs", "_file")
    _saved: ClassVar[Mapping[str, Field]] = {
        **Piloting._saved,
        "epochs": value("_epochs", checks.integer),
    }

    def __init__(
        self,
        *,
        monitor: str = "loss",
        state_file: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(monitor=monitor, **options)
        self._use_file(state_file)
        self._epochs = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_begin(batch, logs)
        if not batch:  # when a LearningRateScheduler has just set it
            self._training.set_groups(self._training.rates)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        logs["learning_rate"] = self._training.lr
        logs["rollbacks"] = sum(event.kind == "rollback" for event in self._events)

    def _resume(self, fit: _Fit, epoch: int) -> None:
        if epoch not in (0, self._epochs) and fit.file and fit.file.exists():
            load(fit.file, schedule=self)
        if epoch != self._epochs:
            self._step = 0
        calls = math.ceil((self.params["steps"] or 0) / self.model.steps_per_execution)
        fit.calls, total = epoch * calls, self.params["epochs"] * calls // fit.calls_per_update
        self._begin(fit, fit.calls // fit.calls_per_update if calls else epoch, total or None)

    def _take_batch(self, fit: _Fit, loss: float) -> None:
        fit.losses.append(loss)
        fit.calls += 1
        if fit.calls % fit.calls_per_update == 0:
            self._take(sum(fit.losses) / len(fit.losses))
            fit.losses = []

    def _mark(self, epoch: int) -> bool:
        self._epochs = epoch + 1
        return True


def _listed_callbacks() -> list[Any]:
    """Those of the fit whose hook is running."""
    lists = callers(keras.callbacks.CallbackList)
    return [callback for names in lists for callback in names["self"].callbacks]
