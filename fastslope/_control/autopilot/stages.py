"""Autopilot's schedule: one plateau test for each rate, and the rate at which to stop."""

from collections.abc import Mapping
from typing import Any

from fastslope._control.events import Event
from fastslope._control.plateau import after_plateau
from fastslope._control.scheduler import PlateauScheduler
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope._core.state import State

_PATIENCE = {"loss": 2000, "validation": 10}
_LEAST_PATIENCE = 250
_LEAST_BY_BLOCK = 400  # a patience from which a test at each step would only cost time
_TEST_OPTIONS = ("probability", "quantile_discard", "min_improvement", "mode")


class _SilentScheduler(PlateauScheduler):
    """Logs nothing, as Autopilot may make something else of a plateau."""

    _kind = "PlateauScheduler"
    _tests_per_window = MAX_WINDOW  # every call tests

    def poll(self) -> list[Event]:
        return [self._event(plateau) for plateau in self._test.collect()]

    def step_block(self, losses: list[float]) -> Event | None:
        """Tests once, after the last."""
        self._test.waiting += losses[:-1]
        return self.poll()[0] if self._test.step(losses[-1]) else None


class Stages:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.monitor = checks.choice("monitor", options["monitor"], tuple(_PATIENCE))
        patience, min_lr = options["patience"], options["min_lr"]
        if patience is not None:
            patience = checks.integer("patience", patience, 3, MAX_WINDOW)
        self.patience = patience or _PATIENCE[self.monitor]
        self.factor = checks.real("factor", options["factor"], 0, 1, "()")
        self.warmup = checks.integer("warmup", options["warmup"])
        self.options = {
            **{name: options[name] for name in _TEST_OPTIONS},
            "monitor": self.monitor,
            "patience": patience,
            "factor": self.factor,
            "min_lr": None if min_lr is None else checks.real("min_lr", min_lr, 0),
            "warmup": self.warmup,
            "restarts": checks.integer("restarts", options["restarts"]),
        }
        # Training steps, whatever drives the schedule.
        self.horizon = self.patience if self.monitor == "loss" else _PATIENCE["loss"]
        self.by_block = self.monitor == "loss" and self.patience >= _LEAST_BY_BLOCK
        self.start_over(0)
        self.options.update({name: getattr(self.test._options, name) for name in _TEST_OPTIONS})

    def start_over(self, seen: int) -> None:
        """Forgets the drops so far. `seen` counts the values that the schedule has ever had."""
        self.drops = 0
        self.floor: float | None = self.options["min_lr"]
        self.empty_window(seen)

    def empty_window(self, seen: int) -> None:
        """By default the window shortens after a drop, unless the run is a long one.

        Most of what a lower rate gains comes at once, as the noise in the weights dies down.
        """
        patience = self.patience
        if self.options["patience"] is None and self.monitor == "loss":
            longer = min(max(seen // 8, patience) >> max(2 * self.drops - 1, 0), patience)
            patience = max(longer, _LEAST_PATIENCE)
        options = {name: self.options[name] for name in _TEST_OPTIONS}
        warmup = max(self.warmup - seen, 0)
        self.test = _SilentScheduler(1.0, patience=patience, warmup=warmup, **options)

    def at_floor(self, lr: float) -> bool:
        return self.floor is not None and lr <= self.floor * (1 + 1e-9)

    def drop(self, lr: float, seen: int) -> tuple[float, bool]:
        """The next rate, and whether to stop instead."""
        if self.floor is None:
            self.floor = lr / 1000
        self.drops += 1
        self.empty_window(seen)
        lower, stop = after_plateau(lr, self.factor, self.floor)
        return lower, stop or lr == 0

    def state(self) -> State:
        test = self.test.state_dict()
        return {**self.options, "drops": self.drops, "floor": self.floor, "test": test}


def saved_stages(state: Mapping[str, Any]) -> Stages:
    stages = Stages(state)
    stages.drops = checks.integer("state's drops", state["drops"])
    if state["floor"] is not None:
        stages.floor = checks.real("state's floor", state["floor"], 0)
    patience = checks.integer("state's patience", state["test"]["patience"], 3, stages.patience)
    stages.test = _SilentScheduler(1.0, patience=patience)
    stages.test.load_state_dict(state["test"])
    return stages
