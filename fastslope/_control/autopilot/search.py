"""Finds a rate by raising it, rung by rung, until the loss turns upwards.

A sweep, with one step on each rung, finds the order of magnitude. A climb then starts well below
that and takes its time, so it is also the run's warm-up. Both are judged alike.
"""

import itertools
import math
import sys
from typing import ClassVar, NamedTuple

from fastslope._control.autopilot import settings
from fastslope._control.levels import bends, floats, median, rounding, trimmed_mean
from fastslope._core import checks
from fastslope._core.state import Saveable, value


class Verdict(NamedTuple):
    """What the rungs so far say."""

    lr: float  # to train at
    level: float = math.inf  # that the best weights should keep to
    has_turned: bool = False  # the loss is clearly above its lowest, or has long stopped falling
    began_too_high: bool = True
    proves_spare: bool = False  # the weights in the spare snapshot are good to go on from


class Search(Saveable):
    _saved: ClassVar = {
        "estimate": value("estimate", checks.real, 0),
        "first_rate": value("_first_rate", checks.real, 0),
        "spare_rate": value("spare_rate", checks.real, 0),
        "sweeping": value("sweeping", checks.flag),
        "length": value("length", checks.integer, 1, settings.LONGEST_RUNG),
        "first_losses": floats("first_losses", 2 * settings.FIRST_LOSSES),
        "levels": floats("levels", settings.MOST_RUNGS),
        "errors": floats("_errors", settings.MOST_RUNGS),
        "earlier": floats("_earlier", settings.NOISE_LOSSES),
        "losses": floats("losses", settings.LONGEST_RUNG),
    }

    def __init__(self) -> None:
        self.estimate = 1.0  # the given rate, and then the last verdict's
        self.spare_rate = 0.0  # when the spare snapshot was taken
        self.sweep(0.0)

    def sweep(self, floor: float) -> None:
        self.first_losses: list[float] = []  # which are nearly those of the first weights
        self.sweeping = True
        self._begin(floor, 1)

    def climb(self, floor: float, budget: int) -> None:
        del self.first_losses[settings.FIRST_LOSSES :]
        self.sweeping = False
        self._begin(floor, round(settings.RUNG_SHARE * budget**settings.RUNG_POWER))

    def _begin(self, floor: float, length: int) -> None:
        self._first_rate = max(self.estimate / 10**self._pace.depth, floor)
        self.length = min(length, settings.LONGEST_RUNG)  # of a rung, in steps
        self.losses: list[float] = []  # of the rung under way
        self._earlier: list[float] = []
        self.levels: list[float] = []  # of each rung
        self._errors: list[float] = []  # the standard error of two levels' mean, at each rung

    @property
    def rate(self) -> float:
        return self._rate_at(len(self.levels))

    def is_calm(self) -> bool:
        """Whether the latest loss is not far above the first ones."""
        first, latest = self.first_losses[: settings.FIRST_LOSSES], self._earlier + self.losses
        first = first or latest
        return bool(first) and (latest or first)[-1] <= 3 * max(first) - 2 * min(first)

    def close_rung(self) -> None:
        seen, latest = len(self.levels) * self.length, self._earlier + self.losses
        self.first_losses += self.losses[: max(settings.FIRST_LOSSES - seen, 0)]
        self.levels.append(trimmed_mean(self.losses))
        self._errors.append(_noise(latest) / math.sqrt(2 * self.length))
        self._earlier, self.losses = latest[-settings.NOISE_LOSSES :], []

    def verdict(self) -> Verdict:
        levels, pace = self.levels, self._pace
        if len(levels) < 2:
            return Verdict(self._rate_under(0))
        smoothed = [(a + b) / 2 for a, b in itertools.pairwise(levels)]
        lowest = min(smoothed)
        fall = max(median(self.first_losses) - lowest, 0.0)
        # A rate that is too high brings noise of its own, so the last rungs have no say in that.
        errors = self._errors[pace.fewest - 3 : -2] or self._errors[-1:]
        error = median(errors) if self.sweeping else errors[-1]
        has_fallen, tolerance = fall > pace.fall * error, _tie(fall, error)
        has_risen = min(levels[-2:]) - lowest > pace.turn * tolerance
        tie = min(_tie(fall, errors[-1]), settings.WIDEST_TIE * errors[-1])  # a gentle slope counts
        if has_fallen:  # or the many rungs before the fall would tie with the few after it
            tie = min(tie, settings.WIDEST_SHARE * fall)

        # Dead units, or a problem that is solved, leave the loss level however high the rate.
        arrival = next(rung for rung, mean in enumerate(smoothed) if mean <= lowest + tie)
        has_settled = has_fallen and len(smoothed) - arrival > settings.SETTLED_RUNGS
        if has_settled and not has_risen:
            smoothed = smoothed[: arrival + settings.VALLEY_RUNGS]

        # Where low rates have learnt nothing either, a tie is no reason to stay with them.
        preference = 0.0 if has_fallen else settings.PREFERENCE * pace.rise
        bottom = 0.5 + _soft_argmin(smoothed, tie, preference)
        lr, began_too_high = self._rate_under(bottom), bottom < pace.earliest

        # A loss that has hardly moved can hide harm, so then only the rate vouches for weights.
        is_good = (has_fallen and levels[-1] <= lowest) or self.spare_rate <= settings.LEEWAY * lr
        has_turned = len(levels) >= pace.fewest and (has_risen or has_settled)
        proves_spare = is_good and not began_too_high
        return Verdict(lr, lowest + tolerance, has_turned, began_too_high, proves_spare)

    @property
    def _pace(self) -> settings.Pace:
        return settings.SWEEP if self.sweeping else settings.CLIMB

    def _rate_at(self, rung: float) -> float:
        return self._first_rate * 10 ** (rung * self._pace.rise)

    def _rate_under(self, bottom: float) -> float:
        """The fewer steps have led to the bottom, the more it flatters high rates."""
        steps = max((bottom + 0.5) * self.length, settings.MARGIN_STEPS)
        return self._rate_at(bottom) / 10 ** (settings.MARGIN / math.sqrt(steps))


def _noise(losses: list[float]) -> float:
    """Their standard deviation about any trend. It errs upwards, as a false turn is dear."""
    sizes = bends(losses) or [0.0]
    deviation = sum(sizes) / len(sizes) / 1.95 * (1 + settings.FEW_LOSSES / len(sizes))
    return max(deviation, rounding(*losses[-3:]), sys.float_info.min)


def _tie(fall: float, error: float) -> float:
    """The difference between levels that does not yet count."""
    return math.hypot(settings.TIE_SHARE * fall, settings.TIE_ERRORS * error)


def _soft_argmin(levels: list[float], tie: float, preference: float) -> float:
    lowest = min(levels)
    weights = [math.exp((lowest - level) / tie + preference * i) for i, level in enumerate(levels)]
    return sum(i * weight for i, weight in enumerate(weights)) / sum(weights)
