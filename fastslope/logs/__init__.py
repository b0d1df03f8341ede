"""Reads, judges and draws the logs of runs that already exist. Needs the `cli` extra."""

from fastslope.logs._log import Log, LogError
from fastslope.logs._read import read_log

__all__ = ["Log", "LogError", "read_log"]
