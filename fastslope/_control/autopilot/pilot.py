"""Finds a rate, schedules it, rolls back and stops, with nothing to tune."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

from fastslope._control.autopilot import decider
from fastslope._control.autopilot.rate import RateCurve
from fastslope._control.autopilot.readback import Readback
from fastslope._control.autopilot.run import Run
from fastslope._control.autopilot.settings import BLOCK, LARGEST, UNREAD, PilotOptions
from fastslope._control.autopilot.snapshots import Snapshots
from fastslope._control.autopilot.watch import Watch
from fastslope._control.divergence import DivergenceDetector
from fastslope._control.events import Event
from fastslope._control.rates import Rates
from fastslope._core import checks, interop
from fastslope._core.atomic import uninterrupted
from fastslope._core.checks import HOST_SCALARS
from fastslope._core.distributed import AllReduce, Ranks
from fastslope._core.state import Commit, State, Stateful, part, together


class Autopilot(Stateful):
    """Drives `optimizer.lr` from the losses: it searches for a rate, trains, anneals and stops.

    Create it when the weights are the ones to start from, and call `step(loss)` after each
    `optimizer.step`. Any rate will do to begin with. A run that diverges is rolled back.

    Args:
        optimizer: A fastslope optimizer or, with `save` and `restore`, any object with an `lr`
            or a torch optimizer.
        lr: The first rate, if there is no optimizer. Read the current one from `pilot.lr`.
        steps: The budget, which every call of `step` counts against. Without one, the plateau
            test decides when to anneal and when to stop.
        restarts: How often the search may start over from the first weights. With 0 the given
            rate is trusted.
        patience: The plateau test's window. By default it is 2,000 losses and grows with the
            run, or it is 10 validations.
        factor: What a plateau multiplies the rate by.
        min_lr: The lowest rate. The default is a thousandth of the highest that has worked.
        warmup: How many first steps, or validations, leave the rate to you.
        probability, quantile_discard, min_improvement, mode: As in `PlateauScheduler`.
        monitor: "validation" lets the values given to `validate` lower the rate, stop the run and
            choose the final weights.
        detector: A `DivergenceDetector` whose options to use.
        save: Returns the state of whatever else a rollback must undo. The result is copied.
        restore: Takes such a state back.
        all_reduce: Returns the sum of a float over all ranks, so that they decide alike.

    >>> import numpy as np
    >>> from fastslope import SGD
    >>> x = np.ones(1)
    >>> optimizer = SGD(x, lr=1e-3)
    >>> pilot = Autopilot(optimizer, steps=200)
    >>> while not pilot.done:
    ...     loss = x[0] ** 2 / 2
    ...     applied = optimizer.step(x.copy())
    ...     event = pilot.step(loss)
    >>> bool(loss < 1e-9)
    True
    """

    __slots__ = ("_calm", "_calm_limit", "_given", "_high", "_low", "_ranks", "_run", "_unread")
    _saved: ClassVar = {"unread": part("_unread"), "run": part("_run")}

    def __init__(
        self,
        optimizer: Any = None,
        *,
        lr: float | None = None,
        steps: int | None = PilotOptions.steps,
        restarts: int = PilotOptions.restarts,
        patience: int | None = PilotOptions.patience,
        factor: float = PilotOptions.factor,
        min_lr: float | None = PilotOptions.min_lr,
        probability: float = PilotOptions.probability,
        quantile_discard: float = PilotOptions.quantile_discard,
        min_improvement: float = PilotOptions.min_improvement,
        warmup: int = PilotOptions.warmup,
        mode: str = PilotOptions.mode,
        monitor: str = PilotOptions.monitor,
        detector: DivergenceDetector | None = None,
        save: Callable[[], Any] | None = None,
        restore: Callable[[Any], Any] | None = None,
        all_reduce: AllReduce | None = None,
    ) -> None:
        options = PilotOptions.among(locals())
        if (optimizer is None) == (lr is None):
            raise TypeError("give either an optimizer or lr=")
        if optimizer is None:
            optimizer = SimpleNamespace(lr=checks.real("lr", lr, 0, ends="()"))
        if not (hasattr(optimizer, "lr") or hasattr(optimizer, "param_groups")):
            kind = type(optimizer).__name__
            raise TypeError(f"optimizer must have an lr attribute; a {kind} has none")
        if not isinstance(detector, DivergenceDetector | None):
            raise TypeError(f"detector must be a DivergenceDetector, got {type(detector).__name__}")
        watch = Watch(**detector._arguments()) if detector else Watch(window=2 * BLOCK)
        self._assemble(optimizer, save, restore, all_reduce, options, watch)
        lr = checks.real("optimizer.lr", self.optimizer.lr, 0)
        if lr < (options.min_lr or 0) and not options.warmup:
            raise ValueError(f"min_lr must be at most optimizer.lr, {lr:g}, got {options.min_lr:g}")
        decider.start(self._run)

    def _assemble(
        self,
        optimizer: Any,
        save: Any,
        restore: Any,
        all_reduce: AllReduce | None,
        options: PilotOptions | None = None,
        watch: Watch | None = None,
    ) -> None:
        """Reads no rate and calls no callback: while unpickling, their owners may be half built."""
        self._given = dict(optimizer=optimizer, save=save, restore=restore, all_reduce=all_reduce)
        if hasattr(optimizer, "param_groups") and not hasattr(optimizer, "lr"):
            optimizer = Rates(optimizer)
        self._ranks = None if all_reduce is None else Ranks(all_reduce)
        snapshots = Snapshots(optimizer, save, restore)
        self._run = Run(
            RateCurve(optimizer), options or PilotOptions(), watch or Watch(), snapshots
        )
        self._unread = Readback()
        # Most losses decide nothing, so up to `_calm_limit` within two bounds are only collected.
        self._calm: list[float] = []
        self._calm_limit, self._low, self._high = 0, 0.0, 0.0

    @property
    def phase(self) -> str:
        """One of "warmup" (the rate is yours), "search", "train", "anneal" and "done"."""
        return self._run.phase

    @property
    def done(self) -> bool:
        """Whether there has been a stop."""
        return self._run.phase == "done"

    @property
    def suspect(self) -> bool:
        """Whether the loss has just risen, so that the weights may yet be rolled back."""
        return bool(self._run.watch.rise) and not self.done

    @property
    def events(self) -> list[Event]:
        """All decisions so far."""
        return self._run.events

    @property
    def optimizer(self) -> Any:
        return self._run.rate.optimizer

    @property
    def lr(self) -> float:
        """The rate for the next step."""
        return self._run.rate.current

    def step(self, loss: Any) -> Event | None:
        """Takes the training loss. Losses on a GPU are read, and acted on, 32 at a time."""
        if type(loss) is float:
            calm = self._calm
            if self._low <= loss <= self._high and len(calm) < self._calm_limit:
                calm.append(loss)
                return None
        elif type(loss) in HOST_SCALARS:
            return Autopilot.step(self, float(loss))
        elif not interop.on_gpu(loss):
            return Autopilot.step(self, checks.number("loss", loss))
        return self._take(loss)

    @uninterrupted
    def _take(self, loss: Any) -> Event | None:
        run, unread = self._caught_up(), self._unread
        known = len(run.events)
        if run.phase == "done":
            return None
        if type(loss) is float and self._ranks is None and not unread.count:
            decider.take(run, [loss])
            self._calm_limit, bound = decider.headroom(run)
            self._low, self._high = (-LARGEST, bound) if run.sign > 0 else (-bound, LARGEST)
        elif unread.push(loss) and unread.count < min(decider.steps_until_due(run), UNREAD):
            run.steer(unread.count)
        else:
            self.poll()
        return self._latest(known)

    @uninterrupted
    def poll(self) -> list[Event]:
        """Acts now on losses that are waiting on a GPU, and returns the events that follow."""
        run, known, losses = self._caught_up(), len(self.events), self._unread.pop_all()
        if losses:
            decider.take(
                run, losses if self._ranks is None else list(map(self._ranks.mean, losses))
            )
        return self.events[known:]

    @uninterrupted
    def validate(self, loss: Any) -> Event | None:
        """Takes the validation loss of the current weights; needs `monitor="validation"`."""
        if self._run.options.monitor != "validation":
            raise ValueError("validate needs an Autopilot made with monitor='validation'")
        loss, known = checks.number("loss", loss), len(self.events)
        if all(event.kind == "drop" for event in self.poll()):  # or those weights are gone
            decider.validate(self._run, loss if self._ranks is None else self._ranks.mean(loss))
        return self._latest(known)

    @uninterrupted
    def finish(self, steps: int = 0) -> Event | None:
        """Anneals over that many further steps and stops; with 0 it stops now.

        Under `monitor="validation"` the best weights are back at the end.
        """
        steps, known = checks.integer("steps", steps), len(self.events)
        self.poll()
        decider.finish(self._run, steps)
        return self._latest(known)

    def _latest(self, known: int) -> Event | None:
        events = self._run.events
        return events[-1] if len(events) > known else None

    def _caught_up(self) -> Run:
        calm, self._calm, self._calm_limit = self._calm, [], 0
        if calm:
            decider.take_calm(self._run, calm)
        return self._run

    def _state(self) -> State:
        uninterrupted(self._caught_up)()
        pickling = self._run.snapshots.pickling  # the optimizer then brings its own rate
        return {"lr": None if pickling else float(self.optimizer.lr), **super()._state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        lr = None if state["lr"] is None else checks.real("state's lr", state["lr"], 0)

        def commit() -> None:
            self._calm, self._calm_limit = [], 0
            if lr is not None:
                self.optimizer.lr = lr

        return together(super()._prepare(state), commit)

    def _arguments(self) -> dict[str, Any]:
        return dict(self._given)

    def _pickled_state(self) -> State:
        snapshots = self._run.snapshots
        try:
            snapshots.pickling = True
            return self.state_dict()
        finally:
            snapshots.pickling = False

    def _rebuild(self, state: State, **arguments: Any) -> None:
        self._assemble(**arguments)
        self.load_state_dict(state)

    def __repr__(self) -> str:
        options = self._run.options.as_dict().items()
        listed = ", ".join(f"{name}={value!r}" for name, value in options)
        return f"{type(self).__name__}({self.optimizer!r}, {listed})"
