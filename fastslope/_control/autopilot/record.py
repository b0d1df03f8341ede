"""The losses since the last rollback, in blocks, and the harm that can be read from them."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastslope._control.autopilot.readback import CAPACITY
from fastslope._control.levels import level_and_spread, median, rounding, saved_floats
from fastslope._core import checks
from fastslope._core.state import State

_OPENING = 128  # the steps after which a start is first judged
_BLOCKS = 32  # how many are remembered
_HEAD = 8
_MARKS = ("first", "jolt", "peak", "early", "best")
_SERIES = ("block", "earlier", "levels", "spreads")


class Record:
    """Every test compares differences of losses, so offset and scale change nothing."""

    def __init__(self, patience: int) -> None:
        # A short patience means that a step is something long, such as an epoch.
        self.size = min(max(patience // 2, 2), CAPACITY)
        self.quarter = max(patience // (4 * self.size), 4)  # of the patience, in blocks
        self.trial = min(self.quarter, _BLOCKS // 2)  # the blocks that show what a drop gained
        self._opening = math.ceil(_OPENING / self.size)
        self.first = math.inf  # the loss of the starting weights
        self.jolt = math.inf  # the highest of the first few losses
        self.peak = math.inf  # the second highest loss of the first block
        self.early = math.inf  # the level after a quarter of the patience
        self.best = math.inf  # the lowest level of a block
        self.resume()
        self.from_start = True

    def resume(self) -> None:
        """Forgets the losses but not the marks, as a snapshot has come back."""
        self.block: list[float] = []  # the one being filled
        self.earlier: list[float] = []  # the losses before it
        self.levels: list[float] = []
        self.spreads: list[float] = []
        self.count = 0  # of blocks
        self.from_start = False

    def close_block(self) -> None:
        level, spread = level_and_spread(self.block)
        self.count += 1
        self.best = min(self.best, level)
        self.levels.append(level)
        self.spreads.append(spread)
        if self.first == math.inf:
            self.first, self.peak = self.block[0], sorted(self.block)[-2]
            self.jolt = max(self.block[:_HEAD])
        if self.count == self.quarter and self.early == math.inf:
            self.early = _mean(self.levels[-(self.quarter // 2) :])
        self.earlier += self.block
        self.block = []
        del self.levels[:-_BLOCKS], self.spreads[:-_BLOCKS], self.earlier[: -_OPENING - self.size]

    def near_best(self, blocks: int = 1) -> bool:
        """Whether one of the last blocks is as low as the best, give or take the noise."""
        excess = min(self.levels[-blocks:]) - self.best
        # Blocks scatter more than their spread suggests if the noise is correlated.
        return excess <= median(self.spreads) / 3 or excess <= 5 * _scatter(self.levels[:-1])

    def crept_up(self) -> bool:
        return self.count >= 8 and not self.near_best(len(self.levels) // 4)

    def above_start(self) -> bool:
        """By more than a lucky first loss can explain."""
        return self.count >= 8 and min(self.levels[-4:]) - self.first > 3 * max(self.spreads[-4:])

    def blew_up(self) -> bool:
        """Whether the first block or the opening has just ended, all well above the first loss.

        That may be luck, so more evidence is needed, and most of all after just one block.
        A calm, gradual climb is how some objectives settle, and is left to the detector.
        """
        first_block = self.count == 1 and self.size == CAPACITY
        if not self.from_start or not (first_block or self.count == self._opening):
            return False
        losses, first = self.earlier, self.first
        later = losses[len(losses) // 8 :]
        lowest, level = min(later), median(later)
        rise = level - first
        if lowest - first <= max(rise / 10, 4 * rounding(first, lowest, level)):
            return False
        if first_block:
            overshoot = sorted(losses[:_HEAD])[-2] - level
            spread = level_and_spread(losses[2 * _HEAD :])[1]
            return overshoot > max(5 * spread, 2 * rise) or self.peak - level > 100 * rise
        wild, abrupt = max(losses) - level > rise / 3, median(losses[1:4]) >= lowest
        return wild or abrupt

    def lost_its_gains(self) -> bool:
        """Whether the loss has, by the early level, given back half of a clear fall."""
        if not self.from_start or self.count != self.quarter or not self.crept_up():
            return False
        fall = self.first - self.best
        return fall > min(self.spreads) and self.early - self.best > fall / 2

    def was_thrown(self) -> bool:
        """Whether the first steps threw the loss up by far more than it has fallen since.

        A loss also comes back when a network's units die, so its return proves nothing.
        """
        if not self.from_start or self.count != 2 * self._opening:
            return False
        level, spread = level_and_spread(self.earlier)
        usual = max(10 * spread, 2 * (self.first - level), max(self.earlier) - level)
        return self.peak - max(self.first, level) > 2 * usual

    def was_jolted(self) -> bool:
        """Whether one of the first losses towered over all the recent ones."""
        level = median(self.earlier)
        usual = max(max(self.earlier) - level, self.first - level, self.spreads[-1])
        return self.jolt - max(self.first, level) > 5 * usual

    def learnt_little(self) -> bool:
        return self.first - median(self.levels[-4:]) < 2 * median(self.spreads[-4:])

    def drop_against_training(self, suspect: bool) -> float:
        """What the drop just tried gained, over what training had gained since the early level.

        Near 1 or above, the rate was setting the level, and the problem was not. It is 0 if the
        gain may be noise, or is negligible beside the whole fall. A run that never left its
        starting level is probably fine-tuning and needs a large gain, unless its rate is
        `suspect` for having failed already.
        """
        before, after = self.levels[-2 * self.trial : -self.trial], self.levels[-self.trial :]
        if len(before) < self.trial:
            return 0.0
        spread = median(self.spreads[-self.trial :])
        noise = max(0.4 * spread, 6 * _scatter(after)) / math.sqrt(self.trial)  # 3 standard errors
        gain, fall = _mean(before) - _mean(after), self.first - _mean(after)
        moved = fall > 0.75 * spread
        if suspect and moved:
            gain = max(gain, noise)  # a dead network gains next to nothing either way
        elif gain <= (noise if suspect or moved else max(noise, spread)):
            return 0.0
        if gain <= max(fall / 500, 0):
            return 0.0
        progress = min(self.early - _mean(before), spread)
        return gain / progress if progress > 0 else math.inf

    def level_after_drop(self) -> float:
        return _mean(self.levels[-self.trial :])

    def only_matches(self, abandoned: float) -> bool:
        """Whether starting over has merely regained the level that a higher rate had reached.

        That rate did no harm, then, and nor has this one, unless both left the model dead.
        """
        noise = 0.4 * median(self.spreads[-self.trial :]) / math.sqrt(self.trial)
        before_drop = _mean(self.levels[-2 * self.trial : -self.trial])
        return before_drop >= abandoned - noise and not self.learnt_little()

    def state(self) -> State:
        return {
            **{name: getattr(self, name) for name in (*_MARKS, "count", "from_start")},
            **{name: np.array(getattr(self, name), np.float64) for name in _SERIES},
        }


def saved_record(state: Mapping[str, Any], patience: int, waiting: int) -> Record:
    record = Record(patience)
    record.count = checks.integer("state's count", state["count"])
    record.from_start = checks.flag("state's from_start", state["from_start"])
    for name in _MARKS:
        setattr(record, name, checks.number(f"state's {name}", state[name]))
    limits = (record.size - 1 - waiting, _OPENING + record.size, _BLOCKS, _BLOCKS)
    for name, most in zip(_SERIES, limits, strict=True):
        setattr(record, name, saved_floats(name, state[name], most))
    if not len(record.levels) == len(record.spreads) == min(record.count, _BLOCKS):
        raise ValueError("state is damaged: its levels do not match its count of blocks")
    return record


def _mean(values: list[float]) -> float:
    """Exact for equal values, and safe from overflow."""
    return values[0] + sum((value - values[0]) / len(values) for value in values)


def _scatter(levels: list[float]) -> float:
    """About the standard deviation of a level, whatever the drift."""
    return median([abs(b - a) for a, b in itertools.pairwise(levels)] or [0.0])
