"""Reads, judges and draws the logs of runs that already exist. Needs the `cli` extra."""

from fastslope._core.state import publish
from fastslope.logs._compare import Comparison, compare
from fastslope.logs._log import Log, LogError
from fastslope.logs._plot import plot
from fastslope.logs._report import Report, report
from fastslope.logs._runs import read_log

__all__ = ["Comparison", "Log", "LogError", "Report", "compare", "plot", "read_log", "report"]

publish(__name__, *(globals()[name] for name in __all__))
