"""Applies Autopilot's rules: the one place that decides on the rate and the weights."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fastslope._control.autopilot import settings
from fastslope._control.autopilot.failures import Failures
from fastslope._control.autopilot.progress import Progress
from fastslope._control.autopilot.rate import Rate
from fastslope._control.autopilot.search import Search
from fastslope._control.autopilot.settings import PilotOptions
from fastslope._control.autopilot.snapshots import Snapshots
from fastslope._control.autopilot.validation import Validation
from fastslope._control.autopilot.watch import Watch
from fastslope._control.events import Event, announce, event_state, saved_event
from fastslope._control.levels import floats, median
from fastslope._control.plateau import after_plateau
from fastslope._core import checks
from fastslope._core.state import Commit, Saveable, State, part, together, value
from fastslope._stats.series import fit
from fastslope._stats.trend import Trend

LARGEST = 1e300  # above which a loss counts as infinite, so that sums stay finite
_NEVER = 2**53
_REPORTED = 128  # the latest losses, whose trend goes with an event


class Decider(Saveable):
    """The rules see the loss, or minus a score that should rise."""

    _saved: ClassVar = {
        "phase": value("phase", checks.choice, ("warmup", "search", "train", "anneal", "done")),
        "steps": value("_steps", checks.integer),
        "deadline": value("_deadline", checks.integer),
        "began": value("_began", checks.integer),
        "restarts": value("_restarts", checks.integer),
        "searched": value("_searched", checks.flag),
        "may_retry": value("_may_retry", checks.flag),
        "drops": value("_drops", checks.integer),
        "latest": floats("_latest", _REPORTED),
        "events": value(
            "events",
            lambda _, saved: list(map(saved_event, saved)),
            plain=lambda events: list(map(event_state, events)),
        ),
        "rate": part("_rate"),
        "search": part("_search"),
        "progress": part("_progress"),
        "failures": part("_failures"),
        "validation": part("_validation"),
        "detector": part("watch"),
        "snapshots": part("snapshots"),
    }

    def __init__(
        self, optimizer: Any, options: PilotOptions, watch: Watch, snapshots: Snapshots
    ) -> None:
        self.optimizer, self.watch, self.snapshots = optimizer, watch, snapshots
        self._rate, self._search, self._progress = Rate(optimizer), Search(), Progress()
        self._failures, self._validation = Failures(), Validation()
        self._configure(options)
        self.phase = "warmup"
        self.events: list[Event] = []
        self._latest: list[float] = []
        self._steps = self._restarts = self._drops = 0
        self._deadline = options.steps or _NEVER
        self._began = 0  # the step at which training last set out from the first weights
        self._deciding = 0  # the step whose loss is being judged, which on a GPU is in the past
        self._searched = self._may_retry = False

    def _configure(self, options: PilotOptions) -> None:
        self.options, self._on_loss = options, options.monitor == "loss"
        self.sign = -1.0 if self._on_loss and options.mode == "max" else 1.0
        patience = (self._on_loss and options.patience) or settings.PATIENCE["loss"]
        self._horizon = options.steps or int(settings.HORIZON * patience)
        self._block_size = settings.power_of_two(self._horizon / settings.BLOCKS)
        self._rate.min_lr = options.min_lr

    @property
    def lr(self) -> float:
        """Under a torch scheduler, `optimizer.lr` is only the peak of its curve."""
        return float(getattr(self.optimizer, "applied_lr", self.optimizer.lr))

    def start(self) -> None:
        self.snapshots.capture_start()
        self._rate.follow()
        self._rate.raise_floor(settings.SEARCH_DEPTH)
        if self._rate.peak and not self.options.warmup:
            self._take_over()
        self.steer()

    def steer(self, unread: int = 0) -> None:
        """Gives the optimizer its rate for the next step."""
        if self.phase != "warmup":
            self._rate.steer(self._steps + unread)

    def steps_until_due(self) -> int:
        """No loss may be unread after that many more steps."""
        size, searching = self._block_size, self.phase == "search"
        interval = min(self._failures.snapshot_interval(self._steps) or size, size)
        trial = self._search.length - len(self._search.losses) if searching else size
        return min(interval - self._steps % interval, self._deadline - self._steps, trial)

    def headroom(self) -> tuple[int, float]:
        """How many of the next losses can go to `take_calm`, and how high they may be."""
        if self.phase == "done" or self._failures.nonfinite or self._failures.on_probation:
            return 0, 0.0
        count, threshold = self.watch.headroom()
        if self.phase == "search":
            count, threshold = _NEVER * bool(self._search.losses), self._search.limit
        due = min(self.steps_until_due(), self._rate.next_change(self._steps) - self._steps)
        return min(count, int(due) - 1), min(threshold, LARGEST)

    def take_calm(self, losses: list[float]) -> None:
        self._steps += len(losses)
        self._latest = (self._latest + losses)[-_REPORTED:]
        losses = losses if self.sign > 0 else [-loss for loss in losses]
        if self.phase == "search":
            self._search.losses += losses
        else:
            self._progress.take(losses)
            self.watch.take_calm(losses)

    def take(self, losses: list[float]) -> None:
        """Takes losses whose updates have all been made."""
        first, known = self._steps + 1, len(self.events)
        self._steps += len(losses)
        for self._deciding, loss in enumerate(losses, first):
            self._on_loss_read(loss)
            if len(self.events) > known:
                break  # the other losses are of weights that are gone
        self._deciding = self._steps
        if self._steps % self._block_size == 0 and self._steps < self._deadline:
            self._on_block()
        if len(self.events) == known:
            self._guard_against_bad_batches()
        if self._steps >= self._deadline and self.phase != "done":
            self._stop("the budget is spent", defer=self._validation.promising_step == self._steps)
        self.steer()

    def validate(self, loss: float) -> None:
        validation, self._deciding = self._validation, self._steps
        score = loss if self.options.mode == "min" else -loss
        if self.phase == "done":
            self._settle_deferred(keep=score <= validation.best)
            return
        if validation.take(score, self._steps, self._window()):
            self.snapshots.capture("best")
            if not self._needs_first_weights():
                self._trust_spare()
        if not self._steps and validation.count == max(self.options.warmup, 2):
            self._rate.follow()  # a loop that never calls `step` cannot be searched
            self._rate.warm_up(self._rate.peak, 0, 0)
            self.phase = "train"
        if not math.isfinite(loss):
            self._on_failure(f"the validation loss is {loss}")
        elif self.phase in ("warmup", "search"):
            validation.window.clear()
        elif len(validation.window) == self._window():
            self._test_for_plateau(validation.window, "validation loss", 1)
        self.steer()

    def finish(self, steps: int) -> None:
        self._deciding, trial = self._steps, self._search.losses
        if self.phase == "done":
            self._settle_deferred(keep=False)
        elif not steps:
            spoilt = bool(self.watch.rise) or (len(trial) > 1 and trial[-1] > trial[0])
            self._stop("it was told to finish", restore=spoilt)
        else:
            self._deadline = min(self._deadline, self._steps + steps)
            if self.phase == "search":
                self._end_search("it was told to finish")
            else:
                self._anneal_to_deadline()
            self.steer()

    # Each loss, and each block of them.

    def _on_loss_read(self, loss: float) -> None:
        self._latest = [*self._latest[1 - _REPORTED :], loss]
        failures, progress, signed = self._failures, self._progress, loss * self.sign
        failures.nonfinite = 0 if abs(loss) <= LARGEST else failures.nonfinite + 1
        if failures.nonfinite:
            self._on_nonfinite(f"the loss is {loss}")
        elif self.phase == "search":
            self._on_trial_loss(signed)
        else:
            progress.take([signed])
            if self.watch.step(signed):
                cause = f"the loss has gone to {loss:.4g} and is not coming back"
                self._on_failure(cause, median(self.watch.rise or [signed]))
            elif failures.on_probation and len(progress.block) == settings.PROBATION:
                self._judge_rollback(median(progress.block))

    def _on_block(self) -> None:
        if self.phase == "warmup" and self._warmup_is_over():
            self._take_over()
        progress, size, trained = self._progress, self._block_size, self._steps - self._began
        idle = self.phase in ("search", "done") or self._failures.on_probation
        if idle or 2 * len(progress.block) < size:
            return
        progress.close_block(self._window() * self._on_loss)
        young = trained < settings.YOUTH * self._horizon
        if self._may_retry and progress.blocks >= settings.RECENT and progress.has_learnt(size):
            self._may_retry = False
        if self.options.restarts and self.phase != "warmup" and progress.has_relapsed(size):
            cause = f"the loss has risen to {progress.level * self.sign:.4g} and stays there"
            self._on_failure(cause, progress.level)
        elif self._may_retry and not young:
            self._may_retry = False
            if not progress.has_learnt(size, settings.BENEFIT_OF_DOUBT):
                self._restarts += 1
                self._rate.cut(settings.LARGEST_CUT)
                self._go_back("the loss has not fallen at this rate")
        else:
            if self._on_loss and not self._needs_first_weights():
                self._review_snapshots(young)
            self._review_rate(trained)

    def _review_snapshots(self, young: bool) -> None:
        """A candidate is trusted when the block after it is as low as any before."""
        progress, snapshots = self._progress, self.snapshots
        interval = settings.power_of_two(progress.blocks, settings.SNAPSHOT_BLOCKS)
        if snapshots.spare != "candidate" and progress.blocks % interval:
            return
        worse_than_start = young and snapshots.at_start and progress.levels[-1] > progress.start
        if worse_than_start or self.watch.rise or not progress.is_near_best():
            snapshots.spare = "nothing"
        elif snapshots.spare == "candidate":
            self._trust_spare()
        else:
            snapshots.capture()

    def _review_rate(self, trained: int) -> None:
        if self._deadline < _NEVER:
            held = trained >= settings.HOLD_SHARE * (self._deadline - self._began)
            if held and self.phase == "train":
                self._anneal_to_deadline()
        elif self._on_loss and self.phase != "warmup":
            progress, size, window = self._progress, self._block_size, self._window()
            level_blocks = min(len(progress.levels), (self._steps - self._rate.ramp_end) // size)
            if level_blocks >= window and progress.blocks % (window // settings.TESTS or 1) == 0:
                self._test_for_plateau(progress.levels[-window:], "loss", size)

    def _needs_first_weights(self) -> bool:
        to_search = self.phase == "warmup" and self._restarts < self.options.restarts
        return to_search or self.phase == "search" or self._may_retry

    def _trust_spare(self) -> None:
        self.snapshots.trust_spare()
        self._rate.raise_floor(settings.DEPTH)

    # The search.

    def _warmup_is_over(self) -> bool:
        """It lasts for as long as the user says, or goes on raising the rate."""
        seen = self._steps if self._on_loss else self._validation.count
        rising = self._rate.follow() > 0 and 2 * self._steps < self._horizon
        return (seen >= self.options.warmup and not rising) or 2 * self._steps >= self._deadline

    def _take_over(self) -> None:
        rate, search = self._rate, self._search
        rate.raise_floor(settings.SEARCH_DEPTH)
        search.begin(rate.at(self._steps), self._steps_left())
        if rate.peak and self._needs_first_weights() and search.affords(settings.TRIALS[0]):
            self.phase = "search"
            self._begin_trial("the warm-up is over")
        elif self._steps:
            self.phase = "train"
        else:
            self._begin_training([])

    def _on_trial_loss(self, loss: float) -> None:
        search, rate = self._search, self._rate
        search.losses.append(loss)
        if len(search.losses) == 1 and rate.follow():  # the user is still ramping it by hand
            rate.warm_up(self.optimizer.lr, self._steps, 0)
            self.phase, search.losses = "warmup", []
        elif search.is_over():
            self._end_trial(f"threw the loss to {loss * self.sign:.4g}")

    def _end_trial(self, failure: str) -> None:
        lr, score = self._search.rate, self._search.record() * self.sign
        outcome = f"reached a loss of {score:.4g}" if math.isfinite(score) else failure
        cause, self._failures.nonfinite = f"a trial at a rate of {lr:.3g} {outcome}", 0
        if self._may_restart_twice() and self._search.advance(self._rate.floor):
            self._begin_trial(cause)
        else:
            self._end_search(cause)

    def _may_restart_twice(self) -> bool:
        """Once for another trial, and once to train."""
        return self._restarts + 2 <= self.options.restarts

    def _begin_trial(self, cause: str) -> None:
        search = self._search
        search.losses, warmup = [], math.ceil(search.length * settings.TRIAL_WARMUP)
        self._rate.warm_up(search.rate, self._steps, warmup)
        if self._steps:
            self._restarts += 1
            self._roll_back(cause, "the first weights, to try")

    def _end_search(self, cause: str) -> None:
        search = self._search
        self._may_retry = self._on_loss and self._may_restart_twice()
        self._restarts, self._searched, search.losses = self._restarts + 1, True, []
        self._rate.peak = max(search.choice(), self._rate.floor)
        self._begin_training(search.first_losses)
        self._roll_back(cause, "the first weights, to train at")

    # The schedule.

    def _steps_left(self) -> int:
        return self._horizon if self._deadline == _NEVER else self._deadline - self._steps

    def _begin_training(self, first_losses: list[float]) -> None:
        """From the first weights. With no budget, a rate that the user chose is not ramped."""
        ramped = self._searched or self._deadline < _NEVER
        warmup = int(self._steps_left() * settings.WARMUP_SHARE * ramped)
        self._rate.warm_up(self._rate.peak, self._steps, warmup)
        self._progress.begin(first_losses, warmup)
        self.watch.reset()
        self.phase, self._began, self._drops = "train", self._steps, 0

    def _anneal_to_deadline(self) -> None:
        self._rate.follow()
        self._rate.anneal(self._steps, self._deadline - self._steps, settings.DEPTH)
        self.phase = "anneal"
        self._report_drop("the end is in sight", self._deadline)

    def _window(self) -> int:
        """Of the plateau test, in blocks or validations.

        By default it grows with the run. It is shorter after a drop, which gains most at once.
        """
        patience = self.options.patience or settings.PATIENCE[self.options.monitor]
        if self._on_loss and not self.options.patience:
            grown = min((self._steps - self._began) * settings.WINDOW_SHARE, settings.MOST_PATIENCE)
            patience = int(max(patience, grown) * (settings.WINDOW_SHARE if self._drops else 1))
        return max(patience // self._block_size, 3) if self._on_loss else patience

    def _test_for_plateau(self, window: list[float], subject: str, size: int) -> None:
        if not self._progress.is_plateau(window, self.options):
            return
        rate, factor, span = self._rate, self.options.factor, len(window) * size
        cause = f"the {subject} has not improved over its last {span:,} values"
        sign = 1 if self.options.mode == "min" else -1
        trend = fit(np.array(window) * sign, x=np.arange(0, span, size))
        rate.follow()
        rate.raise_floor(settings.DEPTH)
        lr = rate.at(self._steps)
        if not lr or after_plateau(lr, factor, rate.floor)[1]:
            self._stop(f"{cause}, and the rate is at its lowest", trend=trend)
        elif self._on_loss:
            first = int((self._steps - self._began) * settings.FIRST_DROP_SHARE * (not self._drops))
            self.phase, self._drops = "anneal", self._drops + 1
            rate.anneal(self._steps, max(first, self._window() * size), factor)
            self._report_drop(cause, rate.ramp_end, trend)
        else:
            rate.peak *= factor
            window.clear()
            self._report_drop(cause, self._steps, trend)

    def _report_drop(self, cause: str, end: int, trend: Trend | None = None) -> None:
        lr, self._may_retry = self._rate.at(end), False
        when = f" by step {end:,}" if end > self._steps else ""
        self._report("drop", f"{cause}; the rate falls to {lr:.3g}{when}", lr, trend)

    # Failures, and the end.

    def _on_nonfinite(self, cause: str) -> None:
        """Out of a calm run it may be a bad batch's doing. The first still halves the rate."""
        failures, progress, searching = self._failures, self._progress, self.phase == "search"
        skipped = getattr(self.optimizer, "skip_nonfinite", False)
        explicable = failures.nonfinite <= settings.BAD_IN_A_ROW * (1 + skipped)
        if skipped and explicable:
            return
        settled = progress.blocks * self._block_size + len(progress.block) >= settings.SUDDEN_AFTER
        calm = not self.watch.rise and (settled or failures.bad_batches > 0)
        sudden = explicable and (self._search.is_calm() if searching else calm)
        failures.bad_batches += sudden
        if not sudden or (failures.bad_batches == 1 and not searching):
            self._on_failure(cause, sudden=sudden)
            return
        self._rate.follow()
        self._rate.peak *= failures.forgive() if failures.nonfinite == 1 else 1
        cause += ", as if from a bad batch"
        if self.snapshots.spare == "candidate":
            self._roll_back(cause, "recent weights, at", spare=True)
        elif not searching:
            self._go_back(cause)
        elif self._may_restart_twice():
            self._begin_trial(cause)
        else:
            self._end_search(cause)

    def _guard_against_bad_batches(self) -> None:
        interval, snapshots = self._failures.snapshot_interval(self._steps), self.snapshots
        due = interval and self._steps % interval == 0 and not self.watch.rise
        if due and snapshots.weights_are_finite():
            if snapshots.spare == "best":
                self._validation.best = math.inf
            snapshots.capture()

    def _on_failure(self, cause: str, level: float = math.inf, *, sudden: bool = False) -> None:
        """`level` is where a finite loss has risen to."""
        if self.phase == "search":
            self._end_trial(f"failed, as {cause}")
            return
        failures, rate, at_start = self._failures, self._rate, self.snapshots.at_start
        rate.follow()
        if self.phase == "warmup":
            failures.forgive()  # the user's ramp overwrites our cuts
        cut = failures.add(self._steps)
        if failures.count > settings.MOST_FAILURES:
            self._stop(f"{cause}, and ever lower rates have not helped", restore=True)
        elif rate.peak <= rate.floor * (1 + 1e-9) and not (
            sudden or self.options.warmup > self._steps
        ):
            self._stop(f"{cause}, and the rate is at its lowest", restore=True)
        else:
            unfounded = at_start and not (self._searched or sudden)
            cut = rate.cut(settings.LARGEST_CUT if unfounded else cut)
            if level < math.inf and not at_start:
                failures.telling_level = level / 2 + min(self._progress.best, level) / 2
            failures.cut = cut if sudden or failures.on_probation else 1.0
            self._go_back(cause)

    def _judge_rollback(self, level: float) -> None:
        """If good weights are as bad at a lower rate, it is the data that has changed."""
        failures = self._failures
        if level > failures.telling_level:
            self._rate.peak *= failures.forgive()
            self._progress.accept(level)
            self.watch.reset()
        failures.cut, failures.telling_level = 1.0, math.inf

    def _go_back(self, cause: str) -> None:
        self._validation.window.clear()
        if not self.snapshots.at_start:
            self._progress.resume()
            self.watch.forget_rise()
        elif self.phase == "warmup":
            self._progress.begin([], 0)
            self.watch.reset()
        else:
            self._begin_training([])
        self._roll_back(
            cause, f"the {'first' if self.snapshots.at_start else 'last good'} weights, at"
        )

    def _roll_back(self, cause: str, where: str, *, spare: bool = False) -> None:
        rate = self._rate
        self.snapshots.restore(spare=spare)
        rate.apply(self._steps)  # last, as a restore callback may bring an old rate back
        lr = max(rate.at(self._steps), rate.at(rate.ramp_end))
        self._report("rollback", f"{cause}; back to {where} a rate of {lr:.3g}", lr)
        self._latest = []

    def _stop(
        self, cause: str, *, restore: bool = False, defer: bool = False, trend: Trend | None = None
    ) -> None:
        """With `defer`, the validation that is due chooses between these weights and the best."""
        progress, judged = self._progress, self._progress.blocks >= settings.RECENT
        vain = (
            self.snapshots.at_start
            if restore
            else judged and not progress.has_learnt(self._block_size)
        )
        if restore or (self._validation.best < math.inf and not defer):
            self._restore_best()
            cause += "; the best weights are back"
        if vain:
            cause += "; nothing was learnt, as the loss is not clearly below its start"
        self.steer()
        self.phase, self._validation.promising_step = "done", self._steps * defer
        self._report("stop", cause, self.lr, trend)

    def _settle_deferred(self, keep: bool) -> None:
        if self._validation.promising_step and not keep:
            self._restore_best()
        self._validation.promising_step = 0

    def _restore_best(self) -> None:
        self._rate.follow()
        self.snapshots.restore(spare=self.snapshots.spare == "best")
        self._rate.apply(self._steps)

    def _report(self, kind: Any, reason: str, lr: float, trend: Trend | None = None) -> None:
        trend = trend or fit(np.array(self._latest))
        self.events.append(announce(Event(kind, self._deciding, lr, trend, reason)))

    def _state(self) -> State:
        return {"options": self.options.as_dict(), **super()._state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        options = PilotOptions.among(state["options"])
        return together(lambda: self._configure(options), super()._prepare(state))
