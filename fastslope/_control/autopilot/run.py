"""What Autopilot knows of a run, and the few things that it can do to one."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fastslope._control.autopilot import settings
from fastslope._control.autopilot.failures import Failures
from fastslope._control.autopilot.progress import Progress
from fastslope._control.autopilot.rate import RateCurve
from fastslope._control.autopilot.search import Search
from fastslope._control.autopilot.settings import NEVER, PilotOptions
from fastslope._control.autopilot.snapshots import Snapshots
from fastslope._control.autopilot.validation import Validation
from fastslope._control.autopilot.watch import Watch
from fastslope._control.events import Event, announce, event_state, saved_event
from fastslope._control.levels import floats
from fastslope._core import checks
from fastslope._core.state import Commit, Saveable, State, part, together, value
from fastslope._stats.series import fit
from fastslope._stats.trend import Trend

_REPORTED = 128  # the latest losses, whose trend goes with an event


class Run(Saveable):
    """The rules see the loss times `sign`, so lower is always better."""

    _saved: ClassVar = {
        "phase": value("phase", checks.choice, ("warmup", "search", "train", "anneal", "done")),
        "steps": value("steps", checks.integer),
        "deadline": value("deadline", checks.integer),
        "began": value("began", checks.integer),
        "restarts": value("restarts", checks.integer),
        "searched": value("searched", checks.flag),
        "drops": value("drops", checks.integer),
        "latest": floats("latest", _REPORTED),
        "events": value(
            "events",
            lambda _, saved: list(map(saved_event, saved)),
            plain=lambda events: list(map(event_state, events)),
        ),
        "rate": part("rate"),
        "search": part("search"),
        "progress": part("progress"),
        "failures": part("failures"),
        "validation": part("validation"),
        "detector": part("watch"),
        "snapshots": part("snapshots"),
    }

    def __init__(
        self, rate: RateCurve, options: PilotOptions, watch: Watch, snapshots: Snapshots
    ) -> None:
        self.rate, self.watch, self.snapshots = rate, watch, snapshots
        self.search, self.progress = Search(), Progress()
        self.failures, self.validation = Failures(), Validation()
        self._configure(options)
        self.phase, self.deadline = "warmup", options.steps or NEVER
        self.steps = self.restarts = self.drops = 0
        self.began = 0  # the step at which the search, and then the training, last set out
        self.late = 0  # steps made since the loss that is being judged, as on a GPU
        self.searched = False
        self.events: list[Event] = []
        self.latest: list[float] = []

    def _configure(self, options: PilotOptions) -> None:
        self.options, self.on_loss = options, options.monitor == "loss"
        self.sign = -1.0 if self.on_loss and options.mode == "max" else 1.0
        patience = (self.on_loss and options.patience) or settings.PATIENCE["loss"]
        self.horizon = options.steps or int(settings.HORIZON * patience)
        self.progress.size = settings.power_of_two(self.horizon / settings.BLOCKS)
        self.rate.min_lr = options.min_lr

    @property
    def trained(self) -> int:
        return self.steps - self.began

    @property
    def steps_left(self) -> int:
        return self.horizon if self.deadline == NEVER else self.deadline - self.steps

    @property
    def needs_first_weights(self) -> bool:
        to_search = self.phase == "warmup" and self.restarts < self.options.restarts
        return to_search or self.phase == "search"

    def remember(self, losses: list[float]) -> None:
        self.latest += losses
        del self.latest[:-_REPORTED]

    def steer(self, unread: int = 0) -> None:
        """Gives the optimizer its rate for the next step."""
        if self.phase != "warmup":
            self.rate.steer(self.steps + unread)

    def begin_training(self, first_losses: list[float], level: float = math.inf) -> None:
        """From weights that are warmed up and have that `level`, or else from the first ones.

        With no budget, a rate that the user chose is not ramped.
        """
        warm = level < math.inf
        ramped = not warm and (self.searched or self.deadline < NEVER)
        warmup = int(self.steps_left * settings.WARMUP_SHARE * ramped)
        self.rate.warm_up(self.rate.peak, self.steps, warmup)
        self.progress.begin(first_losses, warmup, level)
        self.watch.begin(self.progress.start if warm else -math.inf)
        self.phase, self.began, self.drops = "train", self.steps, 0

    def capture(self, kind: str = "candidate") -> None:
        self.snapshots.capture(kind)
        self.search.spare_rate = self.rate.peak

    def trust_spare(self) -> None:
        self.snapshots.trust_spare()
        self.rate.raise_floor(settings.DEPTH)

    def roll_back(self, reason: str, *, spare: bool = False) -> None:
        self.restore(spare)
        lr = max(self.rate.at(self.steps), self.rate.at(self.rate.ramp_end))
        self.report("rollback", f"{reason} a rate of {lr:.3g}")
        self.latest = []

    def restore(self, spare: bool) -> None:
        self.snapshots.restore(spare=spare)
        self.rate.apply(self.steps)  # last, as a restore callback may bring an old rate back

    def stop(self, cause: str, trend: Trend | None = None, *, failed: bool = False) -> None:
        """At a deadline, a validation that is due may yet find these weights to be the best."""
        progress, validation = self.progress, self.validation
        failed = failed or not self.snapshots.weights_are_finite()
        if failed or self.steps != self.deadline or self.steps != validation.promising_step:
            validation.promising_step = 0
        self.steer()
        if failed or (validation.best < math.inf and not validation.promising_step):
            self.restore(self.snapshots.spare == "best")
            cause += "; the best weights are back"
        flat = progress.blocks >= settings.RECENT and not progress.has_learnt()
        if self.snapshots.at_start if failed else flat:
            cause += "; nothing was learnt, as the loss is not clearly below its start"
        self.phase = "done"
        self.report("stop", cause, trend)

    def report(self, kind: Any, reason: str, trend: Trend | None = None) -> None:
        self.steer()
        lr, trend = self.rate.current, trend or fit(np.array(self.latest))
        self.events.append(announce(Event(kind, self.steps - self.late, lr, trend, reason)))

    def _state(self) -> State:
        return {"options": self.options.as_dict(), **super()._state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        options = PilotOptions.among(state["options"])
        return together(lambda: self._configure(options), super()._prepare(state))
