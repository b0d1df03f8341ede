"""The scheduler's window, tests and decisions, all in device memory."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from fastslope._compile.cuda.function import record_dtype
from fastslope._compile.cuda.program import Program
from fastslope._control.plateau import Plateau, Policy, after_plateau, shows_progress
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._core.state import State
from fastslope._stats.cuda.statistics import FLOAT64, as_losses, program, threads_for
from fastslope._stats.cuda.streams import ring_state
from fastslope._stats.line import Line
from fastslope._stats.store import as_ring

HELD = 4096  # decisions that can wait on the device to be collected

_FORMULAS = ((shows_progress, Line, float, float), (after_plateau, float, float, float))


class Tally(NamedTuple):
    count: int  # type: ignore[assignment]
    steps: int
    done: int
    plateaus: int


def schedule_program(threads: int) -> Program:
    structs = {kind.__name__: kind for kind in (Line, Policy, Plateau, Tally)}
    return program("schedule.cu", FLOAT64, threads, _FORMULAS, HELD=HELD, **structs)


class PlateauTest:
    """It loads in place, as a captured graph may point to its memory."""

    def __init__(self, device: Gpu, patience: int, rate: Array) -> None:
        xp, self.device = device.xp, device
        self._policy = xp.zeros(record_dtype(Policy).itemsize, np.uint8)
        self._progress = xp.zeros(len(Tally._fields), np.int64)
        self._ring = xp.zeros((1, patience), np.float64)
        self._plateaus = xp.zeros((HELD, record_dtype(Plateau).itemsize), np.uint8)
        self._code = schedule_program(threads_for(patience))
        pointers = (self._policy, self._progress, self._ring, rate, self._plateaus)
        self._take = self._code.bind(device, "take_losses", 1, *pointers)
        self._collected = 0
        self._waiting: list[Plateau] = []

    def step(self, loss: Any) -> bool:
        self._take(1, *as_losses(loss))
        return False

    def replay(self, losses: Array) -> None:
        """In chunks too short to make more decisions than the device can hold."""
        chunk = min(HELD * self._ring.size, 2**16)
        for start in range(0, len(losses), chunk):
            self._waiting = self.collect()
            part = losses[start : start + chunk]
            self._take(len(part), *as_losses(part))

    def restart(self) -> None:
        self._code.launch(self.device, "restart", 1, self._progress)

    def _read(self) -> Tally:
        return Tally(*self.device.to_host(self._progress).tolist())

    def collect(self) -> list[Plateau]:
        made = self._read().plateaus
        plateaus, self._waiting = self._waiting, []
        first, self._collected = self._collected, made
        if made - first > HELD:
            lost = made - first - HELD
            warnings.warn(
                f"the {lost:,} oldest events were overwritten before a poll", stacklevel=3
            )
        if made > first:
            records = self.device.to_host(self._plateaus).view(record_dtype(Plateau))
            for index in range(max(first, made - HELD), made):
                step, lr, stop, line, origin = records[index % HELD].item()
                plateaus.append(Plateau(step, lr, stop, Line(*line), origin))
        return plateaus

    def done(self) -> bool:
        return bool(self._read().done)

    def values(self) -> Array:
        return self.device.xp.asarray(self._state()["values"])

    def _state(self) -> State:
        count, steps, done, _ = self._read()
        window = ring_state(self.device.to_host(self._ring), max(count, 0))
        return {**window, "steps": steps, "done": bool(done)}

    def _load(self, state: State) -> None:
        self._policy.set(np.array([state["policy"]], record_dtype(Policy)).view(np.uint8))
        self._ring.set(as_ring(state["values"], state["count"], np.zeros(self._ring.shape)))
        count = state["count"] - state["warmup_left"]
        self._progress.set(np.array(Tally(count, state["steps"], state["done"], 0), np.int64))
        self._collected, self._waiting = 0, []
