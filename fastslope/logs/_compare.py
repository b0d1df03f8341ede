"""Sets several runs side by side."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastslope.logs._report import Report, report
from fastslope.logs._runs import read_all
from fastslope.logs._verdict import SURE
from fastslope.logs._wording import tabulate


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The `Report` of each run, by its name. `print` it, or take `as_dict()`."""

    reports: dict[str, Report]

    @property
    def best(self) -> str | None:
        """The run with the lowest final level, of those that have one and have not diverged."""
        levels = {name: it.level for name, it in self.reports.items() if math.isfinite(it.level)}
        return min(levels, key=levels.__getitem__, default=None)

    def as_dict(self) -> dict[str, Any]:
        """Each run's facts, and how far its final level is above the best run's."""
        best = self.best
        runs = []
        for name, ours in self.reports.items():
            gap: dict[str, Any] = dict.fromkeys(("gap", "gap_stderr", "gap_is_real"))
            if best not in (None, name) and math.isfinite(ours.level):
                theirs = self.reports[best or ""]
                size = ours.level - theirs.level
                error = math.hypot(ours.level_stderr, theirs.level_stderr)
                gap = dict(zip(gap, (size, error, size > SURE * error), strict=True))
            runs.append({"name": name, **ours.as_dict(), **gap})
        return {"best": best, "runs": runs}

    def __repr__(self) -> str:
        return tabulate(self.as_dict())


def compare(sources: Any, column: str | None = None, *, window: int | None = None) -> Comparison:
    """Judges the runs in a folder, in a list of logs and folders, or in a dict of named sources.

    A dict's values are whatever `report` takes.

    >>> steps = range(1, 100)
    >>> compare({"slow": [1 / t**0.5 for t in steps], "fast": [1 / t for t in steps]}).best
    'fast'
    """
    if isinstance(sources, Mapping):
        reports = {str(name): report(it, column, window=window) for name, it in sources.items()}
    else:
        logs = read_all([sources] if isinstance(sources, str | os.PathLike) else sources, column)
        reports = {name: report(log, window=window) for name, log in logs.items()}
    if not reports:
        raise ValueError("sources holds no run")
    return Comparison(reports)
