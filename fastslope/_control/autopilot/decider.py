"""Applies Autopilot's rules: the one place that changes the rate or the weights."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fastslope._control.autopilot import settings
from fastslope._control.autopilot.failures import Failures
from fastslope._control.autopilot.progress import Progress, is_plateau
from fastslope._control.autopilot.schedule import Schedule
from fastslope._control.autopilot.search import Search
from fastslope._control.autopilot.settings import PilotOptions
from fastslope._control.autopilot.snapshots import Snapshots
from fastslope._control.autopilot.watch import Watch
from fastslope._control.events import Event, announce, event_state, saved_event
from fastslope._control.levels import floats, median
from fastslope._control.plateau import after_plateau
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope._core.state import Commit, Saveable, State, part, together, value
from fastslope._stats.series import fit

PHASES = ("warmup", "search", "train", "anneal", "done")
LARGEST = 1e300  # above which a loss counts as infinite, so that sums stay finite
_NEVER = 2**53


class Decider(Saveable):
    """The rules see the loss, or minus a score that should rise."""

    _saved: ClassVar = {
        "phase": value("phase", checks.choice, PHASES),
        "steps": value("_steps", checks.integer),
        "deadline": value("_deadline", checks.integer),
        "began": value("_began", checks.integer),
        "restarts": value("_restarts", checks.integer),
        "searched": value("_searched", checks.flag),
        "may_retry": value("_may_retry", checks.flag),
        "drops": value("_drops", checks.integer),
        "floor": value("_floor", checks.real, 0),
        "set_rate": value("_set_rate", checks.real, 0),
        "first_window": value("_first_window", checks.number),
        "validations": value("_validations", checks.integer),
        "validated": floats("_validated", MAX_WINDOW),
        "validated_at": value("_validated_at", checks.integer),
        "improvement_due": value("_improvement_due", checks.integer),
        "best_validation": value("_best_validation", checks.number),
        "events": value(
            "events",
            lambda _, saved: list(map(saved_event, saved)),
            plain=lambda events: list(map(event_state, events)),
        ),
        "schedule": part("_schedule"),
        "search": part("_search"),
        "progress": part("_progress"),
        "failures": part("_failures"),
        "detector": part("_watch"),
        "snapshots": part("snapshots"),
    }

    def __init__(
        self, optimizer: Any, options: PilotOptions, watch: Watch, snapshots: Snapshots
    ) -> None:
        self.optimizer, self._watch, self.snapshots = optimizer, watch, snapshots
        self._schedule, self._search = Schedule(), Search()
        self._progress, self._failures = Progress(), Failures()
        self._configure(options)
        self.phase = "warmup"
        self.events: list[Event] = []
        self._steps = self._restarts = self._drops = 0
        self._deadline = options.steps or _NEVER
        self._began = 0  # the step at which training last set out from the first weights
        self._deciding = 0  # the step whose loss is being judged, which on a GPU is in the past
        self._searched = self._may_retry = False
        self._floor = 0.0
        self._set_rate = 1.0  # any other rate in the optimizer has been set by the user
        self._first_window = math.inf  # the level of the plateau test's
        self._validations = self._validated_at = 0
        self._validated: list[float] = []
        self._improvement_due = 0  # the step of the next validation, if the last was the best
        self._best_validation = math.inf

    def _configure(self, options: PilotOptions) -> None:
        self.options, self._on_loss = options, options.monitor == "loss"
        self.sign = -1.0 if self._on_loss and options.mode == "max" else 1.0
        patience = (self._on_loss and options.patience) or settings.PATIENCE["loss"]
        self._horizon = options.steps or int(settings.HORIZON * patience)
        self._block_size = settings.power_of_two(self._horizon / 64)

    def start(self) -> None:
        self.snapshots.capture_start()
        self._follow_the_user()
        if self._set_rate and not self.options.warmup:
            self._take_over()
        self.steer()

    # What the pilot asks.

    @property
    def lr(self) -> float:
        """Under a torch scheduler, `optimizer.lr` is only the peak of its curve."""
        return float(getattr(self.optimizer, "applied_lr", self.optimizer.lr))

    @property
    def suspect(self) -> bool:
        return bool(self._watch.rise) and self.phase != "done"

    def steps_until_due(self) -> int:
        """No loss may be unread after that many more steps."""
        interval = settings.BLOCK if self.phase == "search" else self._block_size
        interval = min(self._failures.snapshot_interval(self._steps) or interval, interval)
        due = min(interval - self._steps % interval, self._deadline - self._steps)
        if self.phase == "search":
            return min(due, self._search.length - len(self._search.losses))
        return due

    def headroom(self) -> tuple[int, float]:
        """How many of the next losses can go to `take_calm`, and how high they may be."""
        if self.phase == "done" or self._failures.nonfinite or self._on_probation():
            return 0, 0.0
        searching = self.phase == "search"
        count, threshold = (_NEVER, self._search.limit) if searching else self._watch.headroom()
        due = min(self.steps_until_due(), self._schedule.next_change(self._steps) - self._steps)
        return min(count, int(due) - 1), min(threshold, LARGEST)

    def take_calm(self, losses: list[float]) -> None:
        self._steps += len(losses)
        losses = losses if self.sign > 0 else [-loss for loss in losses]
        if self.phase == "search":
            self._search.losses += losses
        else:
            self._progress.take(losses)
            self._watch.take_calm(losses)

    def take(self, losses: list[float]) -> None:
        """Takes losses whose updates have all been made."""
        first, known = self._steps + 1, len(self.events)
        self._steps += len(losses)
        for self._deciding, loss in enumerate(losses, first):
            self._on_loss_value(loss)
            if len(self.events) > known:
                break  # the other losses are of weights that are gone
        else:
            self._on_step()
        if self._steps >= self._deadline and self.phase != "done":
            self._deciding = self._steps
            self._stop("the budget is spent", keep=self._improvement_due == self._steps)
        self.steer()

    def steer(self, unread: int = 0) -> None:
        """Gives the optimizer the schedule's rate for the next step."""
        if self.phase != "warmup" and self._planned_rate(unread) != self._set_rate:
            self._follow_the_user()
            self._apply(self._planned_rate(unread))

    def validate(self, loss: float) -> None:
        if self.phase == "done" and self._improvement_due != self._steps:
            return
        self._deciding, self._validations = self._steps, self._validations + 1
        score = loss if self.options.mode == "min" else -loss
        best = -LARGEST <= score <= min(self._best_validation, LARGEST)
        self._improvement_due = (2 * self._steps - self._validated_at) * best
        self._validated_at = self._steps
        if self.phase == "done":
            self._improvement_due = 0
            if not best:
                self._restore_best()
        elif not abs(loss) <= LARGEST:
            self._on_failure(f"the validation loss is {loss}")
        else:
            if best:
                self._best_validation = score
                self.snapshots.capture("best")
                if not self._needs_first_weights():
                    self._trust_spare()
            if self.phase == "warmup" and self._validations >= self.options.warmup:
                self._take_over()
            elif self.phase in ("train", "anneal"):
                self._validated = [*self._validated, score][-self._window() :]
                self._test_for_plateau(self._validated)
        self.steer()

    def finish(self, steps: int) -> None:
        self._deciding = self._steps
        if self.phase == "done":
            if self._improvement_due == self._steps > 0:
                self._improvement_due = 0
                self._restore_best()
        elif not steps:
            trial = self._search.losses if self.phase == "search" else []
            spoilt = self.suspect or (len(trial) > 1 and trial[-1] > trial[0])
            self._stop("it was told to finish", restore=spoilt)
        else:
            self._deadline = min(self._deadline, self._steps + steps)
            if self.phase == "search":
                self._end_search("it was told to finish")
            else:
                self._anneal_to_deadline()
            self.steer()

    # Each loss.

    def _on_loss_value(self, loss: float) -> None:
        if not abs(loss) <= LARGEST:
            return self._on_nonfinite(f"the loss is {loss}")
        self._failures.nonfinite = 0
        if self.phase == "search":
            return self._on_trial_loss(loss * self.sign)
        self._progress.take([loss * self.sign])
        if self._watch.step(loss * self.sign):
            level = median(self._watch.rise or [loss * self.sign])
            self._on_failure(f"the loss has gone to {loss:.4g} and is not coming back", level)
        elif self._on_probation() and len(self._progress.block) == settings.PROBATION:
            self._judge_rollback()

    def _on_nonfinite(self, cause: str) -> None:
        failures, progress = self._failures, self._progress
        failures.nonfinite += 1
        skipped = getattr(self.optimizer, "skip_nonfinite", False)
        if failures.nonfinite > settings.BAD_IN_A_ROW * (1 + skipped):
            return self._on_failure(cause)
        if skipped:
            return None
        settled = progress.blocks * self._block_size + len(progress.block) >= settings.SUDDEN_AFTER
        calm = not self._watch.rise and (settled or failures.bad_batches > 0)
        if not (self._search.is_calm() if self.phase == "search" else calm):
            return self._on_failure(cause)
        failures.bad_batches += 1
        if failures.bad_batches == 1 and self.phase != "search":
            return self._on_failure(cause, sudden=True)  # the rate may yet be the cause
        self._follow_the_user()
        if failures.nonfinite == 1:
            self._schedule.peak *= failures.forgive()
        cause += ", as if from a bad batch"
        if self.snapshots.spare == "candidate":
            self._roll_back(cause, "recent weights", spare=True)
        elif self.phase == "search":
            self._begin_trial(cause)
        else:
            self._go_back(cause)

    def _on_step(self) -> None:
        """Runs when the last loss has been read, so the weights are those that it led to."""
        snapshots, block = self.snapshots, self._progress.block
        full = self._steps % self._block_size == 0 and 2 * len(block) >= self._block_size
        if full and self.phase != "search" and not self._on_probation():
            known = len(self.events)
            self._on_block()
            if len(self.events) > known:
                return
        interval = self._failures.snapshot_interval(self._steps)
        due = interval and self._steps % interval == 0
        if due and not self._watch.rise and snapshots.weights_are_finite():
            if snapshots.spare == "best":
                self._best_validation = math.inf
            snapshots.capture()

    def _on_block(self) -> None:
        progress, size = self._progress, self._block_size
        progress.close_block(self._window() if self._on_loss else 0)
        rose = self._follow_the_user() > 1
        if self.phase == "warmup":
            late = 2 * self._steps >= self._deadline
            seen = self._steps if self._on_loss else self._validations
            if late or (seen >= self.options.warmup and not rose):
                return self._take_over()
        elif self.options.restarts and progress.has_relapsed(size):
            cause = f"the loss has risen to {progress.level * self.sign:.4g} and stays there"
            return self._on_failure(cause, progress.level)
        trained = self._steps - self._began
        young = trained < settings.YOUTH * self._horizon
        if self._may_retry and progress.blocks >= settings.RECENT:
            self._may_retry = self.snapshots.at_start and not progress.has_learnt(size)
            if self._may_retry and not young:
                self._may_retry, self._restarts = False, self._restarts + 1
                self._schedule.peak = max(self._schedule.peak / settings.LARGEST_CUT, self._floor)
                return self._go_back("the loss has not fallen at this rate")
        if self._on_loss and not self._needs_first_weights():
            self._review_snapshots(young)
        if self.phase == "train" and self._deadline < _NEVER:
            if trained >= settings.HOLD_SHARE * (self._deadline - self._began):
                self._anneal_to_deadline()
        elif self.phase != "warmup" and self._on_loss and self._deadline == _NEVER:
            if self._steps <= self._schedule.ramp_end and self._drops:
                del progress.levels[: -settings.RECENT]
            elif progress.blocks % max(self._window() // 16, 1) == 0:
                self._test_for_plateau(progress.levels)
        return None

    def _review_snapshots(self, young: bool) -> None:
        """A candidate is trusted when the block after it is as low as any before."""
        progress, snapshots = self._progress, self.snapshots
        interval = settings.power_of_two(progress.blocks, settings.SNAPSHOT_BLOCKS)
        if snapshots.spare != "candidate" and progress.blocks % interval:
            return
        worse_than_start = young and snapshots.at_start and progress.levels[-1] > progress.start
        if worse_than_start or self._watch.rise or not progress.is_near_best():
            if not self._failures.bad_batches:
                snapshots.spare = "nothing"
        elif snapshots.spare == "candidate":
            self._trust_spare()
        else:
            snapshots.capture()

    def _needs_first_weights(self) -> bool:
        return self.phase == "search" or self._may_retry or self._will_search()

    def _trust_spare(self) -> None:
        self.snapshots.trust_spare()
        self._raise_floor(self._schedule.peak * settings.DEPTH)

    # The search.

    def _will_search(self) -> bool:
        return self.phase == "warmup" and self._restarts < self.options.restarts

    def _take_over(self) -> None:
        """The user's warm-up is over."""
        self._follow_the_user()
        lr, budget = self._schedule.peak, self._steps_left()
        self._floor = self.options.min_lr or 0.0
        self._raise_floor(lr * settings.SEARCH_DEPTH)
        self._search.begin(max(lr, self._floor), budget)
        if lr and self._will_search() and self._search.affords(settings.TRIALS[0]):
            self.phase = "search"
            self._begin_trial("the warm-up is over" if self._steps else None)
        elif self._steps:
            self.phase = "train"
        else:
            self._begin_training(lr, [])

    def _on_trial_loss(self, loss: float) -> None:
        search = self._search
        search.losses.append(loss)
        if (len(search.losses) == 1 or search.is_over()) and self._follow_the_user() != 1:
            # A ramp by hand is still going on. Its steps were made at a rate that is now unknown.
            self._schedule.warm_up(self._set_rate, self._steps, 0)
            self.phase, search.losses = "warmup", []
        elif search.is_over():
            self._end_trial(f"threw the loss to {loss * self.sign:.4g}")

    def _end_trial(self, failure: str) -> None:
        search, lr, losses = self._search, self._search.rate, self._search.losses
        score = search.record()
        outcome = f"reached a loss of {score * self.sign:.4g}" if score < math.inf else failure
        cause = f"a trial at a rate of {lr:.3g} {outcome}"
        self._failures.nonfinite = 0
        if self._restarts + 2 <= self.options.restarts and search.advance(self._floor):
            self._begin_trial(cause, losses)
        else:
            self._end_search(cause, losses)

    def _begin_trial(self, cause: str | None, losses: list[float] | None = None) -> None:
        search, losses = self._search, losses or self._search.losses
        if cause and self._restarts + 2 > self.options.restarts:
            return self._end_search(cause, losses)
        search.losses = []
        warmup = math.ceil(search.length * settings.TRIAL_WARMUP)
        self._schedule.warm_up(search.rate, self._steps, warmup)
        if cause:
            self._restarts += 1
            self._roll_back(cause, "the first weights, to try", losses=losses)
        return None

    def _end_search(self, cause: str, losses: list[float] | None = None) -> None:
        search, losses = self._search, losses or self._search.losses
        self._restarts, self._searched, search.losses = self._restarts + 1, True, []
        self._may_retry = self._restarts < self.options.restarts
        self._begin_training(max(search.choice(), self._floor), search.first_losses)
        self._roll_back(cause, "the first weights, to train at", losses=losses)

    # The schedule.

    def _steps_left(self) -> int:
        return self._horizon if self._deadline == _NEVER else self._deadline - self._steps

    def _begin_training(self, lr: float, first_losses: list[float]) -> None:
        """From the first weights. With no budget, a rate that the user chose is not ramped."""
        ramped = self._searched or self._deadline < _NEVER
        warmup = int(self._steps_left() * settings.WARMUP_SHARE * ramped)
        self._schedule.warm_up(lr, self._steps, warmup)
        self._progress.begin(first_losses, warmup)
        self._watch.reset()
        self.phase, self._began, self._drops = "train", self._steps, 0
        self._first_window, self._validated = math.inf, []

    def _anneal_to_deadline(self) -> None:
        self._follow_the_user()
        self._schedule.anneal(self._steps, self._deadline - self._steps, settings.DEPTH)
        self.phase, self._may_retry = "anneal", False
        self._report_drop("the end of the budget is in sight", self._deadline)

    def _window(self) -> int:
        """Of the plateau test, in blocks or validations.

        By default it grows with the run. It is shorter after a drop, which gains most at once.
        """
        if not self._on_loss:
            return self.options.patience or settings.PATIENCE["validation"]
        longest = max((self._steps - self._began) // 4, settings.PATIENCE["loss"])
        steps = self.options.patience or min(longest, MAX_WINDOW) // (4 if self._drops else 1)
        return max(steps // self._block_size, 3)

    def _test_for_plateau(self, levels: list[float]) -> None:
        window = levels[-self._window() :]
        if len(window) < self._window():
            return
        if self._first_window == math.inf:
            self._first_window = median(window)
        if not is_plateau(window, self._first_window - median(window), self.options):
            return
        self._follow_the_user()
        schedule, size = self._schedule, self._block_size if self._on_loss else 1
        subject = "loss" if self._on_loss else "validation loss"
        cause = f"the {subject} has not improved over its last {len(window) * size:,} values"
        lr = schedule.rate(self._steps)
        self._raise_floor(lr * settings.DEPTH)
        if not lr or after_plateau(lr, self.options.factor, self._floor)[1]:
            self._stop(f"{cause}, and the rate is at its lowest")
            return
        self._drops, self._may_retry = self._drops + 1, False
        if self._on_loss:
            long = settings.FIRST_DROP_SHARE * (self._steps - self._began) * (self._drops == 1)
            schedule.anneal(self._steps, max(int(long), self._window() * size), self.options.factor)
            self.phase = "anneal"
        else:
            schedule.peak *= self.options.factor
        self._report_drop(cause, schedule.ramp_end if self._on_loss else self._steps)
        del levels[: -settings.RECENT if self._on_loss else None]

    def _report_drop(self, cause: str, end: int) -> None:
        lr = self._planned_rate(end - self._steps)
        self.steer()
        when = f" by step {end:,}" if end > self._steps else ""
        self._report("drop", f"{cause}; the rate falls to {lr:.3g}{when}", self._losses(), lr)

    def _planned_rate(self, ahead: int = 0) -> float:
        return max(self._schedule.rate(self._steps + ahead), self.options.min_lr or 0.0)

    def _apply(self, lr: float) -> None:
        self.optimizer.lr = lr
        self._set_rate = lr

    def _follow_the_user(self) -> float:
        """Scales the schedule to a rate that was set from outside, and returns the ratio."""
        lr, ours = checks.real("optimizer.lr", self.optimizer.lr, 0), self._set_rate
        if math.isclose(lr, ours, rel_tol=1e-2 if self.phase == "search" else 1e-6):
            return 1.0
        ratio = lr / ours if ours else math.inf
        self._schedule.peak = self._schedule.peak * ratio if ours else lr
        self._set_rate = lr
        if self.options.min_lr is None:
            self._floor *= min(ratio, 1.0)
        if self.phase == "warmup":
            self._schedule.peak, self._failures.count = lr, 0  # our cuts were not tried
        return ratio

    def _raise_floor(self, lr: float) -> None:
        if self.options.min_lr is None:
            self._floor = max(self._floor, lr)

    # Failures, and the end.

    def _on_failure(self, cause: str, level: float = math.inf, *, sudden: bool = False) -> None:
        """`level` is where a finite loss has risen to."""
        if self.phase == "search":
            return self._end_trial(f"failed, as {cause}")
        self._follow_the_user()
        failures, schedule = self._failures, self._schedule
        cut, peak = failures.add(self._steps), schedule.peak
        if failures.count > settings.MOST_FAILURES:
            cause += f", and {settings.MOST_FAILURES} rollbacks to ever lower rates have not helped"
            return self._stop(cause, restore=True)
        if 0 < peak <= self._floor * (1 + 1e-9):
            return self._stop(f"{cause}, and the rate is at its lowest", restore=True)
        if self.snapshots.at_start and not (self._searched or sudden):
            cut = settings.LARGEST_CUT  # nothing speaks for this rate
        schedule.peak = max(peak / cut, min(self._floor, peak))
        failures.cut = peak / schedule.peak if schedule.peak else 1.0
        if not self.snapshots.at_start:
            failures.telling_level = level - (level - min(self._progress.best, level)) / 2
        if level < math.inf or not sudden:
            failures.cut = failures.cut if self._on_probation() else 1.0
        return self._go_back(cause)

    def _on_probation(self) -> bool:
        return self._failures.telling_level < math.inf

    def _judge_rollback(self) -> None:
        """If good weights are as bad at a lower rate, it is the data that has changed."""
        level, failures = median(self._progress.block), self._failures
        if level > failures.telling_level:
            self._schedule.peak *= failures.forgive()
            self._progress.accept(level)
            self._watch.reset()
            self._first_window = self._best_validation = math.inf
        failures.cut, failures.telling_level = 1.0, math.inf

    def _go_back(self, cause: str) -> None:
        losses, schedule = self._losses(), self._schedule
        if not self.snapshots.at_start:
            self._progress.resume()
            self._watch.forget_rise()
            self._validated = []
            return self._roll_back(cause, "the last good weights, at", losses=losses)
        phase = self.phase
        self._begin_training(schedule.peak, [])
        if phase == "warmup":
            schedule.warm_up(schedule.peak, self._steps, 0)
            self.phase = phase
        return self._roll_back(cause, "the first weights, at", losses=losses)

    def _roll_back(
        self, cause: str, where: str, *, spare: bool = False, losses: list[float] | None = None
    ) -> None:
        self.snapshots.restore(spare=spare)
        self._apply(self._planned_rate())  # last, as a restore callback may bring an old rate back
        lr = max(self._schedule.peak if self.phase != "anneal" else 0.0, self._planned_rate())
        reason = f"{cause}; back to {where}{'' if spare else f' a rate of {lr:.3g}'}"
        self._report("rollback", reason, losses or self._losses(), lr)

    def _stop(self, cause: str, *, restore: bool = False, keep: bool = False) -> None:
        """With `keep`, the validation that is due decides between these weights and the best."""
        progress, searching = self._progress, self.phase == "search"
        if not keep and (restore or self._best_validation < math.inf):
            self._restore_best()
            cause += "; the best weights are back"
        if self._on_loss and not searching:
            learnt = progress.blocks < settings.RECENT or progress.has_learnt(self._block_size)
            if not learnt or (restore and self.snapshots.at_start):
                cause += "; nothing was learnt: the loss is no lower than at the start"
        self.steer()
        self._report("stop", cause, self._losses(), self.lr)
        self.phase, self._improvement_due = "done", self._steps * keep

    def _restore_best(self) -> None:
        self.snapshots.restore(spare=self.snapshots.spare == "best")
        self._apply(self._set_rate)

    def _losses(self) -> list[float]:
        return self._search.losses if self.phase == "search" else self._progress.block

    def _report(self, kind: Any, reason: str, losses: list[float], lr: float) -> None:
        trend = fit(np.array(losses) * self.sign)
        self.events.append(Event(kind, self._deciding, lr, trend, reason))
        announce(self.events[-1])

    def _state(self) -> State:
        return {"options": self.options.as_dict(), **super()._state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        options = PilotOptions.among(state["options"])
        return together(lambda: self._configure(options), super()._prepare(state))
