"""The losses since the last rollback, in blocks, and the harm that can be read from them."""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from fastslope import _checks
from fastslope._levels import level_and_spread, median, saved_floats
from fastslope._stateful import State

OPENING = 128  # the steps after which a start is judged
BLOCKS = 32  # how many are remembered


class Record:
    """Every test compares differences of losses, so offset and scale change nothing."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.block: list[float] = []  # the one being filled
        self.earlier: list[float] = []  # the losses before it
        self.levels: list[float] = []
        self.spreads: list[float] = []
        self.count = 0  # of blocks
        self.first = self.best = math.inf
        self.peak = -math.inf  # the second highest loss of the first block

    def close_block(self) -> None:
        level, spread = level_and_spread(self.block)
        if self.first == math.inf:
            self.first, self.peak = self.block[0], sorted(self.block)[-2]
        self.count += 1
        self.best = min(self.best, level)
        self.levels.append(level)
        self.spreads.append(spread)
        self.earlier += self.block
        self.block = []
        del self.levels[:-BLOCKS], self.spreads[:-BLOCKS], self.earlier[: -OPENING - self.size]

    def near_best(self, blocks: int = 1) -> bool:
        """Whether one of the last blocks is as low as the best, give or take the noise."""
        excess = min(self.levels[-blocks:]) - self.best
        if excess <= self.spreads[-1] / 3 and excess <= self.spreads[0] / 3:
            return True
        # Blocks scatter more than their spread suggests if the noise is correlated.
        scatter = [abs(b - a) for a, b in itertools.pairwise(self.levels[:-1])] or [0.0]
        return excess <= max(median(self.spreads) / 3, 5 * median(scatter))

    def crept_up(self) -> bool:
        return self.count >= 8 and not self.near_best(len(self.levels) // 4)

    def blew_up(self) -> bool:
        """Whether the opening has just ended, with wild losses that are all worse than the first.

        A calm climb is how some objectives settle, and is left to the detector.
        """
        if self.count != -(-OPENING // self.size):
            return False
        later = sorted(self.earlier[OPENING // 8 :])
        lowest, low, level = later[0], later[len(later) // 10], later[len(later) // 2]
        wild = max(self.earlier) - level > (level - self.first) / 3
        return lowest - self.first > low - lowest and wild

    def stalled(self, suspect: bool) -> bool:
        """Whether a start that went badly has led nowhere, as when a network's units have died.

        It went badly if it threw the loss far up, or if it moved at all at a `suspect` rate.
        """
        if self.count != BLOCKS // 2:
            return False
        level, spread = median(self.levels[8:]), median(self.spreads[8:])
        moved, height = abs(self.first - level), self.peak - max(self.first, level)
        thrown = height > 2 * max(moved, max(self.earlier) - level)
        progress = sum(self.levels[2:4]) / 2 - level
        return progress <= spread / 8 and (thrown or (suspect and moved > spread))

    def was_held_up(self, blocks: int) -> bool:
        """Whether the last blocks, which followed a drop, are well below as many before them.

        Then the rate, not the problem, had been setting the level. A run that never left its
        starting level is probably fine-tuning, and needs a far larger gain.
        """
        before, after = self.levels[-2 * blocks : -blocks], self.levels[-blocks:]
        if len(before) < blocks:
            return False
        gain, fall = median(before) - median(after), self.first - median(after)
        spread = median(self.spreads[-blocks:])
        noise = median(abs(b - a) for a, b in itertools.pairwise(after)) / math.sqrt(blocks)
        least = spread / 8 if fall > spread else spread
        return gain > max(least, 4 * noise, fall / 500)

    def state(self) -> State:
        series = {name: np.array(getattr(self, name), np.float64) for name in _SERIES}
        return {
            **series,
            "count": self.count,
            "first": self.first,
            "peak": self.peak,
            "best": self.best,
        }


_SERIES = ("block", "earlier", "levels", "spreads")


def saved_record(state: Mapping[str, object], size: int) -> Record:
    record = Record(size)
    record.count = _checks.integer("state's count", state["count"])
    record.first = _checks.number("state's first", state["first"])
    record.peak = _checks.number("state's peak", state["peak"])
    record.best = _checks.number("state's best", state["best"])
    for name, most in zip(_SERIES, (size - 1, OPENING + size, BLOCKS, BLOCKS), strict=True):
        setattr(record, name, saved_floats(name, state[name], most))
    if not len(record.levels) == len(record.spreads) == min(record.count, BLOCKS):
        raise ValueError("state is damaged: its levels do not match its count of blocks")
    return record
