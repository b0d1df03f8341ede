"""Reads, judges and draws the logs of runs that already exist. Needs the `cli` extra."""

from fastslope.logs._log import Log, LogError
from fastslope.logs._plot import plot
from fastslope.logs._read import read_log
from fastslope.logs._report import Report, report

__all__ = ["Log", "LogError", "Report", "plot", "read_log", "report"]
