"""Autopilot's decisions, one loss at a time."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastslope._control.autopilot.readback import CAPACITY
from fastslope._control.autopilot.record import Record, saved_record
from fastslope._control.autopilot.snapshots import Snapshots
from fastslope._control.autopilot.stages import Stages, saved_stages
from fastslope._control.autopilot.watch import Watch
from fastslope._control.events import Event, announce, saved_event
from fastslope._core import checks
from fastslope._core.state import Commit, State
from fastslope._stats.series import fit
from fastslope._stats.trend import Trend

_MOST_FAILURES = 10  # rollbacks with no calm stretch between them
_EARLY = 3  # patiences, within which starting over is affordable
_CALM = 256  # the fewest steps that end a series of failures
_SUDDEN = 64  # calm steps after which a NaN may be a bad batch's doing
_MOST_MISHAPS = 2  # of those, that lower the rate
_LARGEST_CUT = 10.0
_COUNTS = (
    "steps",
    "validations",
    "began",
    "failures",
    "mishaps",
    "restarts",
    "hunches",
    "verdict_block",
)


class Decider:
    """The parts see "badness": the loss, or minus a score that should rise."""

    def __init__(self, optimizer: Any, stages: Stages, watch: Watch, snapshots: Snapshots) -> None:
        self.optimizer, self._watch, self._snapshots = optimizer, watch, snapshots
        self._use(stages)
        self._record = Record(stages.horizon)
        self._steps = self._validations = self._failures = self._mishaps = self._restarts = 0
        self._hunches = 0  # restarts of a run that may only have been fine-tuning
        self._began = 0  # the step at which the weights last were the starting ones
        self._verdict_block = 0  # the block at whose end an early drop is judged
        self._best_validation = math.inf
        self._abandoned = math.inf  # the level of the last attempt that levelled off early
        self.events: list[Event] = []
        self.done = False

    @property
    def lr(self) -> float:
        return checks.real("optimizer.lr", self.optimizer.lr, 0)

    @property
    def options(self) -> State:
        return self._stages.options

    def left_in_block(self) -> int:
        """Snapshots are taken at the end of a block, so no loss may be unread by then."""
        return self._record.size - len(self._record.block)

    def headroom(self) -> tuple[int, float]:
        """How many of the next losses can go to `take_calm`, and how high they may be."""
        room, bar = self._watch.headroom()
        return min(room, self.left_in_block() - 1) * self._collects, bar

    def take_calm(self, losses: list[float]) -> None:
        self._steps += len(losses)
        self._record.block += losses
        self._watch.take_calm(losses)

    def take_late(self, losses: list[float]) -> None:
        """Takes losses whose updates have all been made already."""
        for taken, loss in enumerate(losses, 1):
            event = self.take(loss)
            if event is not None and event.kind != "drop":
                # The other losses are of weights that are gone now, or that came after the stop.
                self._steps += len(losses) - taken
                if self.done and not all(map(math.isfinite, losses[taken:])):
                    self._put_back(event.lr)
                return

    def validate(self, loss: float) -> Event | None:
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

    def take(self, loss: float) -> Event | None:
        self._steps += 1
        badness, record = loss * self._sign, self._record
        record.block.append(badness)
        if self._watch.step(badness) and (event := self._on_alarm(loss)):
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
        record, snapshots, finite = self._record, self._snapshots, math.isfinite(loss)
        bad = self._watch.rise_length() + (not finite)  # how many of the last losses
        calm = record.count * record.size + len(record.block) - bad  # since the last rollback
        snapshots.doubtful &= calm % record.size == 0
        if snapshots.doubtful and not calm:
            snapshots.start_over()  # it has failed twice with no good loss to its name
        elif finite and not calm and not record.from_start:
            # Weights that were good are bad now, so the data has changed and the rate is innocent.
            self._watch.reset()
            record.best = record.first = record.early = math.inf
            self._snapshots.pinned &= not self._on_loss
            return None
        if not finite:
            cause = f"the loss is {loss}"
            sudden = bad == 1 and calm >= _SUDDEN and snapshots.advanced
            return self._on_mishap(cause) if sudden else self._fail(cause)
        cause = f"the loss has gone to {loss:.4g} and is not coming back"
        if self._began and self._snapshots.advanced and self._on_loss and self._may_restart():
            return self._restart(cause, self.lr / _LARGEST_CUT)  # the last cut was not enough
        return self._fail(cause)

    def _on_block(self) -> Event | None:
        record, snapshots, stages = self._record, self._snapshots, self._stages
        record.close_block()
        if snapshots.pinned and record.blew_up():
            snapshots.start_over()
            return self._fail("the loss has been worse than at the start ever since")
        if snapshots.pinned and record.was_thrown() and self._may_restart():
            cause = f"the first steps threw the loss to {record.peak * self._sign:.4g}"
            return self._restart(cause, self.lr / _LARGEST_CUT)
        if snapshots.pinned and record.lost_its_gains() and self._may_restart():
            cause = f"the loss reached {record.best * self._sign:.4g} and has lost that ground"
            return self._restart(cause, self.lr / _LARGEST_CUT)
        if record.count * record.size >= max(stages.horizon, _CALM):
            self._failures = self._mishaps = 0
        if not self._on_loss:
            return None
        if record.count == self._verdict_block:
            self._verdict_block = 0
            ratio = record.drop_against_training(suspect=self._began > 0)
            if ratio > 0.75 and not record.only_matches(self._abandoned):
                self._abandoned = record.level_after_drop()
                cause = "the loss levelled off early, so the rate was too high from the start"
                return self._restart(cause, self.lr / stages.factor / min(4 * ratio, _LARGEST_CUT))
        late = self._steps - self._began > _EARLY * stages.patience + stages.warmup
        if (late or stages.drops) and not self._verdict_block:
            snapshots.pinned = False
        snapshots.review(record, rising=self._watch.rise_length() > 0)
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
        if self._on_loss and not early:
            self._snapshots.pinned = False
        if crept_up:
            record.best = math.inf  # measured afresh, in case it was the data that changed
            return self._restart(cause, lr) if early else self._roll_back(cause, lr)
        if early and self._on_loss and record.size == CAPACITY:
            # A network that is dead from its first steps looks like one that began at its optimum.
            if (
                not self._hunches
                and record.learnt_little()
                and (self._began or record.was_jolted())
            ):
                self._hunches += 1
                return self._restart("the loss has hardly fallen since a bad start", lr)
            self._verdict_block = record.count + 1 + record.trial
        self.optimizer.lr = lr
        return self._report("drop", trend, f"{cause}; the rate drops to {lr:.3g}")

    def _on_mishap(self, cause: str) -> Event:
        """If lower rates do not end such NaNs, the data is at fault and the schedule goes on."""
        self._mishaps, self._failures = self._mishaps + 1, 0
        if self._mishaps <= _MOST_MISHAPS:
            return self._fail(cause)
        return self._roll_back(f"{cause} again, as if from a bad batch", self.lr, keep_window=True)

    def _fail(self, cause: str) -> Event:
        """One failure in a healthy run halves the rate. Each further one cuts it harder."""
        self._failures += 1
        if self._failures > _MOST_FAILURES:
            cause += f", and {_MOST_FAILURES} rollbacks to ever lower rates have not helped"
        elif self._stages.at_floor(self.lr):
            cause += ", and the rate is at its lowest"
        else:
            cut = 2.0**self._failures if self._snapshots.advanced else math.inf
            return self._roll_back(cause, self.lr / min(cut, _LARGEST_CUT))
        return self._stop(cause, self._recent_trend(), restore=True)

    def _may_restart(self) -> bool:
        allowed = self._snapshots.pinned and self._restarts < self._stages.options["restarts"]
        return allowed and not self._stages.at_floor(self.lr)

    def _restart(self, cause: str, lr: float) -> Event:
        self._restarts += 1
        self._snapshots.start_over()
        return self._roll_back(cause, lr)

    def _roll_back(self, cause: str, lr: float, *, keep_window: bool = False) -> Event:
        trend, stages = self._recent_trend(), self._stages
        if self._snapshots.at_origin:
            where = "the starting weights"
            self._began, self._best_validation = self._steps, math.inf
            self._record = Record(stages.horizon)
            self._snapshots.start_over()
            self._watch.reset()
            stages.start_over(self._seen())
        else:
            where = "the last good weights"
            self._record.resume()
            self._watch.forget_rise()
            if not keep_window:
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

    def state(self) -> State:
        return {
            **{name: getattr(self, f"_{name}") for name in _COUNTS},
            "lr": self.lr,
            "done": self.done,
            "best_validation": self._best_validation,
            "abandoned": self._abandoned,
            "events": [dataclasses.asdict(event) for event in self.events],
            "schedule": self._stages.state(),
            "detector": self._watch.state_dict(),
            "record": self._record.state(),
            "snapshots": self._snapshots.state(),
        }

    def prepare(self, state: Mapping[str, Any], waiting: int) -> Commit:
        stages = saved_stages(state["schedule"])
        lr = checks.real("state's lr", state["lr"], 0)
        fields = {
            **{f"_{name}": checks.integer(f"state's {name}", state[name]) for name in _COUNTS},
            "done": checks.flag("state's done", state["done"]),
            "_best_validation": checks.number("state's best", state["best_validation"]),
            "_abandoned": checks.number("state's abandoned", state["abandoned"]),
            "events": [saved_event(event) for event in state["events"]],
            "_watch": Watch.from_state(state["detector"]),
            "_record": saved_record(state["record"], stages.horizon, waiting),
        }
        adopt_snapshots = self._snapshots.prepare(state["snapshots"])

        def commit() -> None:
            adopt_snapshots()
            self._use(stages)
            for name, value in fields.items():
                setattr(self, name, value)
            self.optimizer.lr = lr

        return commit
