"""Finds a rate by comparing short trials from the first weights.

One round tries rates a decade apart. If the budget allows, a second tries rates half a decade
apart around the result, for longer. A rung is a rate's place on the round's ladder.
"""

import itertools
import math
from collections.abc import Mapping
from typing import ClassVar

from fastslope._control.autopilot import settings
from fastslope._control.levels import floats, median, scatter
from fastslope._core import checks
from fastslope._core.state import Saveable, value


class Search(Saveable):
    _saved: ClassVar = {
        "budget": value("_budget", checks.integer),
        "spent": value("_spent", checks.integer),
        "centre": value("_centre", checks.real, 0),
        "fine": value("_fine", checks.flag),
        "rung": value("_rung", checks.real),
        "rungs": floats("_rungs", settings.TRIALS[1]),
        "scores": floats("_scores", settings.TRIALS[1]),
        "errors": floats("_errors", settings.TRIALS[1]),
        "limit": value("limit", checks.number),
        "losses": floats("losses", settings.FINE_STEPS[1]),
        "first_losses": floats("first_losses", 2 * settings.TRIALS[1]),
    }

    def __init__(self) -> None:
        self.begin(1.0, 0)

    def begin(self, lr: float, budget: int) -> None:
        self._budget, self._spent = budget, 0
        self.limit = math.inf  # over which a trial is given up
        self.losses: list[float] = []  # of the trial under way
        self.first_losses: list[float] = []  # of all trials, and so of the first weights
        self._begin_round(lr, fine=False)

    def _begin_round(self, centre: float, fine: bool) -> None:
        self._centre, self._fine, self._rung = centre, fine, 0.0
        self._rungs: list[float] = []
        self._scores: list[float] = []
        self._errors: list[float] = []

    @property
    def rate(self) -> float:
        return self._rate_at(self._rung)

    @property
    def length(self) -> int:
        """Of a trial."""
        fine = _clamp(self._budget * settings.FINE_SHARE, *settings.FINE_STEPS)
        coarse = _clamp(self._budget * settings.COARSE_SHARE, *settings.COARSE_STEPS)
        return fine if self._fine else max(coarse, fine // 4)

    def affords(self, trials: int) -> bool:
        return self._spent + trials * self.length <= self._budget * settings.SEARCH_SHARE

    def is_over(self) -> bool:
        """Whether the trial has run its length, or has been thrown up."""
        thrown = len(self.losses) > 2 and min(self.losses[-2:]) > self.limit
        return thrown or len(self.losses) >= self.length

    def is_calm(self) -> bool:
        """Whether the trial shows no sign of blowing up."""
        losses = self.losses
        if self.limit < math.inf:
            return not losses or losses[-1] <= self.limit
        return len(losses) > 2 and losses[-1] - losses[0] <= 10 * abs(losses[1] - losses[0])

    def record(self) -> float:
        """Ends the trial, and returns its score: the mean of its second half."""
        losses, self.losses = self.losses, []
        half, score, error = losses[len(losses) // 2 :], math.inf, 0.0
        if len(losses) >= self.length:
            score = sum(half) / len(half)
            jumps = sum(abs(b - a) for a, b in itertools.pairwise(half)) / (len(half) - 1)
            error = max(0.886 * jumps / math.sqrt(len(half)), scatter([score]))
        self._spent += len(losses)
        self.first_losses += losses[:1]
        self._rungs.append(self._rung)
        self._scores.append(score)
        self._errors.append(error)
        if score == min(self._scores) < math.inf:
            start, noise = median(self.first_losses), error * math.sqrt(len(half))
            self.limit = start + settings.THROWN * max(start - score, 3 * noise)
        return score

    def advance(self, lowest_rate: float) -> bool:
        """Moves on to the next rate to try, if there is one."""
        rung = self._next_rung(lowest_rate)
        if rung is not None and len(self._rungs) < settings.TRIALS[1]:
            self._rung = rung
        elif not self._fine and self._budget >= settings.FINE_BUDGET and self._found_a_limit():
            centre = self.choice() * 10 ** (settings.MARGIN / 2)
            self._begin_round(max(centre, lowest_rate), fine=True)
        else:
            return False
        return self.affords(1)

    def choice(self) -> float:
        """The rate for the rest of the run, by what has been seen so far."""
        if not self._rungs:
            return self._centre
        if self._all_harmful():
            return self._rate_at(min(self._rungs) - 1)
        merits = self._merits()
        if not self._found_a_limit():
            return self._rate_at(max(self._rungs) if self._fall() > self._tie() else 0)
        best = max(merits.values())
        weights = {rung: math.exp(merit - best) for rung, merit in merits.items()}
        rung = sum(rung * weight for rung, weight in weights.items()) / sum(weights.values())
        return self._rate_at(rung) / 10**settings.MARGIN

    def _next_rung(self, lowest_rate: float) -> float | None:
        """The best rung needs both its neighbours."""
        lowest = min(self._rungs)
        if self._all_harmful():
            wanted = [lowest - 2 + self._fine, lowest - 1]
        else:
            best = _highest(self._merits())
            wanted = [best - 1, best + 1] if self._fine or best else [best + 1, best - 1]
            # High rates that all kill a network also tie, so look for a rate that is too slow.
            excess = self._scores[self._rungs.index(lowest)] - min(self._scores)
            if not self._fine and excess < self._tie() and best - lowest < 2:
                wanted.append(lowest - 1)
        untried = (rung for rung in wanted if rung not in self._rungs)
        return next((rung for rung in untried if self._rate_at(rung) >= lowest_rate), None)

    def _merits(self) -> dict[float, float]:
        """Of two rates that tie the higher is better, as annealing takes its noise away."""
        best, tie, preference = min(self._scores), self._tie(), settings.PREFERENCE * self._spacing
        pairs = zip(self._rungs, self._scores, strict=True)
        return {rung: preference * rung - (score - best) / tie for rung, score in pairs}

    def _all_harmful(self) -> bool:
        """Whether the lowest rate did best, and still left the loss clearly above its start."""
        best = min(self._scores)
        if best == math.inf:
            return True
        lowest_is_best = self._rungs[self._scores.index(best)] == min(self._rungs)
        return lowest_is_best and -self._fall() > self._tie()

    def _found_a_limit(self) -> bool:
        return not self._all_harmful() and _highest(self._merits()) < max(self._rungs)

    def _fall(self) -> float:
        return median(self.first_losses) - min(self._scores)

    def _tie(self) -> float:
        """The difference between scores that does not yet count."""
        noise = settings.TIE_ERRORS * self._errors[self._scores.index(min(self._scores))]
        return math.hypot(settings.TIE_SHARE * max(self._fall(), 0), noise) or math.ulp(0)

    @property
    def _spacing(self) -> float:
        return 0.5 if self._fine else 1.0

    def _rate_at(self, rung: float) -> float:
        return self._centre * 10 ** (rung * self._spacing)


def _clamp(steps: float, fewest: int, most: int) -> int:
    return min(max(int(steps), fewest), most)


def _highest(merits: Mapping[float, float]) -> float:
    return max(merits, key=merits.__getitem__)
