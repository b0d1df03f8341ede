"""Schedules the rate, rolls back and stops, with nothing to tune."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastslope import _checks
from fastslope._levels import saved_floats
from fastslope._ranks import AllReduce, Ranks
from fastslope._readback import Readback
from fastslope._record import Record, saved_record
from fastslope._snapshots import Snapshots
from fastslope._stages import Stages, saved_stages
from fastslope._stateful import Commit, State, Stateful
from fastslope._values import HOST_SCALARS
from fastslope.divergence import DivergenceDetector
from fastslope.events import Event, announce
from fastslope.series import fit
from fastslope.trend import Trend

_MOST_FAILURES = 10  # rollbacks with no calm stretch between them
_MOST_RESTARTS = 4  # of a run that was not diverging
_EARLY = 3  # patiences, within which starting over is affordable
_CALM = 256  # the fewest steps that end a series of failures
_LARGEST_CUT = 10.0
_LOWEST = -math.inf
_COUNTS = ("steps", "validations", "began", "failures", "restarts", "verdict_block")


class Autopilot(Stateful):
    """Drives `optimizer.lr` from the losses: drops it on a plateau, rolls back, and stops.

    Create it when the weights are the ones to start from, and call `step(loss)` after each
    `optimizer.step`. Start too high rather than too low: the rate is never raised.

    Args:
        optimizer: A fastslope optimizer or, with `save` and `restore`, any object with an `lr`.
        patience: The plateau test's window. By default it is 2,000 losses and shortens after a
            drop, or it is 10 validations.
        factor: What a drop multiplies the rate by.
        min_lr: The lowest rate. The default is a thousandth of the rate at the first drop.
        probability, quantile_discard, min_improvement, warmup, mode: As in `PlateauScheduler`.
        monitor: "validation" lets the values given to `validate` drive the schedule.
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
        optimizer: Any,
        *,
        patience: int | None = None,
        factor: float = 0.1,
        min_lr: float | None = None,
        probability: float = 0.51,
        quantile_discard: float = 0.10,
        min_improvement: float = 0.0,
        warmup: int = 0,
        mode: str = "min",
        monitor: str = "loss",
        detector: DivergenceDetector | None = None,
        save: Callable[[], Any] | None = None,
        restore: Callable[[Any], Any] | None = None,
        all_reduce: AllReduce | None = None,
    ) -> None:
        if not hasattr(optimizer, "lr"):
            raise TypeError(
                f"optimizer must have an lr attribute, and a {type(optimizer).__name__} has none; "
                "for a torch optimizer use fastslope.torch"
            )
        if not isinstance(detector, DivergenceDetector | None):
            raise TypeError(f"detector must be a DivergenceDetector, got {type(detector).__name__}")
        self.optimizer = optimizer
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
        }
        self._use(Stages(options))
        if self.lr < (self._stages.floor or 0) and not self._stages.warmup:
            raise ValueError(f"min_lr must be at most optimizer.lr, {self.lr:g}, got {min_lr:g}")
        self._detector = DivergenceDetector() if detector is None else copy.copy(detector)
        self._detector.reset()
        self._ranks = None if all_reduce is None else Ranks(all_reduce)
        self._record = Record(self._stages.horizon)
        self._waiting = Readback()
        self._snapshots = Snapshots(optimizer, save, restore)
        self._steps = self._validations = self._failures = self._restarts = 0
        self._began = 0  # the step at which the weights last were the starting ones
        self._verdict_block = 0  # the block at whose end an early drop is judged
        self._best_validation = math.inf
        self._calm: list[float] = []
        self._room, self._bar = 0, math.inf
        self.events: list[Event] = []
        self.done = False

    @property
    def lr(self) -> float:
        """The optimizer's rate."""
        return _checks.real("optimizer.lr", self.optimizer.lr, 0)

    def step(self, loss: Any) -> Event | None:
        """Takes the training loss. Losses on a GPU are read, and acted on, 32 at a time."""
        if type(loss) is float:
            calm = self._calm
            if _LOWEST < loss <= self._bar and len(calm) < self._room:
                calm.append(loss)
                return None
        elif type(loss) in HOST_SCALARS:
            return Autopilot.step(self, float(loss))
        if self.done:
            return None
        self._catch_up()
        if type(loss) is float and self._ranks is None and not self._waiting.count:
            event = self._take(loss)
            if event is None and self._collects:
                self._make_room()
            return event
        record, waiting = self._record, self._waiting
        # Snapshots are taken at the end of a block, so nothing may be unread by then.
        if waiting.push(loss) and waiting.count + len(record.block) < record.size:
            return None
        events = self.poll()
        return events[-1] if events else None

    def poll(self) -> list[Event]:
        """Acts now on losses that are waiting on a GPU, and returns the events that follow."""
        self._catch_up()
        losses, known = self._waiting.values(), len(self.events)
        self._waiting.replace([])
        if self._ranks is not None:
            losses = [self._ranks.mean(loss) for loss in losses]
        for taken, loss in enumerate(losses, 1):
            event = self._take(loss)
            if event is not None and event.kind != "drop":
                # The other losses are of weights that are gone now, or that came after the stop.
                self._steps += len(losses) - taken
                if self.done and not all(map(math.isfinite, losses[taken:])):
                    self._put_back(event.lr)
                break
        return self.events[known:]

    def validate(self, loss: Any) -> Event | None:
        """Takes the validation loss of the current weights; needs `monitor="validation"`."""
        if self._on_loss:
            raise ValueError("validate needs an Autopilot made with monitor='validation'")
        loss = _checks.number("loss", loss)
        events = self.poll()
        if events or self.done:
            return events[-1] if events else None
        if self._ranks is not None:
            loss = self._ranks.mean(loss)
        self._validations += 1
        if not math.isfinite(loss):
            return self._fail(f"the validation loss is {loss}")
        badness = loss if self._stages.options["mode"] == "min" else -loss
        if badness <= self._best_validation:
            self._best_validation = badness
            self._snapshots.propose()
            self._snapshots.trust()
        plateau = self._stages.test.step(loss)
        return plateau and self._on_plateau(plateau.trend)

    def _make_room(self) -> None:
        """Until a part has something to do, losses under the bar need only be collected."""
        record, detector = self._record, self._detector
        self._room = min(record.size - len(record.block) - 1, detector._room())
        self._bar = detector._bar

    def _catch_up(self) -> None:
        calm, self._calm, self._room = self._calm, [], 0
        if calm:
            self._steps += len(calm)
            self._record.block += calm
            self._detector._take_calm(calm)

    def _take(self, loss: float) -> Event | None:
        self._steps += 1
        badness, record = loss * self._sign, self._record
        record.block.append(badness)
        if self._detector.step(badness) and (event := self._on_alarm(loss)):
            return event
        block, stages, plateau = record.block, self._stages, None
        if len(block) == record.size:
            if event := self._on_block():
                return event
            if stages.by_block:
                plateau = stages.test.step_block(block if self._sign > 0 else [-x for x in block])
        if self._on_loss and not stages.by_block:
            plateau = stages.test.step(loss)
        return plateau and self._on_plateau(plateau.trend)

    def _on_alarm(self, loss: float) -> Event | None:
        if not math.isfinite(loss):
            return self._fail(f"the loss is {loss}")
        record, detector = self._record, self._detector
        since_rollback = record.count * record.size + len(record.block)
        if len(detector._rise) == since_rollback and not record.from_start:
            # Weights that were good are bad now, so the data has changed and the rate is innocent.
            detector.reset()
            record.best = record.first = record.early = math.inf
            self._snapshots.pinned &= not self._on_loss
            return None
        return self._fail(f"the loss has gone to {loss:.4g} and is not coming back")

    def _on_block(self) -> Event | None:
        record, snapshots, stages = self._record, self._snapshots, self._stages
        record.close_block()
        if snapshots.pinned and record.blew_up():
            snapshots.start_over()
            return self._fail("the loss has been worse than at the start ever since")
        if snapshots.pinned and record.was_thrown() and self._may_restart():
            cause = f"the first steps threw the loss to {record.peak * self._sign:.4g}"
            return self._restart(cause, self.lr / _LARGEST_CUT)
        if record.count * record.size >= max(stages.horizon, _CALM):
            self._failures = 0
        if not self._on_loss:
            return None
        if record.count == self._verdict_block:
            self._verdict_block = 0
            ratio = record.drop_against_training(suspect=self._began > 0)
            if ratio > 0.75:
                cause = "the loss levelled off early, so the rate was too high from the start"
                return self._restart(cause, self.lr / stages.factor / min(4 * ratio, _LARGEST_CUT))
        late = self._steps - self._began > _EARLY * stages.patience + stages.warmup
        if (late or stages.drops) and not self._verdict_block:
            snapshots.pinned = False
        snapshots.review(record)
        return None

    def _on_plateau(self, trend: Trend) -> Event:
        stages, record = self._stages, self._record
        early = self._may_restart() and not stages.drops
        subject = "loss" if self._on_loss else "validation loss"
        cause = f"the {subject} has not improved over its last {stages.test.patience:,} values"
        best = record.first if self._snapshots.pinned and record.above_start() else record.best
        crept_up = self._on_loss and (best < record.best or record.crept_up())
        if crept_up:
            cause += f" and has crept away from its best, {best * self._sign:.4g}"
        lr, stop = stages.drop(self.lr, self._seen())
        self._verdict_block = 0
        if stop:
            cause += ", and the rate is at its lowest"
            return self._stop(cause, trend, restore=crept_up or not self._on_loss)
        if crept_up:
            record.best = math.inf  # measured afresh, in case it was the data that changed
            return self._restart(cause, lr) if early else self._roll_back(cause, lr)
        if early and self._on_loss:
            self._verdict_block = record.count + 1 + record.trial
        self.optimizer.lr = lr
        return self._report("drop", trend, f"{cause}; the rate drops to {lr:.3g}")

    def _fail(self, cause: str) -> Event:
        """One mishap in a healthy run halves the rate. Each further one cuts it harder."""
        self._failures += 1
        self._snapshots.review_early(self._record)
        if self._failures > _MOST_FAILURES:
            cause += f", and {_MOST_FAILURES} rollbacks to ever lower rates have not helped"
        elif self._stages.at_floor(self.lr):
            cause += ", and the rate is at its lowest"
        else:
            cut = 2.0**self._failures if self._snapshots.advanced else math.inf
            return self._roll_back(cause, self.lr / min(cut, _LARGEST_CUT))
        return self._stop(cause, self._recent_trend(), restore=True)

    def _may_restart(self) -> bool:
        allowed = self._snapshots.pinned and self._restarts < _MOST_RESTARTS
        return allowed and not self._stages.at_floor(self.lr)

    def _restart(self, cause: str, lr: float) -> Event:
        self._restarts += 1
        self._snapshots.start_over()
        return self._roll_back(cause, lr)

    def _roll_back(self, cause: str, lr: float) -> Event:
        trend, stages = self._recent_trend(), self._stages
        if self._snapshots.at_origin:
            where = "the starting weights"
            self._began, self._best_validation = self._steps, math.inf
            self._record = Record(stages.horizon)
            self._snapshots.start_over()
            self._detector.reset()
            stages.start_over(self._seen())
        else:
            where = "the last good weights"
            self._record.resume()
            self._detector._forget_rise()
            stages.empty_window(self._seen())
        self._verdict_block = 0
        lr = max(lr, stages.floor or 0.0)
        self._put_back(lr)
        return self._report("rollback", trend, f"{cause}; back to {where} at a rate of {lr:.3g}")

    def _stop(self, cause: str, trend: Trend, *, restore: bool) -> Event:
        if restore:
            self._put_back(self.lr)
            cause += "; the best weights are back"
        self.done, self._record.block = True, []
        return self._report("stop", trend, cause)

    def _put_back(self, lr: float) -> None:
        self._snapshots.restore()
        self.optimizer.lr = lr  # last, as a restore callback may bring an old rate back

    def _report(self, kind: Any, trend: Trend, reason: str) -> Event:
        self.events.append(Event(kind, self._steps, self.lr, trend, reason))
        return announce(self.events[-1])

    def _recent_trend(self) -> Trend:
        return fit(np.array(self._record.earlier + self._record.block) * self._sign)

    def _seen(self) -> int:
        return self._steps if self._on_loss else self._validations

    def _use(self, stages: Stages) -> None:
        self._stages, self._on_loss = stages, stages.monitor == "loss"
        self._sign = -1.0 if self._on_loss and stages.options["mode"] == "max" else 1.0
        self._collects = self._sign > 0 and (stages.by_block or not self._on_loss)

    def _state(self) -> State:
        self._catch_up()
        return {
            **{name: getattr(self, f"_{name}") for name in _COUNTS},
            "lr": self.lr,
            "done": self.done,
            "best_validation": self._best_validation,
            "events": [dataclasses.asdict(event) for event in self.events],
            "waiting": np.array(self._waiting.values(), np.float64),
            "schedule": self._stages.state(),
            "detector": self._detector.state_dict(),
            "record": self._record.state(),
            "snapshots": self._snapshots.state(),
        }

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        stages = saved_stages(state["schedule"])
        detector = DivergenceDetector(window=state["detector"]["window"])
        detector.load_state_dict(state["detector"])
        record = saved_record(state["record"], stages.horizon)
        waiting = saved_floats("waiting", state["waiting"], record.size - len(record.block) - 1)
        lr = _checks.real("state's lr", state["lr"], 0)
        fields = {
            **{f"_{name}": _checks.integer(f"state's {name}", state[name]) for name in _COUNTS},
            "done": _checks.flag("state's done", state["done"]),
            "_best_validation": _checks.number("state's best", state["best_validation"]),
            "events": [Event(**{**e, "trend": Trend(**e["trend"])}) for e in state["events"]],
            "_calm": [],
            "_room": 0,
            "_detector": detector,
            "_record": record,
        }
        adopt_snapshots = self._snapshots.prepare(state["snapshots"])

        def commit() -> None:
            adopt_snapshots()
            self._use(stages)
            self._waiting.replace(waiting)
            for name, value in fields.items():
                setattr(self, name, value)
            self.optimizer.lr = lr

        return commit

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._stages.options.items())
        return f"{type(self).__name__}({self.optimizer!r}, {options})"
