"""The policy of each `AutopilotCallback`."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from fastslope._control.autopilot.pilot import Autopilot
from fastslope._control.callbacks.base import EVENTS, Callback, Training, logger
from fastslope._core import checks
from fastslope._core.state import Commit, Field, State, together, value


class Piloting(Callback):
    """Makes an `Autopilot` when a run begins, and lets go of it and its snapshots at the stop."""

    __slots__ = ("_first_lr", "_loaded", "_pilot", "_step", "_total", "_trained")
    _saved: ClassVar[Mapping[str, Field]] = {
        "events": EVENTS,
        "first_lr": value("_first_lr", checks.real, 0),
        "step": value("_step", checks.integer),
        "total": value("_total", checks.integer),
        "trained": value("_trained", checks.flag),
    }
    _validation_loss: ClassVar[str] = "val_loss"

    def __init__(self, *, monitor: str = "loss", **options: Any) -> None:
        metric = {"loss": None, "validation": self._validation_loss}.get(monitor, monitor)
        self._configure(metric, options)
        idle = {"save": dict, "restore": dict}
        lr = checks.real("min_lr", options.get("min_lr") or 1.0, 0)
        Autopilot(lr=lr, **{**idle, **self._pilot_options()})  # checks the options
        self._pilot: Autopilot | None = None
        self._loaded: State | None = None  # a pilot's state, until the run begins
        self._first_lr, self._step, self._total = 0.0, 0, 0  # a total of 0 is no budget
        self._trained = False  # whether a checkpoint may hold more than the search's weights

    def finish(self, steps: int = 0) -> None:
        """Anneals over that many further steps and stops, as `Autopilot.finish` does."""
        if self._training is None:
            raise RuntimeError("finish needs a run in progress; call it from a hook")
        if self._pilot is not None:
            self._pilot.finish(steps)
            self._catch_up(self._pilot)

    def _pilot_options(self) -> dict[str, Any]:
        return {**self._options, "monitor": "validation" if self._monitor else "loss"}

    def _begin(self, training: Training, step: int, total: int | None) -> None:
        training.check_restorable()
        super()._begin(training, step, total)
        total = min(filter(None, (total, self._options.get("steps"))), default=0)
        resumes = bool(step and self._step) and total == self._total
        state, self._pilot, self._loaded = self._pilot_state() if resumes else None, None, None
        if not resumes:
            training.set_groups(training.peaks)
        training.override_schedulers()
        if not resumes:
            self._start(step, total)
        elif state is not None:  # which brings the options; with these the rates stay as loaded
            given = {n: self._options[n] for n in self._options.keys() & {"save", "restore"}}
            self._pilot = Autopilot(training, restarts=0, all_reduce=training.all_reduce, **given)
            self._pilot.load_state_dict(state)

    def _start(self, step: int, total: int) -> None:
        training = self._training
        if step:
            logger.warning("Autopilot has no state for this budget, so it starts anew from here")
        annealed = self.done and math.isclose(training.lr, self._events[-1].lr, rel_tol=1e-6)
        if self._first_lr and (step or annealed):
            training.lr = self._first_lr
        self._events, self._first_lr = [], training.lr
        self._step, self._total, self._trained = step, total, bool(step)
        # The last validation comes after the last step, and its weights may be the best.
        budget = max(total - step, 1) + bool(self._monitor) if total else None
        options = {**self._pilot_options(), "steps": budget}
        self._pilot = Autopilot(training, all_reduce=training.all_reduce, **options)

    def _take(self, loss: float) -> None:
        if self._pilot is not None:
            if self._training.watched:
                self._training.check_held()
            self._step += 1
            self._pilot.step(loss)
            self._catch_up(self._pilot)

    def _validate(self, metrics: Mapping[str, Any]) -> None:
        if self._pilot is not None:
            self._pilot.validate(self._monitored(metrics))
            self._catch_up(self._pilot)
            self._finish_if_spent()

    def _finish_if_spent(self) -> None:
        if 0 < self._total <= self._step:
            self.finish()

    def _catch_up(self, pilot: Autopilot) -> None:
        for event in pilot.events[len(self._events) :]:
            self._record(event)
        self._trained |= pilot.phase != "search"
        if pilot.done:
            pilot.finish()  # it may be waiting for one more validation
            self._pilot = None

    def _doubt(self) -> str | None:
        pilot = self._pilot
        if pilot is None or not self._trained:
            return None
        if pilot.phase == "search":
            return "Autopilot is trying out rates"
        return "the loss may be diverging" if pilot.suspect else None

    def _end(self) -> None:
        self._finish_if_spent()
        super()._end()

    def _pilot_state(self) -> State | None:
        return self._loaded if self._pilot is None else self._pilot.state_dict()

    def _state(self) -> State:
        return {**super()._state(), "pilot": self._pilot_state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        """The pilot's own state can be checked only against a model."""
        saved = state["pilot"]
        if self._training is not None and self._pilot is not None and saved is not None:
            return together(super()._prepare(state), self._pilot._checked(saved))

        def adopt() -> None:
            self._pilot, self._loaded = None, saved

        return together(super()._prepare(state), adopt)
