"""What past failures say of the next one. It lives outside the snapshots."""

import math
from typing import ClassVar

from fastslope._control.autopilot import settings
from fastslope._core import checks
from fastslope._core.state import Saveable, value


class Failures(Saveable):
    _saved: ClassVar = {
        "count": value("count", checks.integer),
        "last_step": value("_last_step", checks.integer),
        "cut": value("cut", checks.real, 1),
        "telling_level": value("telling_level", checks.number),
        "nonfinite": value("nonfinite", checks.real, 0),
        "last_nonfinite": value("_last_nonfinite", checks.integer),
        "bad_batches": value("bad_batches", checks.integer),
    }

    def __init__(self) -> None:
        self.count = 0  # with no calm stretch between them
        self._last_step = 0
        self.cut = 1.0  # what the last one divided the rate by, unless that has been given back
        self.telling_level = math.inf  # if good weights are above it now, the data has changed
        self.nonfinite = 0.0  # losses in a row
        self._last_nonfinite = 0  # step
        self.bad_batches = 0

    @property
    def on_probation(self) -> bool:
        """Whether the last rollback has yet to show if it helped."""
        return self.telling_level < math.inf

    def add(self, step: int) -> float:
        """What to divide the rate by: 2 in a healthy run, and more for each further failure."""
        self.count = 1 if step - self._last_step > settings.CALM_STEPS else self.count + 1
        self._last_step, self.telling_level = step, math.inf
        return min(2.0**self.count, settings.LARGEST_CUT)

    def add_nonfinite(self, step: int) -> float:
        """Restored weights give one finite loss at any rate, so a NaN after one counts half."""
        gap, self._last_nonfinite = max(step - self._last_nonfinite, 1), step
        self.nonfinite = self.nonfinite + 1 / gap if self.nonfinite and gap <= 2 else 1.0
        return self.nonfinite

    def forgive(self) -> float:
        """Returns the cut, which has not helped."""
        cut, self.cut, self.count = self.cut, 1.0, 0
        return cut

    def snapshot_interval(self, step: int) -> int:
        """Bad batches that keep coming must each cost little. It is 0 if there are none."""
        if not self.bad_batches:
            return 0
        gap = step / self.bad_batches
        return settings.power_of_two(gap * settings.BAD_BATCH_COST + 1, settings.SNAPSHOT_STEPS)
