"""A Keras 3 callback, for any of its back ends. Needs the `keras` extra."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from fastslope._control.callbacks import Schedule, Scheduling
from fastslope._core import checks
from fastslope._core.state import Commit, State
from fastslope._core.state_file import load, save


class _Schedule(Schedule):
    """Keras checkpoints hold no callbacks, so the state records which step it belongs to."""

    _kind = "_Schedule"
    iterations = 0

    def _state(self) -> State:
        return {**super()._state(), "iterations": self.iterations}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        adopt = super()._prepare(state)
        iterations = checks.integer("state's iterations", state["iterations"])

        def commit() -> None:
            adopt()
            self.iterations = iterations

        return commit


class PlateauCallback(Scheduling, keras.callbacks.Callback):
    """Lowers the rate on a plateau, and finally stops the fit.

    It takes each batch's own loss, not the epoch's running mean that Keras logs, or else the
    metric named `monitor` after each epoch. The state is written to `state_file` after each epoch
    and read back when a restored model resumes. The other options are those of
    `fastslope.PlateauScheduler`.
    """

    _schedule: _Schedule

    def __init__(
        self,
        *,
        monitor: str | None = None,
        state_file: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._schedule = _Schedule(monitor, options)
        self._file = None if state_file is None else Path(state_file)
        self._started = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._started = (
            False  # until BackupAndRestore, wherever it is in the list, has had its turn
        )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._started:
            self._start()
        means = [m for m in self.model.metrics if isinstance(m, keras.metrics.Mean)]
        self._means = [m for m in means if m.name == "loss" and not self._schedule.monitor]
        self._sums = np.zeros((len(self._means), 2))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._means:
            self.model  # noqa: B018 - reading it brings JAX's state back into the variables
            for mean in self._means:
                mean.reset_state()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._schedule.monitor:
            return
        if "loss" not in logs:
            raise ValueError("PlateauCallback needs train_step to report a loss, or monitor=")
        self._step(logs["loss"])
        # The epoch's mean is put back, for the progress bar and the history.
        for mean, sums in zip(self._means, self._sums, strict=True):
            sums += float(mean.total.value), float(mean.count.value)
            mean.total.assign(sums[0])
            mean.count.assign(sums[1])
            if sums[1]:
                logs["loss"] = float(sums[0] / sums[1])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        schedule = self._schedule
        # With validation_freq, some epochs have no validation.
        validated = any(name.startswith("val_") for name in logs)
        if schedule.monitor and (validated or not schedule.monitor.startswith("val_")):
            self._step(schedule.metric(logs))
        schedule.iterations = int(self.model.optimizer.iterations.value)
        if self._file is not None:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            save(self._file, schedule=schedule)

    def on_train_end(self, logs: Any = None) -> None:
        if self._started and self._schedule.monitor and not self._schedule.steps:
            warnings.warn(f"PlateauCallback never saw {self._schedule.monitor!r}", stacklevel=2)

    def _start(self) -> None:
        schedule, optimizer = self._schedule, self.model.optimizer
        if not isinstance(optimizer.learning_rate, keras.Variable):
            raise ValueError("PlateauCallback needs a number as learning_rate, not a schedule")
        lr, iterations = float(optimizer.learning_rate.value), int(optimizer.iterations.value)
        if iterations and iterations != schedule.iterations and self._file and self._file.exists():
            load(self._file, schedule=schedule)
            if iterations == schedule.iterations and schedule.monitor:
                optimizer.learning_rate = schedule.scheduler.lr  # the model may predate a drop
        if not (iterations and schedule.steps):
            schedule.start(lr)
        elif iterations != schedule.iterations:  # the losses in the window are of other weights
            schedule.start(lr, schedule.scheduler.min_lr)
        if keras.backend.backend() == "torch":
            from fastslope.torch._distributed import default_all_reduce

            schedule.connect(default_all_reduce())
        self.model.stop_training |= self.done
        self._started = True

    def _step(self, loss: Any) -> None:
        model = self.model

        def scale_rate(factor: float) -> None:
            model.optimizer.learning_rate = float(model.optimizer.learning_rate.value) * factor

        self._schedule.step(loss, scale_rate)
        model.stop_training |= self.done
