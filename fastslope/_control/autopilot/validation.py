"""The validation losses, under `monitor="validation"`."""

import math
from typing import ClassVar

from fastslope._control.levels import floats
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope._core.state import Saveable, value


class Validation(Saveable):
    _saved: ClassVar = {
        "count": value("count", checks.integer),
        "window": floats("window", MAX_WINDOW),
        "best": value("best", checks.number),
        "last_step": value("_last_step", checks.integer),
        "promising_step": value("promising_step", checks.integer),
    }

    def __init__(self) -> None:
        self.count = self._last_step = 0
        self.window: list[float] = []
        self.best = math.inf
        self.promising_step = 0  # at which the next is due, if the last was the best

    def take(self, loss: float, step: int, patience: int) -> bool:
        """Whether it is the best so far."""
        is_best = math.isfinite(loss) and loss <= self.best
        self.count, self.best = self.count + 1, loss if is_best else self.best
        self.promising_step, self._last_step = (2 * step - self._last_step) * is_best, step
        self.window = [*self.window, loss][-patience:]
        return is_best
