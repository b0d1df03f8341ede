"""Tells which files are pieces or copies of one run."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastslope.logs._log import EVENTS, Log

Run = tuple[list[Path], Log]

_DATE_OR_NUMBER = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-[^/\\]*|\d+")  # SummaryWriter adds the host


def joined(logs: dict[Path, Log]) -> list[Run]:
    """A folder's event files are one run, and so are numbered files that carry on each other."""
    runs: list[Run] = []
    latest: dict[object, int] = {}
    for file, log in logs.items():
        is_events = log.format == EVENTS
        series = log.column, _DATE_OR_NUMBER.sub("", str(file.parent if is_events else file))
        index = latest.get(file.parent) if is_events else None
        if index is None and series in latest and _resumes(runs[latest[series]][1], log):
            index = latest[series]
        if index is None:
            index = len(runs)
            runs.append(([file], log))
        else:
            runs[index] = [*runs[index][0], file], _appended(runs[index][1], log)
        latest[series] = latest[file.parent if is_events else None] = index
    return runs


def _resumes(earlier: Log, later: Log) -> bool:
    """Whether a log begins in the latter half of another, or right after it."""
    if not (earlier.step_column and later.step_column) or len(later.steps) < 2:
        return False
    steps = earlier.steps[(0, *earlier.restarts)[-1] :]
    stride = np.diff(earlier.steps).max(initial=0)
    is_fresh = later.steps[0] <= 1.5 * (later.steps[1] - later.steps[0])
    return not is_fresh and (steps[0] + steps[-1]) / 2 < later.steps[0] <= steps[-1] + 2 * stride


def _appended(earlier: Log, later: Log) -> Log:
    """What a resumed run does again replaces the earlier entries. From the start, it restarts."""
    start = (0, *earlier.restarts)[-1]
    kept = start + int(np.searchsorted(earlier.steps[start:], later.steps[0]))
    restarts, bad = earlier.restarts, later.bad_gradients
    if kept == start:
        kept = len(earlier.losses)
        restarts += (kept,)
    return replace(
        later,
        losses=np.r_[earlier.losses[:kept], later.losses],
        steps=np.r_[earlier.steps[:kept], later.steps],
        bad_gradients=None if bad is None else np.r_[np.zeros(kept, bool), bad],
        restarts=(*restarts, *(kept + index for index in later.restarts)),
    )


def distinct(runs: list[Run]) -> list[Run]:
    """Without the logs that only repeat the start of another, as each checkpoint's does."""

    def repeats(index: int, other: int) -> bool:
        (files, short), (other_files, long) = runs[index], runs[other]
        # Two runs with one seed are logged alike, and side by side.
        is_twin = files[0].name == other_files[0].name and "checkpoint" not in str(files[0].parent)
        is_twin |= short.format == long.format and files[0].parent == other_files[0].parent
        is_twin |= short.format == long.format == EVENTS
        start = long.losses[: len(short.losses)]
        return not is_twin and np.allclose(short.losses, start, 1e-3, 1e-4, equal_nan=True)

    kept: list[int] = []
    for index in sorted(range(len(runs)), key=lambda index: -len(runs[index][1].losses)):
        if not any(repeats(index, other) for other in kept):
            kept.append(index)
    return [runs[index] for index in sorted(kept)]
