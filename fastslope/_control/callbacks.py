"""What the callbacks for Lightning, Transformers and Keras share."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastslope._control.events import Event, announce, saved_event
from fastslope._control.scheduler import PlateauScheduler
from fastslope._core import checks
from fastslope._core.distributed import AllReduce, Ranks
from fastslope._core.state import Commit, State, Stateful
from fastslope._stats.series import fit

_MOST_NONFINITE = 20  # in a row: one bad batch passes, but ruined weights do not recover
_VALIDATION_PATIENCE = 10


class Schedule(Stateful):
    """A `PlateauScheduler` whose first rate is known only when training starts.

    It also stops a run whose loss stays NaN, rather than lowering the rate on it three times.
    """

    _kind = "Schedule"

    def __init__(self, monitor: str | None, options: Mapping[str, Any]) -> None:
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be the name of a metric, got {type(monitor).__name__}")
        for name in options.keys() & {"device", "all_reduce"}:
            raise TypeError(f"a callback takes no {name}; it follows its trainer")
        self.monitor = monitor
        self._options = {**({"patience": _VALIDATION_PATIENCE} if monitor else {}), **options}
        self._ranks: Ranks | None = None
        self.start(checks.real("min_lr", options.get("min_lr") or 1.0, 0))  # checks the options

    def start(self, lr: float, min_lr: float | None = None) -> None:
        """Begins a new run."""
        floor = {} if min_lr is None else {"min_lr": min(min_lr, lr)}
        self.scheduler = PlateauScheduler(lr, **{**self._options, **floor})
        self.events: list[Event] = []
        self.steps = self._nonfinite = 0

    def connect(self, all_reduce: AllReduce | None) -> None:
        self._ranks = None if all_reduce is None else Ranks(all_reduce)

    @property
    def done(self) -> bool:
        return bool(self.events) and self.events[-1].kind == "stop"

    def step(self, loss: Any, scale_rate: Callable[[float], None]) -> None:
        if self.done:
            return
        loss, scheduler = checks.number(self.monitor or "loss", loss), self.scheduler
        if self._ranks is not None:
            loss = self._ranks.mean(loss)
        self.steps += 1
        self._nonfinite = 0 if math.isfinite(loss) else self._nonfinite + 1
        event: Event | None
        if self._nonfinite >= min(_MOST_NONFINITE, scheduler.patience):
            reason = f"the last {self._nonfinite} losses are NaN or infinite"
            trend = fit([loss] * self._nonfinite)
            event = announce(Event("stop", self.steps, scheduler.lr, trend, reason))
        else:
            event = scheduler.step(loss)
        if event is not None:
            self.events.append(event)
            if event.kind == "drop":
                scale_rate(scheduler.factor)

    def metric(self, metrics: Mapping[str, Any]) -> Any:
        if self.monitor is None or self.monitor not in metrics:
            raise ValueError(f"monitor is {self.monitor!r}, but the metrics are {sorted(metrics)}")
        return metrics[self.monitor]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)

    def _state(self) -> State:
        """Without arrays, so that it fits in JSON and in torch's `weights_only` checkpoints."""
        return {
            "scheduler": with_lists(self.scheduler.state_dict()),
            "events": [dataclasses.asdict(event) for event in self.events],
            "steps": self.steps,
            "nonfinite": self._nonfinite,
        }

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        scheduler = PlateauScheduler(1.0, patience=self.scheduler.patience)
        scheduler.load_state_dict(with_arrays(state["scheduler"]))
        fields = {
            "scheduler": scheduler,
            "events": [saved_event(event) for event in state["events"]],
            "steps": checks.integer("state's steps", state["steps"]),
            "_nonfinite": checks.integer("state's nonfinite", state["nonfinite"]),
        }
        return lambda: vars(self).update(fields)


class Scheduling:
    """The part of each callback that users read."""

    _schedule: Schedule

    @property
    def events(self) -> list[Event]:
        """The drops and the stop so far, those before a resume included."""
        return list(self._schedule.events)

    @property
    def done(self) -> bool:
        """Whether there has been a stop."""
        return self._schedule.done

    def state_dict(self) -> State:
        return self._schedule.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._schedule.load_state_dict(state_dict)


def with_lists(state: State) -> State:
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in state.items()}


def with_arrays(state: Mapping[str, Any]) -> State:
    return {name: np.array(v, float) if isinstance(v, list) else v for name, v in state.items()}
