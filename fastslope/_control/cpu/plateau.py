"""The scheduler's window and tests: a stream's store, and a kernel that takes a whole step."""

import sys
from typing import Any

import numpy as np
from numba import types

from fastslope._compile.bound import TAKES_VALUE
from fastslope._compile.entry import Entry, call_kernel, on_values
from fastslope._compile.jit import jitable
from fastslope._compile.memory import pointer, record
from fastslope._control.plateau import (
    Plateau,
    after_plateau,
    least_favourable,
    shows_progress,
    window_design,
)
from fastslope._core.devices import Device
from fastslope._core.state import State
from fastslope._stats.cpu import edges, stream_kernels, streams, tree
from fastslope._stats.cpu.record import FIELDS
from fastslope._stats.cpu.summarise import LARGEST, write_line
from fastslope._stats.line import EMPTY, Line
from fastslope._stats.quantile import rank_position

PLAIN, TRIMMED = range(2)  # the rows of `edges`
NEVER = sys.maxsize  # the next test, after a stop
TEST = np.dtype(
    [
        *FIELDS,
        *((name, np.int64) for name in ("rate", "steps", "warmup_left", "next_test", "interval")),
        *((name, np.float64) for name in ("score", "least_fall", "factor", "min_lr", "sign")),
    ]
)
# A decision is left in `results`: its line, and then these.
STEP, LR, STOP, ORIGIN, DECISION = range(len(EMPTY), len(EMPTY) + 5)


class PlateauTest(streams.Store):
    layout = TEST

    def __init__(self, device: Device, patience: int, rate: np.ndarray) -> None:
        super().__init__(device, window_design(patience))
        self._rate = rate
        self._results: np.ndarray = np.empty(DECISION)
        self._next_test = self._record["next_test"].data
        self._plateaus: list[Plateau] = []

    def step(self, loss: float) -> bool:
        """Whether there is a `decision`."""
        return TAKE_LOSS.call(self.address, loss)

    def replay(self, losses: np.ndarray) -> None:
        losses, taken = np.require(losses, requirements="A"), 0
        while taken := _replay(losses, taken, self.address, TAKE_LOSS.address):
            self.keep_decision()

    def decision(self) -> Plateau:
        """The latest."""
        *line, step, lr, stop, origin = self._results.tolist()
        return Plateau(int(step), lr, bool(stop), Line(*line), origin)

    def keep_decision(self) -> None:
        self._plateaus.append(self.decision())

    def collect(self) -> list[Plateau]:
        plateaus, self._plateaus = self._plateaus, []
        return plateaus

    def restart(self) -> None:
        """Empties the window."""
        RESTART.call(self.address)

    def done(self) -> bool:
        return self._next_test[0] == NEVER

    def values(self) -> np.ndarray:
        return self._state()["values"]

    def _allocate(self, capacity: int, state: State) -> dict[str, np.ndarray]:
        fits = {"edges": edges.allocate(2, capacity), "cores": tree.allocate(2, capacity)}
        return super()._allocate(capacity, state) | fits

    def _entries(self) -> dict[str, Any]:
        return {"push": TAKE_LOSS, "clear": RESTART}

    def _state(self) -> State:
        return {**super()._state(), "steps": self._record["steps"].item(), "done": self.done()}

    def _load(self, state: State) -> None:
        super()._load(state)
        self._plateaus = []

    def _laid_out(self, state: State, extra: int, **more: Any) -> tuple[Any, dict[str, np.ndarray]]:
        policy = state["policy"]._asdict()
        patience, interval = policy.pop("patience"), policy["interval"]
        tests = max((state["count"] - patience) // interval + 1, 0)
        return super()._laid_out(
            state,
            extra,
            next_test=NEVER if state["done"] else patience + tests * interval,
            steps=state["steps"],
            warmup_left=state["warmup_left"],
            rate=self._rate.ctypes.data,
            **policy,
        )


def _take_loss(address: int, loss: float) -> bool:
    """True at a decision."""
    test = record(address, TEST)
    test.steps += 1
    if test.warmup_left:
        test.warmup_left -= 1
        return False
    stream_kernels.append(test, test.sign * loss)
    return test.count >= test.next_test and _decide(test)


@jitable
def _decide(test: Any) -> bool:
    test.next_test = test.count + test.interval
    line = edges.line_of(test, PLAIN)
    if shows_progress(line, test.score, test.least_fall):
        return False
    if test.quantile < 1 and line.n > 2 and _trimmed_progress(test, line.n):
        return False
    rate, decision = pointer(test.rate, np.float64), pointer(test.results, np.float64)
    rate[0], stop = after_plateau(rate[0], test.factor, test.min_lr)
    write_line(decision, 0, line)
    decision[STEP], decision[LR], decision[STOP] = test.steps, rate[0], stop
    decision[ORIGIN] = test.count - test.capacity
    if stop:
        test.next_test = NEVER
    _empty(test)
    return True


@jitable
def _empty(test: Any) -> None:
    if test.next_test != NEVER:
        stream_kernels.clear(test)
        test.next_test = test.capacity


@jitable
def _trimmed_progress(test: Any, finite: float) -> bool:
    """The fit under the last cut-off takes constant time, and mostly settles a clear fall."""
    ceiling = edges.ceiling_of(test, TRIMMED)
    if ceiling < LARGEST:
        line, fewest = edges.line_of(test, TRIMMED), int(rank_position(finite, test.quantile)) + 1.0
        age = test.count - (line.x0 + line.centre)
        worst = least_favourable(line, fewest, max(age, test.capacity - age))
        if line.n >= fewest and shows_progress(worst, test.score, test.least_fall):
            return True
    cutoff = stream_kernels.cutoff(test, 0)
    if cutoff != ceiling:
        edges.start_over(test, TRIMMED, cutoff)
    return shows_progress(edges.line_of(test, TRIMMED), test.score, test.least_fall)


def _restart(address: int) -> bool:
    _empty(record(address, TEST))
    return False


@on_values(layout="A")
def _replay(losses: np.ndarray, start: int, address: int, take_loss: int) -> int:
    """Up to the next decision. Returns the index after that, or 0 if there is none."""
    for i in range(start, len(losses)):
        if call_kernel(take_loss, np.bool_, (address, np.float64(losses[i]))):
            return i + 1
    return 0


TAKE_LOSS = Entry(_take_loss, TAKES_VALUE)
RESTART = Entry(_restart, types.boolean(types.int64))
