"""The optimizer's rate as a function of the step: a peak, reached and left by ramps."""

import math
from typing import Any, ClassVar

from fastslope._control.autopilot.settings import NEVER, SEARCH_DEPTH, power_of_two
from fastslope._core import checks
from fastslope._core.state import Saveable, value

_STAIRS = 64  # the fewest of which a long ramp is made


class RateCurve(Saveable):
    """`step` counts the steps made. A ramp is made of stairs, as setting a rate takes time."""

    _saved: ClassVar = {
        "peak": value("peak", checks.real, 0),
        "floor": value("floor", checks.real, 0),
        "applied": value("_applied", checks.real, 0),
        "ramp_start": value("_ramp_start", checks.integer),
        "ramp_end": value("ramp_end", checks.integer),
        "first_share": value("_first_share", checks.real, 0, 1),
        "last_share": value("_last_share", checks.real, 0, 1),
    }

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.min_lr: float | None = None
        self.floor = 0.0  # for the peak
        self._applied = 1.0  # any other rate in the optimizer was set by the user
        self.warm_up(1.0, 0, 0)

    @property
    def current(self) -> float:
        """Under a torch scheduler, `optimizer.lr` is only the peak of its curve."""
        return float(getattr(self.optimizer, "applied_lr", self.optimizer.lr))

    @property
    def warming_up(self) -> bool:
        """Whether such a scheduler is still on its way to that peak."""
        return getattr(self.optimizer, "warming_up", False)

    def warm_up(self, peak: float, step: int, length: int) -> None:
        self.peak, self._ramp_start, self.ramp_end = peak, step, step + length
        self._first_share, self._last_share = 0.0, 1.0

    def anneal(self, step: int, length: int, factor: float) -> None:
        """From wherever the rate is."""
        self.warm_up(self.at(step), step, length)
        self._first_share, self._last_share = 1.0, factor

    def at(self, step: int) -> float:
        share = self._last_share
        if step < self.ramp_end:
            left = (self.ramp_end - self.next_change(step)) / (self.ramp_end - self._ramp_start)
            share += left * (self._first_share - share)
        return max(self.peak * share, self.min_lr or 0.0)

    def next_change(self, step: int) -> int:
        if step >= self.ramp_end:
            return NEVER
        stair = power_of_two((self.ramp_end - self._ramp_start) / _STAIRS)
        return min(step - step % stair + stair, self.ramp_end)

    def cut(self, divisor: float) -> float:
        """Returns the part of `divisor` that the floor allows."""
        divisor = max(min(divisor, self.peak / self.floor), 1.0) if self.floor else divisor
        self.peak /= divisor
        return divisor

    def raise_floor(self, depth: float) -> None:
        depth = depth if self.min_lr is None else SEARCH_DEPTH
        self.floor = max(self.floor, self.peak * depth, self.min_lr or 0.0)

    def steer(self, step: int) -> None:
        if self.at(step) != self._applied:
            self.follow()
            self.apply(step)

    def apply(self, step: int) -> None:
        self.optimizer.lr = self._applied = self.at(step)

    def follow(self) -> float:
        """Scales the schedule to a rate that the user has set, and returns the change."""
        lr, ours = checks.real("optimizer.lr", self.optimizer.lr, 0), self._applied
        if math.isclose(lr, ours, rel_tol=1e-6):  # the optimizer may hold it in float32
            return 0.0
        self.peak, self._applied = self.peak * lr / ours if ours else lr, lr
        if lr < ours:
            self.floor = max(self.floor * lr / ours, self.min_lr or 0.0)
        return lr - ours
