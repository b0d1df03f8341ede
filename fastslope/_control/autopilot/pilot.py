"""Schedules the rate, rolls back and stops, with nothing to tune."""

import copy
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from fastslope._control.autopilot.decider import Decider
from fastslope._control.autopilot.readback import CAPACITY, Readback
from fastslope._control.autopilot.snapshots import Snapshots
from fastslope._control.autopilot.stages import Stages
from fastslope._control.autopilot.watch import Watch
from fastslope._control.divergence import DivergenceDetector
from fastslope._control.events import Event
from fastslope._control.levels import saved_floats
from fastslope._control.rates import Rates
from fastslope._core import checks
from fastslope._core.distributed import AllReduce, Ranks
from fastslope._core.inputs import HOST_SCALARS
from fastslope._core.state import Commit, State, Stateful

_LOWEST = -math.inf


class Autopilot(Stateful):
    """Drives `optimizer.lr` from the losses: drops it on a plateau, rolls back, and stops.

    Create it when the weights are the ones to start from, and call `step(loss)` after each
    `optimizer.step`. Start too high rather than too low: the rate is never raised.

    Args:
        optimizer: A fastslope optimizer or, with `save` and `restore`, any object with an `lr`
            or a torch optimizer.
        lr: The first rate, if there is no optimizer. Read the current one from `pilot.lr`.
        patience: The plateau test's window. By default it is 2,000 losses and shortens after a
            drop, or it is 10 validations.
        factor: What a drop multiplies the rate by.
        min_lr: The lowest rate. The default is a thousandth of the rate at the first drop.
        probability, quantile_discard, min_improvement, warmup, mode: As in `PlateauScheduler`.
        monitor: "validation" lets the values given to `validate` drive the schedule.
        restarts: How often a young run that is not diverging may be started over.
        detector: A `DivergenceDetector` whose options to use.
        save: Returns the state of whatever else a rollback must undo. The result is copied.
        restore: Takes such a state back.
        all_reduce: Returns the sum of a float over all ranks, so that they decide alike.

    >>> from fastslope import SGD
    >>> x = np.ones(1)
    >>> optimizer = SGD(x, lr=3.0)
    >>> pilot = Autopilot(optimizer)
    >>> for _ in range(100):
    ...     loss = x[0] ** 2 / 2
    ...     applied = optimizer.step(x.copy())
    ...     event = pilot.step(loss)
    >>> [event.kind for event in pilot.events], round(optimizer.lr, 3), bool(loss < 1e-9)
    (['rollback'], 0.3, True)
    """

    def __init__(
        self,
        optimizer: Any = None,
        *,
        lr: float | None = None,
        patience: int | None = None,
        factor: float = 0.1,
        min_lr: float | None = None,
        probability: float = 0.51,
        quantile_discard: float = 0.10,
        min_improvement: float = 0.0,
        warmup: int = 0,
        mode: str = "min",
        monitor: str = "loss",
        restarts: int = 4,
        detector: DivergenceDetector | None = None,
        save: Callable[[], Any] | None = None,
        restore: Callable[[Any], Any] | None = None,
        all_reduce: AllReduce | None = None,
    ) -> None:
        optimizer = _with_rate(optimizer, lr)
        if not isinstance(detector, DivergenceDetector | None):
            raise TypeError(f"detector must be a DivergenceDetector, got {type(detector).__name__}")
        options = {
            "patience": patience,
            "factor": factor,
            "min_lr": min_lr,
            "probability": probability,
            "quantile_discard": quantile_discard,
            "min_improvement": min_improvement,
            "warmup": warmup,
            "mode": mode,
            "monitor": monitor,
            "restarts": restarts,
        }
        stages, lr = Stages(options), checks.real("optimizer.lr", optimizer.lr, 0)
        if lr < (stages.floor or 0) and not stages.warmup:
            raise ValueError(f"min_lr must be at most optimizer.lr, {lr:g}, got {stages.floor:g}")
        watch = Watch() if detector is None else Watch.from_state(detector.state_dict())
        watch.reset()
        self._ranks = None if all_reduce is None else Ranks(all_reduce)
        self._decider = Decider(optimizer, stages, watch, Snapshots(optimizer, save, restore))
        self._waiting = Readback()
        self._given = (optimizer, save, restore)
        # Most losses decide nothing, so up to `_room` of them under `_bar` are only collected.
        self._calm: list[float] = []
        self._room, self._bar = 0, math.inf

    @property
    def done(self) -> bool:
        """Whether there has been a stop."""
        return self._decider.done

    @property
    def events(self) -> list[Event]:
        """All decisions so far."""
        return self._decider.events

    @property
    def optimizer(self) -> Any:
        return self._decider.optimizer

    @property
    def lr(self) -> float:
        """The optimizer's rate."""
        return self._decider.lr

    def step(self, loss: Any) -> Event | None:
        """Takes the training loss. Losses on a GPU are read, and acted on, 32 at a time."""
        if type(loss) is float:
            calm = self._calm
            if _LOWEST < loss <= self._bar and len(calm) < self._room:
                calm.append(loss)
                return None
        elif type(loss) in HOST_SCALARS:
            return Autopilot.step(self, float(loss))
        decider, waiting = self._caught_up(), self._waiting
        if decider.done:
            return None
        if type(loss) is float and self._ranks is None and not waiting.count:
            event = decider.take(loss)
            if event is None:
                self._room, self._bar = decider.headroom()
            return event
        if waiting.push(loss) and waiting.count < decider.left_in_block():
            return None
        events = self.poll()
        return events[-1] if events else None

    def poll(self) -> list[Event]:
        """Acts now on losses that are waiting on a GPU, and returns the events that follow."""
        losses, known = self._waiting.values(), len(self.events)
        self._waiting.replace([])
        if self._ranks is not None:
            losses = [self._ranks.mean(loss) for loss in losses]
        self._caught_up().take_late(losses)
        return self.events[known:]

    def validate(self, loss: Any) -> Event | None:
        """Takes the validation loss of the current weights; needs `monitor="validation"`."""
        if self._decider.options["monitor"] != "validation":
            raise ValueError("validate needs an Autopilot made with monitor='validation'")
        loss = checks.number("loss", loss)
        events = self.poll()
        if events or self.done:
            return events[-1] if events else None
        return self._decider.validate(loss if self._ranks is None else self._ranks.mean(loss))

    def _caught_up(self) -> Decider:
        calm, self._calm, self._room = self._calm, [], 0
        if calm:
            self._decider.take_calm(calm)
        return self._decider

    def _state(self) -> State:
        waiting = np.array(self._waiting.values(), np.float64)
        return {**self._caught_up().state(), "waiting": waiting}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        waiting = saved_floats("waiting", state["waiting"], CAPACITY - 1)
        adopt = self._decider.prepare(state, len(waiting))

        def commit() -> None:
            adopt()
            self._waiting.replace(waiting)
            self._calm, self._room = [], 0

        return commit

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)

    def __copy__(self) -> "Autopilot":
        """Its own decisions and snapshots, for the same optimizer."""
        shared = {id(given): given for given in self._given}
        decider, waiting = copy.deepcopy((self._caught_up(), self._waiting), shared)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _decider=decider, _waiting=waiting, _calm=[])
        return twin

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._decider.options.items())
        return f"{type(self).__name__}({self.optimizer!r}, {options})"


def _with_rate(optimizer: Any, lr: float | None) -> Any:
    """The object whose `lr` to drive."""
    if (optimizer is None) == (lr is None):
        raise TypeError("give either an optimizer or lr=")
    if optimizer is None:
        return SimpleNamespace(lr=checks.real("lr", lr, 0, ends="()"))
    if hasattr(optimizer, "lr"):
        return optimizer
    if hasattr(optimizer, "param_groups"):
        return Rates(optimizer)
    raise TypeError(f"optimizer must have an lr attribute; a {type(optimizer).__name__} has none")
