"""The scheduler's window and tests."""

import operator
import struct
import sys

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._control.plateau import Plateau, Policy, after_plateau, shows_progress
from fastslope._core.devices import Device
from fastslope._core.state import State
from fastslope._stats.cpu import tree
from fastslope._stats.cpu.streams import Window
from fastslope._stats.cpu.summarise import LARGEST
from fastslope._stats.line import Line

MOST_WAITING = 128
_PACKERS = [struct.Struct(f"{size}d").pack_into for size in range(MOST_WAITING + 1)]


class PlateauTest(Window):
    """`count` starts below zero during the warm-up, whose values are overwritten unread.

    While `waiting` is shorter than `free_steps`, no test is due, and a step only appends to it.
    """

    def __init__(self, device: Device, policy: Policy, rate: np.ndarray) -> None:
        self.waiting: list[float] = []
        super().__init__(device, 1, policy.patience, policy.quantile)
        self.policy, self.rate = policy, rate
        # A named tuple's fields are slow to reach.
        self._interval, self._score, self._least_fall = (
            policy.interval,
            policy.score,
            policy.least_fall,
        )
        self._row, self._negate = self.ring[0], policy.sign < 0
        self._earlier_steps = 0
        self._done = False
        self._plateaus: list[Plateau] = []

    def clear(self) -> None:
        super().clear()
        self._plain = tree.allocate(1, self.capacity)[0]
        self._next_test = self.capacity
        self.free_steps = 0

    def step(self, loss: float) -> bool:
        """Whether there is a plateau to collect."""
        if self.waiting or self._negate:
            self.waiting.append(loss)
            count = self._take_waiting()
        else:
            self.slots[self.count % self.capacity] = loss
            count = self.count = self.count + 1
        decided = False
        if count >= self._next_test:
            self._next_test = count + self._interval
            progress = _BUILDS[_FLOAT64]
            if not progress(self._row, self._plain, count, LARGEST, self._score, self._least_fall):
                decided = self._second_test(count)
        free_steps = self._next_test - self.count
        self.free_steps = (free_steps if free_steps < MOST_WAITING else MOST_WAITING) - 1
        return decided

    def _take_waiting(self) -> int:
        waiting, self.waiting, self.free_steps = self.waiting, [], 0
        if self._negate:
            waiting = list(map(operator.neg, waiting))
        start, size = self.count % self.capacity, len(waiting)
        if start + size <= self.capacity and size <= MOST_WAITING:
            _PACKERS[size](self.slots, 8 * start, *waiting)
            self.count += size
        else:
            self.extend(np.array([waiting]))
        return self.count

    def values(self) -> np.ndarray:
        self._take_waiting()
        return super().values()

    def replay(self, losses: np.ndarray) -> None:
        for start in range(0, len(losses), 2**16):
            for loss in losses[start : start + 2**16].tolist():
                if len(self.waiting) < self.free_steps:
                    self.waiting.append(loss)
                else:
                    self.step(loss)

    def _second_test(self, count: int) -> bool:
        _, _, quantile, score, least_fall, factor, min_lr, _ = self.policy
        if quantile < 1 and _BUILDS[_FLOAT64](
            self._row, self.tree()[0], count, self.cutoffs().item(), score, least_fall
        ):
            return False
        lr, self._done = after_plateau(self.rate.item(), factor, min_lr)
        self.rate[0] = lr
        line = Line(*self._plain[tree.ROOT, tree.KEPT : tree.NEXT].tolist())
        step, origin = self._earlier_steps + count, float(count - self.capacity)
        self._plateaus.append(Plateau(step, lr, self._done, line, origin))
        if self._done:
            self._next_test = sys.maxsize
        else:
            self.restart()
        return True

    def restart(self) -> None:
        """Empties the window."""
        if self._take_waiting() > 0 and not self._done:
            self._earlier_steps += self.count
            self.clear()

    def collect(self) -> list[Plateau]:
        plateaus, self._plateaus = self._plateaus, []
        return plateaus

    def done(self) -> bool:
        return self._done

    def state(self) -> State:
        steps = self._earlier_steps + self._take_waiting()
        return {**super().state(), "count": max(self.count, 0), "steps": steps, "done": self._done}

    def resume(self, state: State, warmup_left: int) -> None:
        self.restore(state)
        self.count -= warmup_left
        self._earlier_steps, self._done = state["steps"] - self.count, state["done"]
        tests = max((self.count - self.capacity) // self.policy.interval + 1, 0)
        self._next_test = (
            sys.maxsize if self._done else self.capacity + tests * self.policy.interval
        )


@on_values()
def _progress(
    ring: np.ndarray, nodes: np.ndarray, count: int, cutoff: float, score: float, least_fall: float
) -> bool:
    return shows_progress(tree.summary(nodes, ring, count, cutoff), score, least_fall)


_BUILDS, _FLOAT64 = _progress.builds, np.dtype(np.float64)
