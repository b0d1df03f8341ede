"""What a callback is, whatever its framework and its policy."""

import logging
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from fastslope._control.events import Event, event_state, saved_event
from fastslope._control.rates import Rates
from fastslope._core.distributed import AllReduce
from fastslope._core.state import Stateful, value

logger = logging.getLogger("fastslope")

EVENTS = value(
    "_events",
    lambda _, events: list(map(saved_event, events)),
    plain=lambda events: list(map(event_state, events)),
)


def callers(kind: type) -> Iterator[dict[str, Any]]:
    """The variables of each method of a `kind` that we are called from, for what no hook gives."""
    scopes = (frame.f_locals for frame, _ in traceback.walk_stack(sys._getframe()))
    return (names for names in scopes if isinstance(names.get("self"), kind))


class Training(Rates):
    """A framework's model and optimizers, as a policy sees them."""

    all_reduce: AllReduce | None = None
    masks: frozenset[Any] = frozenset()  # the arrays that were not finite at the start

    @property
    def skip_nonfinite(self) -> bool:
        """Whether the NaN loss that Autopilot has just seen did no harm, not even to a buffer."""
        return self.skips_bad_batches() and self.is_finite()

    def is_finite(self, *, alone: bool = False) -> bool:
        """Whether the weights and moments are. Unless `alone`, every rank must ask."""
        spoilt = float(bool(self._nonfinite() - self.masks))
        return not (spoilt if alone or self.all_reduce is None else self.all_reduce(spoilt))

    def note_masks(self) -> None:
        self.masks = frozenset(self._nonfinite())

    def check_restorable(self) -> None:
        """Raises if a rollback could not reach all that this run trains."""

    def skips_bad_batches(self) -> bool:
        raise NotImplementedError

    def _nonfinite(self) -> set[Any]:
        """The names of the arrays that are not finite."""
        raise NotImplementedError

    def _snapshot(self) -> Any:
        """For Autopilot."""
        raise NotImplementedError


class Callback(Stateful):
    """A framework's hooks call `_begin`, `_take`, `_validate`, `_may_save` and `_end`.

    A policy implements those, and gives its events to `_record`.
    """

    __slots__ = ("_events", "_holding", "_monitor", "_options", "_training")
    _training: Any  # a Training, while a run lasts

    def _configure(self, monitor: str | None, options: Mapping[str, Any]) -> None:
        if not isinstance(monitor, str | None):
            raise TypeError(f"monitor must be the name of a metric, got {type(monitor).__name__}")
        for name in options.keys() & {"device", "all_reduce", "lr", "optimizer"}:
            raise TypeError(f"a callback takes no {name}; it follows its trainer")
        self._monitor, self._options, self._training = monitor, dict(options), None
        self._events: list[Event] = []
        self._holding = False  # whether the last checkpoint was held back

    @property
    def events(self) -> list[Event]:
        """The decisions so far, those before a resume included."""
        return list(self._events)

    @property
    def done(self) -> bool:
        """Whether there has been a stop."""
        return bool(self._events) and self._events[-1].kind == "stop"

    def _begin(self, training: Training, step: int, total: int | None) -> None:
        """Starts or resumes a run that has taken `step` of its `total` steps."""
        if not step:
            training.forget_changes()
        training.note_masks()
        self._training, self._holding = training, False

    def _take(self, loss: float) -> None:
        """Takes a step's training loss."""
        raise NotImplementedError

    def _validate(self, metrics: Mapping[str, Any]) -> None:
        """Takes a validation's metrics, if one is monitored."""
        raise NotImplementedError

    def _doubt(self) -> str | None:
        """Why the losses say that the weights should not take a checkpoint's place."""
        raise NotImplementedError

    def _may_save(self, *, alone: bool = False) -> bool:
        """Reads all the weights, as the last update is in no loss yet."""
        doubt = self._doubt()
        if not (doubt or self._training.is_finite(alone=alone)):
            doubt = "the weights are not finite"
        if doubt and not self._holding:
            logger.warning("no checkpoint is written while %s", doubt)
        self._holding = bool(doubt)
        return not doubt

    def _end(self) -> None:
        if self._training is not None:
            self._training.release_schedulers()
        self._training = None

    def _report(self, event: Event) -> None:
        """Tells the framework's logger."""
        raise NotImplementedError

    def _record(self, event: Event) -> None:
        self._events.append(event)
        self._report(event)

    def _monitored(self, metrics: Mapping[str, Any]) -> Any:
        if self._monitor is None or self._monitor not in metrics:
            raise ValueError(f"monitor is {self._monitor!r}, but the metrics are {sorted(metrics)}")
        return metrics[self._monitor]

    def _arguments(self) -> dict[str, Any]:
        return {"monitor": self._monitor, **self._options}
