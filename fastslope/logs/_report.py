"""Judges a run from its losses."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fastslope._control.divergence import DivergenceDetector
from fastslope._control.events import Event
from fastslope._control.scheduler import PlateauScheduler
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope._stats.counts import count_steps_without_decrease
from fastslope._stats.series import fit
from fastslope._stats.trend import Trend
from fastslope.logs._log import Log, as_log
from fastslope.logs._read import read_log
from fastslope.logs._wording import describe

Verdict = Literal["improving", "flat", "rising", "diverged", "too short to judge"]

FEWEST = 20
_SURE = 0.99
_TRIMMED = 0.1  # as the scheduler trims
_NEGLIGIBLE = 1e-3
_REPLAYED_RUNS = 100


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The verdict on a log's last run. `print` it, or take `as_dict()`.

    Attributes:
        log: The series that was judged.
        verdict: "improving", "flat", "rising", "diverged" or "too short to judge".
        reason: Why, in words.
        window: The scheduler's patience, in entries.
        fitted: The indices of the entries behind `trend`.
        trend: Their fit against the log's steps, leaving out the largest tenth.
        steps_without_decrease: `count_steps_without_decrease` of the last run, in entries.
        events: What a scheduler would have done. Each `step` counts the log's entries from 1.
        alarms: The indices of the entries at which a divergence detector would have fired.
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

    def as_dict(self) -> dict[str, Any]:
        """Plain data for strict JSON: what is unknown or not finite is None."""
        log, trend = self.log, self.trend
        is_finite = np.isfinite(log.losses)
        finite = log.losses[is_finite]

        def step(index: Any) -> int | float:
            value = float(log.steps[index])
            return int(value) if value.is_integer() and abs(value) < 2**53 else value

        statistics = {
            name: value if math.isfinite(value := getattr(trend, name)) else None
            for name in ("slope", "stderr", "p_decreasing", "p_increasing")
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
    """Judges a log's path or binary file, a `Log`, or a sequence of losses.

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
        usable = start + np.flatnonzero(np.isfinite(run))
        patience = window or min(max(len(usable) // 4, FEWEST), MAX_WINDOW)
        if len(run) >= patience:
            plateaus = PlateauScheduler(1.0, patience=patience).extend(run)
            events += [replace(event, step=start + event.step) for event in plateaus]
        alarms += [start + index for index in _detector(len(run)).extend(run)]

    fitted = usable[-patience:]
    trend = _fit(log, fitted)
    if window is None and not _is_sure(trend) and len(usable) >= 4 * FEWEST:
        # Noise can hide a slow trend. The last half speaks unless the last quarter contradicts it.
        longer = _fit(log, usable[-2 * patience :])
        if _is_sure(longer) and 1 - _SURE < trend.probability_slope_below(longer.slope) < _SURE:
            fitted, trend = usable[-2 * patience :], longer
    rises = [index - start for index in alarms if index >= start]
    verdict, reason = _judge(run, fitted - start, trend, log.steps[start:], rises, window)
    stalled = count_steps_without_decrease(run)
    return Report(log, verdict, reason, patience, fitted, trend, stalled, (*events,), (*alarms,))


def _fit(log: Log, entries: np.ndarray) -> Trend:
    return fit(log.losses[entries], x=log.steps[entries], quantile_discard=_TRIMMED)


def _is_sure(trend: Trend) -> bool:
    return max(trend.p_decreasing, trend.p_increasing) > _SURE


def _detector(length: int) -> DivergenceDetector:
    """Each entry of a short log stands for many steps, so fewer of them make a lasting rise."""
    return DivergenceDetector(
        window=min(max(length // 4, 16), 100), patience=min(max(length // 10, 6), 36)
    )


def _judge(
    run: np.ndarray,
    fitted: np.ndarray,
    trend: Trend,
    steps: np.ndarray,
    alarms: list[int],
    window: int | None,
) -> tuple[Verdict, str]:
    is_finite = np.isfinite(run)
    finite = run[is_finite]
    gaps = np.diff(np.flatnonzero(np.r_[True, is_finite, True])) - 1
    # A column that is filled in now and then has gaps all along; a failure is a longer one.
    if gaps[-1] and (np.count_nonzero(gaps[:-1]) < 3 or gaps[-1] > gaps[:-1].max()):
        return "diverged", f"the loss ends with {gaps[-1]:,} NaN or infinite entries"

    needed = window or FEWEST
    if len(finite) < needed:
        return (
            "too short to judge",
            f"the run has {len(finite):,} finite losses of {needed:,} needed",
        )

    span = f"the last {len(fitted):,} entries"
    level = float(np.median(run[fitted]))
    change = abs(trend.slope * (steps[fitted[-1]] - steps[fitted[0]]))
    # Measured against both, so that neither an offset nor a steep start hides real progress.
    moving = change > _NEGLIGIBLE * min(abs(level), 10 * abs(float(finite[0]) - level))
    rising = moving and trend.p_increasing > _SURE
    falling = moving and trend.p_decreasing > _SURE

    if blown := _unrecovered(run, alarms):
        return "diverged", blown
    if falling:
        return "improving", f"the loss falls over {span}"
    if rising:
        return "rising", f"the loss goes up over {span}"
    if not run[fitted].any():
        return "flat", f"{span} are exactly 0, which is how some trainers log a NaN"
    if _is_sure(trend):
        return "flat", f"the loss moves by less than {_NEGLIGIBLE:.1%} over {span}"
    return "flat", f"no fall or rise stands out from the noise of {span}"


def _unrecovered(run: np.ndarray, alarms: list[int]) -> str | None:
    """Words for a rise that set off the detector, if the loss has not come back from it."""
    lasting = [index for index in alarms if math.isfinite(run[index])]
    if not lasting:
        return None
    finite = run[np.isfinite(run)]
    size = min(max(len(finite) // 20, 3), 100)
    blocks = finite[len(finite) % size :].reshape(-1, size)
    levels = np.median(blocks, axis=1)
    best = int(levels.argmin())
    noise = levels[best] - np.quantile(blocks[best], 0.1)
    now = float(np.median(finite[-min(size, 12) :]))
    excess, fall = now - levels[best], levels[: best + 1].max() - levels[best]
    after_best = np.isfinite(run[: lasting[-1]]).sum() >= len(finite) % size + best * size
    if not after_best or excess <= max(4 * noise, 0.1 * fall):
        return None
    # A steady climb is a rise. It takes a jump, or a manifold growth, to be a divergence.
    jump = np.diff(np.append(levels[best:], now))
    abrupt = max(jump.max(), (jump[1:] + jump[:-1]).max(initial=0)) > excess / 2
    if not abrupt and now < 10 * abs(levels[best]):
        return None
    return f"the loss went up from {levels[best]:.4g} to {now:.4g} and has not come back"
