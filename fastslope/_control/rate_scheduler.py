"""The plateau scheduler, for rates that an optimizer holds and that others may change."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastslope._control.events import Event
from fastslope._control.plateau import Plateau, after_plateau
from fastslope._control.scheduler import PlateauScheduler
from fastslope._core import checks
from fastslope._core.state import Commit, State, converted


class RateScheduler(PlateauScheduler):
    """Its base only finds plateaus. What follows from one depends on `rates` as they are then.

    `min_lr` is the floor of the largest group, unless `floors` gives each group its own. The state
    is its base's, with lists for arrays, so that JSON and `torch.load` accept it.
    """

    __slots__ = ("_floor", "_stopped", "floors", "plain", "rates")
    _kind = "PlateauScheduler"
    rates: Any  # a Rates, from before the first loss

    def __init__(self, lr: float, *, min_lr: float | None = None, **options: Any) -> None:
        super().__init__(lr, min_lr=0.0, device="cpu", **options)
        self._floor = lr / 1000 if min_lr is None else checks.real("min_lr", min_lr, 0)
        if self._floor > lr:
            raise ValueError(f"min_lr must be at most lr, {lr:g}, got {self._floor:g}")
        self.floors: list[float] = []
        self._stopped = False
        self.plain = False  # whether `step` does all that `follow` would

    @property
    def done(self) -> bool:
        return self._stopped

    @property
    def min_lr(self) -> float:
        return self._floor

    def follow(self, loss: float, step: int) -> Event | None:
        """Takes loss number `step`."""
        rates = self.rates
        if self._stopped:
            return None
        if rates.watched:
            rates.check_held()
        if rates.warming_up and step >= self.patience:
            self.reset()
        self.plain = not (rates.watched or rates.schedulers)
        return self.step(loss)

    def _event(self, plateau: Plateau) -> Event:
        rates, peaks = self.rates, self.rates.peaks
        # A group that was added later gets the lowest floor.
        floors = [*self.floors, *[min(self.floors, default=0.0)] * len(peaks)][: len(peaks)]
        limits = [
            (lr, floor) for lr, floor in zip(peaks, floors, strict=True) if lr and self.floors
        ]
        limits = limits or [(max(peaks), self._floor)]
        stop = all(after_plateau(lr, self.factor, floor)[1] for lr, floor in limits)
        if not stop:
            rates.scale(self.factor, floors)
        self.lr = rates.lr or self.lr
        self._stopped, self.plain = stop, False
        return super()._event(plateau._replace(lr=rates.applied_lr, stop=stop))

    def _state(self) -> State:
        state = {**super()._state(), "min_lr": self._floor, "done": self._stopped}
        return converted(state, np.ndarray, np.ndarray.tolist)

    def _checked(self, state: Mapping[str, Any], prepare: Any = None) -> Commit:
        return super()._checked(converted(state, list, lambda rows: np.array(rows, float)))

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        floor = checks.real("state's min_lr", state["min_lr"], 0)
        stopped = checks.flag("state's done", state["done"])
        adopt = super()._prepare({**state, "min_lr": 0.0, "done": False})

        def commit() -> None:
            adopt()
            self._floor, self._stopped, self.plain = floor, stopped, False

        return commit
