"""The rate as a function of the step: up a ramp, level, and down another."""

from typing import ClassVar

from fastslope._control.autopilot.settings import power_of_two
from fastslope._core import checks
from fastslope._core.state import Saveable, value

_STAIRS = 64  # the fewest of which a long ramp is made


class Schedule(Saveable):
    """`step` counts the steps made. A ramp is made of stairs, as setting a rate takes time."""

    _saved: ClassVar = {
        "peak": value("peak", checks.real, 0),
        "ramp_from": value("_from", checks.integer),
        "ramp_to": value("ramp_end", checks.integer),
        "first_share": value("_first", checks.real, 0, 1),
        "last_share": value("last_share", checks.real, 0, 1),
    }

    def __init__(self) -> None:
        self.warm_up(1.0, 0, 0)

    def warm_up(self, peak: float, step: int, length: int) -> None:
        self.peak, self._from, self.ramp_end = peak, step, step + length
        self._first, self.last_share = 0.0, 1.0

    def anneal(self, step: int, length: int, factor: float) -> None:
        """From wherever the rate is."""
        self.peak, self._from, self.ramp_end = self.rate(step), step, step + length
        self._first, self.last_share = 1.0, factor

    def rate(self, step: int) -> float:
        if step >= self.ramp_end:
            return self.peak * self.last_share
        along = (self.next_change(step) - self._from) / (self.ramp_end - self._from)
        return self.peak * (self._first * (1 - along) + self.last_share * along)

    def next_change(self, step: int) -> float:
        if step >= self.ramp_end:
            return float("inf")
        stair = power_of_two((self.ramp_end - self._from) / _STAIRS)
        return min(step - step % stair + stair, self.ramp_end)
