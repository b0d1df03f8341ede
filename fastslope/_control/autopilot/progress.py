"""What the losses say of a run: whether it has learnt, relapsed or levelled off."""

import math
from typing import ClassVar

import numpy as np

from fastslope._control.autopilot import settings
from fastslope._control.autopilot.settings import PilotOptions
from fastslope._control.levels import floats, median, scatter, trimmed_mean
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope._core.state import Saveable, value
from fastslope._stats.series import fit

_NOISE_BLOCKS = 48  # from which the noise is measured
_MOST_FIRST_LOSSES = 64


class Progress(Saveable):
    """Every rule compares differences of losses, so their offset and scale change nothing."""

    _saved: ClassVar = {
        "block": floats("block", 2 * settings.BLOCK),
        "levels": floats("levels", MAX_WINDOW),
        "blocks": value("blocks", checks.integer),
        "first_losses": floats("_first_losses", 2 * _MOST_FIRST_LOSSES),
        "wanted": value("_wanted", checks.integer),
        "best": value("best", checks.number),
        "first_window": value("_first_window", checks.number),
    }

    def __init__(self) -> None:
        self.size = settings.BLOCK  # of a block
        self.begin([], 0)

    def begin(self, first_losses: list[float], warmup: int, level: float = math.inf) -> None:
        """The start is measured by those losses, and by the first of a warm-up of that length.

        A run that has a `level` already is past its start.
        """
        self._first_losses = list(first_losses)
        self._wanted = min(max(warmup // 4, 1), _MOST_FIRST_LOSSES) * (level == math.inf)
        self.best = level  # the lowest that the level has been
        self._first_window = math.inf  # the level of the plateau test's
        self.resume()

    def resume(self) -> None:
        """Forgets the latest losses, as earlier weights are back."""
        self.block: list[float] = []  # the one being filled
        self.levels: list[float] = []
        self.blocks = 0

    def take(self, losses: list[float]) -> None:
        self.block += losses
        if self._wanted:
            self._first_losses += losses[: self._wanted]
            self._wanted = max(self._wanted - len(losses), 0)

    def close_block(self, window: int) -> None:
        self.levels.append(trimmed_mean(self.block))
        self.block, self.blocks = [], self.blocks + 1
        del self.levels[: -max(window, _NOISE_BLOCKS)]
        self.best = min(self.best, self.level)

    def accept(self, level: float) -> None:
        """The data has changed, and with it the level of these weights and of the first."""
        shift = level - self.best if self.best < math.inf else 0.0
        self._first_losses = [loss + shift for loss in self._first_losses]
        self.best = self._first_window = math.inf

    @property
    def level(self) -> float:
        """Of the last few blocks. Until there are that many it errs upwards."""
        recent = self.levels[-settings.RECENT :]
        return median(recent) if len(recent) == settings.RECENT else max(recent)

    @property
    def count(self) -> int:
        """About how many losses there have been since the last rollback."""
        return self.blocks * self.size + len(self.block)

    @property
    def start(self) -> float:
        return trimmed_mean(self._first_losses)

    def is_near_best(self) -> bool:
        excess = self.levels[-1] - self.best
        return excess <= 0 or excess <= settings.CLEAR * self._noise()

    def has_learnt(self) -> bool:
        return self.start - self.level > settings.LEARNT * self._error_of_fall()

    def has_relapsed(self, losses: list[float]) -> bool:
        """Whether the run has lost much of its fall, or has clearly risen without one."""
        level, least_fall = self.level, min(self._first_losses) - self.best
        if self.blocks <= settings.RECENT or level - self.best <= settings.RELAPSE * least_fall:
            return False  # as nearly always, and without the dear estimates
        best = min(self.best, self.start + 2 * self._error_of_fall())
        fall, rise = self.start - best, level - best
        if rise <= settings.RELAPSE * fall:
            return False
        # A few levels may happen to lie close together, so the latest `losses` have a say.
        return rise > settings.CLEAR * max(self._noise(), scatter(losses) / math.sqrt(self.size))

    def is_plateau(self, levels: list[float], options: PilotOptions) -> bool:
        """`PlateauScheduler`'s test, by which a negligible fall is none, and a bump no plateau."""
        level = median(levels)
        if self._first_window == math.inf:
            self._first_window = level
        fall = self._first_window - level
        least = max(options.min_improvement * abs(level), settings.NEGLIGIBLE * fall)
        window = np.arange(len(levels)) * (least / len(levels)) + np.array(levels)
        for discard in (0.0, options.quantile_discard):
            if fit(window, quantile_discard=discard).p_decreasing >= options.probability:
                return False
        parts = [part.mean() for part in np.array_split(window, min(len(window), 8))]
        noise = scatter(levels) * math.sqrt(len(parts) / len(window))
        return parts[0] - min(parts) <= settings.CLEAR * noise

    def _noise(self) -> float:
        return scatter(self.levels[-_NOISE_BLOCKS:])

    def _error_of_fall(self) -> float:
        """The standard error of the start less the level."""
        return self._noise() * math.sqrt(self.size / len(self._first_losses) + 1 / settings.RECENT)
