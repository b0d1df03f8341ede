"""The scheduler's window and tests."""

import math

import numpy as np

from fastslope._cpu import tree
from fastslope._cpu.jit import kernel
from fastslope._cpu.streams import Window
from fastslope._cpu.summarise import LARGEST
from fastslope._devices import Device
from fastslope._line import Line
from fastslope._plateau import Plateau, Policy, after_plateau, shows_progress
from fastslope._stateful import State


class Schedule(Window):
    """`count` starts below zero during the warm-up, whose values are overwritten unread."""

    def __init__(self, device: Device, policy: Policy, rate: np.ndarray) -> None:
        super().__init__(device, 1, policy.patience, policy.quantile)
        self.policy, self.rate = policy, rate
        self._sign, self._row = policy.sign, self.ring[0]
        self._earlier_steps = 0
        self._done = False
        self._plateaus: list[Plateau] = []

    def clear(self) -> None:
        super().clear()
        self._plain = tree.allocate(1, self.capacity)[0]
        self._next_test: float = self.capacity

    def step(self, loss: float) -> bool:
        """Whether there is a plateau to collect."""
        count = self.count
        self.slots[count % self.capacity] = loss * self._sign
        self.count = count = count + 1
        return count >= self._next_test and self._test(count)

    def replay(self, losses: np.ndarray) -> None:
        for start in range(0, len(losses), 2**16):
            for loss in losses[start : start + 2**16].tolist():
                self.step(loss)

    def _test(self, count: int) -> bool:
        _, interval, quantile, score, least_fall, factor, min_lr, _ = self.policy
        self._next_test = count + interval
        if _progress(self._row, self._plain, count, LARGEST, score, least_fall):
            return False
        if quantile < 1 and _progress(
            self._row, self.tree()[0], count, self.cutoffs().item(), score, least_fall
        ):
            return False
        lr, self._done = after_plateau(self.rate.item(), factor, min_lr)
        self.rate[0] = lr
        line = Line(*self._plain[tree.ROOT, tree.KEPT : tree.NEXT].tolist())
        step, origin = self._earlier_steps + count, float(count - self.capacity)
        self._plateaus.append(Plateau(step, lr, self._done, line, origin))
        if self._done:
            self._next_test = math.inf
        else:
            self.restart()
        return True

    def restart(self) -> None:
        """Empties the window."""
        if self.count > 0 and not self._done:
            self._earlier_steps += self.count
            self.clear()

    def collect(self) -> list[Plateau]:
        plateaus, self._plateaus = self._plateaus, []
        return plateaus

    def done(self) -> bool:
        return self._done

    def state(self) -> State:
        steps = self._earlier_steps + self.count
        return {**super().state(), "count": max(self.count, 0), "steps": steps, "done": self._done}

    def resume(self, state: State, warmup_left: int) -> None:
        self.restore(state)
        self.count -= warmup_left
        self._earlier_steps, self._done = state["steps"] - self.count, state["done"]
        tests = max((self.count - self.capacity) // self.policy.interval + 1, 0)
        self._next_test = math.inf if self._done else self.capacity + tests * self.policy.interval


def _window_progress(
    ring: np.ndarray, nodes: np.ndarray, count: int, cutoff: float, score: float, least_fall: float
) -> bool:
    return shows_progress(tree.summary(nodes, ring, count, cutoff), score, least_fall)


_progress = kernel(_window_progress, _nrt=False)
