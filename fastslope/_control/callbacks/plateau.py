"""The policy of each `PlateauCallback`."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from fastslope._control.callbacks.base import EVENTS, Callback, Training
from fastslope._control.events import Event, announce
from fastslope._control.rate_scheduler import RateScheduler
from fastslope._core import checks
from fastslope._core.distributed import Ranks
from fastslope._core.state import Field, value, whole
from fastslope._stats.series import fit

_MOST_NONFINITE = 20  # in a row: one bad batch passes, but ruined weights do not recover
_VALIDATION_PATIENCE = 10


class Scheduling(Callback):
    """Also stops a run whose loss stays NaN, rather than lowering the rate on it three times."""

    __slots__ = ("_nonfinite", "_ranks", "_scheduler", "_steps")
    _saved: ClassVar[Mapping[str, Field]] = {
        "scheduler": whole("_scheduler"),
        "events": EVENTS,
        "steps": value("_steps", checks.integer),
        "nonfinite": value("_nonfinite", checks.integer),
    }

    def __init__(self, *, monitor: str | None = None, **options: Any) -> None:
        self._configure(monitor, options)
        self._start(checks.real("min_lr", options.get("min_lr") or 1.0, 0))  # checks the options

    def _start(self, lr: float, **overrides: Any) -> None:
        defaults = {"patience": _VALIDATION_PATIENCE} if self._monitor else {}
        self._scheduler = RateScheduler(lr, **{**defaults, **self._options, **overrides})
        self._scheduler.rates = self._training
        self._events, self._steps, self._nonfinite = [], 0, 0

    def _begin(self, training: Training, step: int, total: int | None) -> None:
        super()._begin(training, step, total)
        if not (step and self._steps):
            self._start(training.lr)
        self._scheduler.rates = training
        self._ranks = None if training.all_reduce is None else Ranks(training.all_reduce)

    def _take(self, loss: float) -> None:
        if not self._monitor:
            self._step(loss)

    def _validate(self, metrics: Mapping[str, Any]) -> None:
        self._step(checks.number(str(self._monitor), self._monitored(metrics)))

    def _step(self, loss: float) -> None:
        if self.done:
            return
        if self._ranks is not None:
            loss = self._ranks.mean(loss)
        self._steps += 1
        self._nonfinite = 0 if math.isfinite(loss) else self._nonfinite + 1
        if self._nonfinite >= min(_MOST_NONFINITE, self._scheduler.patience):
            reason = f"the last {self._nonfinite} losses are NaN or infinite"
            lr, trend = self._training.applied_lr, fit([loss] * self._nonfinite)
            self._record(announce(Event("stop", self._steps, lr, trend, reason)))
        elif event := self._scheduler.follow(loss, self._steps):
            self._record(event)

    def _doubt(self) -> str | None:
        """One such loss may be a bad batch's."""
        return "the losses are NaN or infinite" if self._nonfinite > 1 else None

    def _end(self) -> None:
        super()._end()
        self._ranks = self._scheduler.rates = None
