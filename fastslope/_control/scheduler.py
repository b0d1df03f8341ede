"""Lowers the learning rate when the loss stops falling."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastslope._control.events import Event, announce
from fastslope._control.options import PlateauOptions
from fastslope._control.plateau import DEFAULT_RANGE, Plateau, policy_of, window_design
from fastslope._core import checks, inputs
from fastslope._core.checks import HOST_SCALARS
from fastslope._core.devices import CPU, Array, device_named
from fastslope._core.distributed import AllReduce, Ranks
from fastslope._core.state import Commit, State, Stateful, require_same
from fastslope._stats.counts import count_steps_without_decrease
from fastslope._stats.line import negated
from fastslope._stats.rows import ON_CPU, shaped
from fastslope._stats.store import checked_state, empty_state
from fastslope._stats.trend import trend_of


class PlateauScheduler(Stateful):
    """Multiplies `lr` by `factor` when the last `patience` losses show no fall, and finally stops.

    A plateau needs `p_decreasing < probability` both with and without the largest losses: a spike
    fools the plain fit, and a fall at the window's start fools the trimmed one.

    Args:
        lr: The first learning rate.
        patience: The length of the window, which each drop empties.
        factor: What a drop multiplies the rate by.
        min_lr: A drop below this is a stop instead. The default, `lr / 1000`, allows three drops.
        probability: How sure of a fall the test must be to go on, between 0.5 and 1.
        quantile_discard: The share of the largest losses that the trimmed fit leaves out.
        min_improvement: The fall per window, relative to the mean loss, that does not yet count.
        warmup: How many first steps to ignore.
        mode: "max" for a score that should rise.
        device: "cuda" keeps the window, the decision and the rate on a GPU.
        all_reduce: Returns the sum of a float over all ranks, so that they decide alike.

    >>> scheduler = PlateauScheduler(0.1, patience=5)
    >>> [(event.kind, event.step) for event in scheduler.extend([1.0] * 30)]
    [('drop', 5), ('drop', 10), ('drop', 15), ('stop', 20)]
    """

    __slots__ = ("_device", "_direct", "_options", "_ranks", "_rate", "_step", "_test")
    _direct: bool
    _step: Any
    _test: Any

    def __init__(
        self,
        lr: float,
        *,
        patience: int = PlateauOptions.patience,
        factor: float = PlateauOptions.factor,
        min_lr: float | None = PlateauOptions.min_lr,
        probability: float = PlateauOptions.probability,
        quantile_discard: float = PlateauOptions.quantile_discard,
        min_improvement: float = PlateauOptions.min_improvement,
        warmup: int = PlateauOptions.warmup,
        mode: str = PlateauOptions.mode,
        device: Any = "cpu",
        all_reduce: AllReduce | None = None,
    ) -> None:
        lr = checks.real("lr", lr, 0, ends="()")
        min_lr = lr / DEFAULT_RANGE if min_lr is None else min_lr
        options = PlateauOptions.among(locals())
        if min_lr > lr:
            raise ValueError(f"min_lr must be at most lr, {lr:g}, got {min_lr:g}")
        self._device = device_named(device)
        self._ranks = None if all_reduce is None else Ranks(all_reduce)
        if self._ranks and self._device is not CPU:
            raise ValueError("all_reduce works on the host; on a GPU, reduce the loss before step")
        with self._device.active():
            self._attach(options.patience, self._device.xp.empty(1, np.float64))
        window = empty_state(window_design(options.patience))
        self._adopt(options, lr, {**window, "steps": 0, "done": False})

    def step(self, loss: Any) -> Event | None:
        """Takes a loss. On a GPU this never waits and returns None: see `poll`."""
        step = self._step
        if step is not None:
            if type(loss) is not float and type(loss) not in HOST_SCALARS:
                loss = inputs.scalar("loss", loss, CPU)
            if not step(loss):
                return None
        elif not self._step_otherwise(loss):
            return None
        return announce(self._event(self._test.decision()))

    def _step_otherwise(self, loss: Any) -> bool:
        if self._direct:
            self._step = step = self._test.bound("push")
            return step(inputs.scalar("loss", loss, CPU))
        if self._ranks is not None:
            return self._test.step(self._ranks.mean(checks.number("loss", loss)))
        value = inputs.scalar("loss", loss, self._device)
        with self._device.active(loss):
            return self._test.step(value)

    def extend(self, losses: Any) -> list[Event]:
        """Takes each of `losses` in turn, and returns the events."""
        values = inputs.on_device("losses", losses, self._device)
        if values.ndim != 1:
            raise ValueError(f"losses must have shape (steps,), got {values.shape}")
        if self._ranks is not None:
            values = np.array([self._ranks.mean(loss) for loss in values.tolist()])
        with self._device.active(losses):
            self._test.replay(values)
            return self.poll()

    def poll(self) -> list[Event]:
        """The events not yet returned. They wait here after steps on a GPU or in compiled code."""
        with self._device.active():
            return [announce(self._event(plateau)) for plateau in self._test.collect()]

    def reset(self) -> None:
        """Empties the window, as a drop does."""
        with self._device.active():
            self._test.restart()

    @property
    def lr(self) -> Any:
        """The current rate, which can also be set. On a GPU it is a live 0-d view of `rate`."""
        return self._rate.item() if self._direct else shaped(self._rate, ())

    @lr.setter
    def lr(self, lr: float) -> None:
        lr = checks.real("lr", lr, 0, ends="()")
        with self._device.active():
            self._rate.fill(lr)

    @property
    def rate(self) -> Array:
        """The one-element array that holds `lr`. An optimizer given it as `lr` follows it."""
        return self._rate

    @property
    def done(self) -> bool:
        """Whether there has been a stop."""
        return self._test.done()

    @property
    def steps_without_decrease(self) -> int:
        """`count_steps_without_decrease` of the losses in the window."""
        with self._device.active():
            values = self._test.values()[0]
            return int(count_steps_without_decrease(values, self._options.probability))

    @property
    def patience(self) -> int:
        return self._options.patience

    @property
    def factor(self) -> float:
        return self._options.factor

    @property
    def min_lr(self) -> float:
        return self._options.min_lr or 0.0

    def _event(self, plateau: Plateau) -> Event:
        falling = self._options.mode == "min"
        line = plateau.line if falling else negated(plateau.line)
        fields = ON_CPU.line_fields(line, plateau.origin)
        n, slope, stderr = int(line.n), fields[0], fields[3]
        trend = trend_of((n, self.patience - n, *fields))
        subject, verb = ("loss", "fall") if falling else ("score", "rise")
        least = self._options.min_improvement
        evidence = f"slope {slope:+.2g} ± {stderr:.2g} a step" if n > 2 else "too few finite values"
        outcome = (
            f"another drop would take the rate below {self.min_lr:.3g}"
            if plateau.stop
            else f"the rate drops to {plateau.lr:.3g}"
        )
        reason = (
            f"the {subject} shows no {verb}{f' of {100 * least:g}%' if least else ''} "
            f"over the last {self.patience:,} steps ({evidence}); {outcome}"
        )
        return Event("stop" if plateau.stop else "drop", plateau.step, plateau.lr, trend, reason)

    def _attach(self, patience: int, rate: Array) -> None:
        test = self._device.backend("_control.plateau").PlateauTest(self._device, patience, rate)
        self._step = None  # a direct scheduler binds it to the kernel on first use
        self._rate, self._test = rate, test
        self._direct = self._device is CPU and self._ranks is None

    def _adopt(self, options: PlateauOptions, lr: float, window: State) -> None:
        policy = policy_of(options)
        warmup_left = max(options.warmup - window["steps"], 0)
        with self._device.active():
            self._test._load({**window, "policy": policy, "warmup_left": warmup_left})
            self._rate.fill(lr)
        self._options = options

    def _state(self) -> State:
        with self._device.active():
            lr = self._device.to_host(self._rate).item()
            return {**self._options.as_dict(), "lr": lr, **self._test._state()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        require_same(state, patience=self.patience)
        options, lr = PlateauOptions.among(state), checks.real("lr", state["lr"], 0)
        window = checked_state(window_design(self.patience), state)
        window["steps"] = checks.integer("state's steps", state["steps"], window["count"])
        window["done"] = checks.flag("state's done", state["done"])
        if window["count"] and window["steps"] < options.warmup:
            raise ValueError("state is damaged: it holds losses from within its warm-up")
        return lambda: self._adopt(options, lr, window)

    def _arguments(self) -> dict[str, Any]:
        """`rate` goes as it is, so that an optimizer copied with it still follows it."""
        all_reduce = self._ranks and self._ranks.all_reduce
        place = {"device": self._device.name, "all_reduce": all_reduce}
        return {"patience": self.patience, "rate": self._rate, **place}

    def _rebuild(self, state: State, **arguments: Any) -> None:
        rate = arguments.pop("rate")
        PlateauScheduler.__init__(self, 1.0, **arguments)
        with self._device.active():  # CuPy unpickles onto whichever device is current
            self._attach(self.patience, self._device.xp.asarray(rate))
        self.load_state_dict(state)

    @property
    def _numba_type_(self) -> Any:
        if not self._direct:
            raise TypeError("a compiled function takes a scheduler on the CPU, with no all_reduce")
        return CPU.backend("_control.compiled").type_of(self)

    def _enter_compiled(self) -> tuple[int, Any]:
        return self._test.linked()

    def _keep_decision(self) -> None:
        """Of a compiled step, for `poll`."""
        self._test.keep_decision()

    def __copy__(self) -> "PlateauScheduler":
        twin, pickled = object.__new__(type(self)), self.__getstate__()
        pickled["arguments"]["rate"] = self._rate.copy()
        twin.__setstate__(pickled)
        return twin

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.as_dict().items())
        return f"{type(self).__name__}({float(self.lr)!r}, {options})"
