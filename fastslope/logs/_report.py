"""Judges a run from its losses."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastslope._control.divergence import DivergenceDetector
from fastslope._control.events import Event
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope._stats.counts import count_steps_without_decrease
from fastslope._stats.trend import Trend
from fastslope.logs._log import Log, as_log
from fastslope.logs._replay import plateaus
from fastslope.logs._runs import read_log
from fastslope.logs._verdict import FEWEST, Verdict, judge
from fastslope.logs._wording import describe

_REPLAYED_RUNS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The verdict on a log's last run. `print` it, or take `as_dict()`.

    Attributes:
        log: The series that was judged.
        verdict: "improving", "flat", "never learned", "rising", "diverged" or "too short to judge".
        reason: Why, in words.
        window: The scheduler's patience, in entries.
        fitted: The indices of the entries behind `trend`.
        trend: Their fit against the log's steps, leaving out the largest tenth.
        steps_without_decrease: `count_steps_without_decrease` of the last run, in entries.
        events: What a scheduler would have done. Each `step` counts the log's entries from 1.
        alarms: The indices of the entries at which a divergence detector would have fired.
        level: Where the loss ends, with its noise averaged out. NaN if it diverged or is too short.
        level_stderr: That level's standard error.
        hidden_fall: Where no trend was found, the largest fall over `fitted` that the data allow.
    """

    log: Log
    verdict: Verdict
    reason: str
    window: int
    fitted: np.ndarray
    trend: Trend
    steps_without_decrease: int
    events: tuple[Event, ...]
    alarms: tuple[int, ...]
    level: float = math.nan
    level_stderr: float = math.nan
    hidden_fall: float = math.nan

    def as_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: what is unknown or not finite is None."""
        log, trend = self.log, self.trend
        is_finite = np.isfinite(log.losses)
        finite = log.losses if is_finite.all() else log.losses[is_finite]

        def step(index: Any) -> int | float:
            value = float(log.steps[index])
            return int(value) if value.is_integer() and abs(value) < 2**53 else value

        statistics = {
            name: float(value) if math.isfinite(value := getattr(owner, name)) else None
            for owner, names in (
                (trend, ("slope", "stderr", "p_decreasing", "p_increasing")),
                (self, ("level", "level_stderr", "hidden_fall")),
            )
            for name in names
        }
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "format": log.format,
            "column": log.column,
            "step_column": log.step_column,
            "n": len(finite),
            "first": float(finite[0]) if len(finite) else None,
            "last": float(finite[-1]) if len(finite) else None,
            "best": float(finite.min()) if len(finite) else None,
            "last_step": step(-1),
            "window": self.window,
            "fitted": len(self.fitted),
            **statistics,
            "steps_without_decrease": self.steps_without_decrease,
            "scheduler": [{"kind": e.kind, "step": step(e.step - 1)} for e in self.events],
            "detector": [{"step": step(index)} for index in self.alarms],
            "restarts": [
                {"entry": index + 1, "from_step": step(index - 1), "to_step": step(index)}
                for index in log.restarts
            ],
            "nonfinite": len(is_finite) - len(finite),
            "first_nonfinite_step": None if is_finite.all() else step(is_finite.argmin()),
            "notes": list(log.notes),
        }

    def __repr__(self) -> str:
        return describe(self.as_dict())


def report(source: Any, column: str | None = None, *, window: int | None = None) -> Report:
    """Judges a log's path, folder or binary file, a `Log`, or a sequence of losses.

    Only the entries since the last restart are judged. `window` is how many of the latest to fit;
    by default a quarter of them, and at least 20.

    >>> report([1 / step for step in range(1, 100)]).verdict
    'improving'
    """
    if window is not None:
        window = checks.integer("window", window, 3, MAX_WINDOW)
    if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
        log = read_log(source, column)
    elif column is not None:
        raise ValueError("column picks a series from a file, but source is a series already")
    else:
        log = as_log(source)

    starts = [0, *log.restarts]
    events: list[Event] = []
    alarms: list[int] = []
    for start, end in list(zip(starts, [*starts[1:], None], strict=True))[-_REPLAYED_RUNS:]:
        run = log.losses[start:end]
        patience = window or min(max(int(np.isfinite(run).sum()) // 4, FEWEST), MAX_WINDOW)
        events += [replace(event, step=start + event.step) for event in plateaus(run, patience)]
        alarms += [start + index for index in _detector(len(run)).extend(run)]

    return Report(
        log=log,
        window=patience,
        steps_without_decrease=count_steps_without_decrease(run),
        events=tuple(events),
        alarms=tuple(alarms),
        **judge(log, patience, window is not None, alarms)._asdict(),
    )


def _detector(length: int) -> DivergenceDetector:
    """Each entry of a short log stands for many steps, so fewer of them make a lasting rise."""
    return DivergenceDetector(
        window=min(max(length // 4, 16), 100), patience=min(max(length // 10, 6), 36)
    )
