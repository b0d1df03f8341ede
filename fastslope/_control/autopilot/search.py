"""Finds a rate by comparing short trials from the first weights.

One round tries rates a decade apart. If the budget allows, a second tries rates half a decade
apart around the result, for longer. A rung is a rate's place on the round's ladder.
"""

import itertools
import math
from typing import Any, ClassVar, NamedTuple

from fastslope._control.autopilot import settings
from fastslope._control.levels import floats, median, scatter
from fastslope._core import checks
from fastslope._core.state import Saveable, value


class Trial(NamedTuple):
    """One that was given up has only a rung."""

    rung: float
    score: float = math.inf  # the mean loss of its second half
    noise: float = 0.0  # the deviation of one of those losses
    lowest: float = math.inf  # of them
    peak: float = math.inf  # the second highest of all its losses


def _saved_trials(label: str, saved: Any) -> list[Trial]:
    return [Trial(*(checks.number(label, number) for number in trial)) for trial in saved]


class Search(Saveable):
    _saved: ClassVar = {
        "budget": value("_budget", checks.integer),
        "spent": value("_spent", checks.integer),
        "centre": value("_centre", checks.real, 0),
        "fine": value("_fine", checks.flag),
        "smooth": value("_smooth", checks.flag),
        "rung": value("_rung", checks.real),
        "trials": value("_trials", _saved_trials, plain=lambda trials: list(map(list, trials))),
        "limit": value("limit", checks.number),
        "losses": floats("losses", settings.FINE_STEPS[1]),
        "first_losses": floats("first_losses", 2 * settings.TRIALS[1]),
    }

    def __init__(self) -> None:
        self.begin(1.0, 0)

    def begin(self, lr: float, budget: int) -> None:
        self._budget, self._spent = budget, 0
        self._centre, self._fine, self._rung = lr, False, 0.0
        self._trials: list[Trial] = []  # of this round
        self._smooth = False  # whether a trial's loss has fallen at every step
        self.limit = math.inf  # a trial has failed if two of its losses are higher
        self.losses: list[float] = []  # of the trial under way
        self.first_losses: list[float] = []  # of all trials, and so of the first weights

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
        thrown = len(self.losses) > 2 and min(self.losses[-2:]) > self.limit
        return thrown or len(self.losses) >= self.length

    def is_calm(self) -> bool:
        """Whether the trial shows no sign of blowing up."""
        losses = self.losses
        if self.limit < math.inf:
            return not losses or losses[-1] <= self.limit
        return len(losses) > 2 and losses[-1] - losses[0] <= 10 * abs(losses[1] - losses[0])

    def record(self) -> float:
        """Ends the trial, and returns its score."""
        losses, trial = self.losses, Trial(self._rung)
        if len(losses) >= self.length:
            self._smooth |= losses == sorted(losses, reverse=True)
            half = losses[len(losses) // 2 :]
            jumps = sum(abs(b - a) for a, b in itertools.pairwise(half)) / (len(half) - 1)
            noise = max(jumps * math.sqrt(math.pi) / 2, scatter(half[-1:]))
            trial = Trial(self._rung, sum(half) / len(half), noise, min(half), sorted(losses)[-2])
        self.losses, self._spent = [], self._spent + len(losses)
        self.first_losses += losses[:1]
        self._trials.append(trial)
        best = min(self._trials, key=lambda trial: trial.score)
        if self._is_harmless(best):
            start = median(self.first_losses)
            falls, deviations = settings.THROWN
            self.limit = start + max(falls * (start - best.score), deviations * best.noise)
        return trial.score

    def advance(self, lowest_rate: float) -> bool:
        """Moves on to the next rate to try, if there is one."""
        tried = [trial.rung for trial in self._trials]
        rungs = [r for r in self._wanted() if r not in tried and self._rate_at(r) >= lowest_rate]
        if rungs and len(tried) < settings.TRIALS[1]:
            self._rung = rungs[0]
        elif not self._fine and self._budget >= settings.FINE_BUDGET and self._is_bracketed():
            self._centre = max(self.choice(margin=0.5), lowest_rate)
            self._fine, self._rung, self._trials = True, 0.0, []
        else:
            return False
        return self.affords(1)

    def choice(self, margin: float = 1.0) -> float:
        """The rate for the rest of the run, by what has been seen so far."""
        rungs, best = [trial.rung for trial in self._trials], self._best()
        if best is None:
            return self._rate_at(min(rungs, default=1) - 1)
        merits = self._merits(best)
        if not self._is_bracketed():
            return self._rate_at(max(rungs) if self._fall(best) > self._tie(best) else 0)
        # A soft maximum. Where speed counts, short trials favour higher rates than a long run.
        weights = {rung: math.exp(merit) for rung, merit in merits.items()}
        rung = sum(rung * weight for rung, weight in weights.items()) / sum(weights.values())
        spread = max(self.first_losses) - min(self.first_losses)
        exact = self._smooth and spread <= settings.EXACT_SPREAD * self._fall(best)
        decades = settings.EXACT_MARGIN if exact else self._by_fall(best, *settings.MARGIN)
        return self._rate_at(rung) / 10 ** (margin * decades)

    def _wanted(self) -> list[float]:
        """The rungs that should have been tried, the most urgent first."""
        lowest, best = min(self._trials), self._best()
        if best is None:
            leap = not self._fine and (len(self._trials) > 1 or lowest.score == math.inf)
            return [lowest.rung - 1 - leap, lowest.rung - 1]
        top = self._favourite(best)
        wanted = [top - 1, top + 1] if self._fine or top else [top + 1, top - 1]
        if self._fine and self._ceiling(best) == math.inf:
            wanted.append(max(self._trials).rung + 1)
        # High rates that all kill a network tie too, so look for one that is clearly too slow.
        worth_it = self._fall(best) > self._tie(best) or top - lowest.rung < 2
        if not self._fine and lowest.score - best.score < self._tie(best) and worth_it:
            wanted.append(lowest.rung - 1)
        return wanted

    def _best(self) -> Trial | None:
        """None if every rate so far is too high."""
        steady = [trial for trial in self._trials if trial.peak <= self.limit]
        best = min(steady, key=lambda trial: trial.score, default=None)
        return best if best and self._is_harmless(best) else None

    def _is_harmless(self, trial: Trial) -> bool:
        highest = max(self.first_losses, default=0.0)
        return trial.lowest <= highest + scatter([highest])

    def _merits(self, best: Trial) -> dict[float, float]:
        """Of two rates that tie the higher is better, as annealing takes its noise away."""
        preference = self._by_fall(best, *settings.PREFERENCE) * self._spacing
        ceiling, tie = self._ceiling(best), self._tie(best)
        return {
            rung: preference * (rung - best.rung) - (score - best.score) / tie
            for rung, score, *_, peak in self._trials
            if peak <= self.limit and rung <= ceiling
        }

    def _ceiling(self, best: Trial) -> float:
        """The first rung above the best that is clearly worse."""
        worse = best.score + settings.BRACKET * self._tie(best)
        above = [trial for trial in self._trials if trial.rung > best.rung]
        rungs = [trial.rung for trial in above if trial.score > worse or trial.peak > self.limit]
        return min(rungs, default=math.inf)

    def _favourite(self, best: Trial) -> float:
        merits = self._merits(best)
        return max(merits, key=merits.__getitem__)

    def _is_bracketed(self) -> bool:
        best = self._best()
        return best is not None and self._favourite(best) < max(self._trials).rung

    def _fall(self, trial: Trial) -> float:
        return max(median(self.first_losses) - trial.score, 0.0)

    def _by_fall(self, best: Trial, if_none: float, if_plain: float) -> float:
        plainness = min(self._fall(best) / (settings.PLAIN_FALL * best.noise or math.ulp(0)), 1)
        return if_none + plainness * (if_plain - if_none)

    def _tie(self, best: Trial) -> float:
        """The difference between scores that does not yet count."""
        error = best.noise / math.sqrt(self.length / 2)
        tie = math.hypot(settings.TIE_SHARE * self._fall(best), settings.TIE_ERRORS * error)
        return tie or math.ulp(0)

    @property
    def _spacing(self) -> float:
        return 0.5 if self._fine else 1.0

    def _rate_at(self, rung: float) -> float:
        return self._centre * 10 ** (rung * self._spacing)


def _clamp(steps: float, fewest: int, most: int) -> int:
    return min(max(int(steps), fewest), most)
