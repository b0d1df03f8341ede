"""Streaming trend tests that schedule, roll back and stop training, with fused update kernels."""

from fastslope.autopilot import Autopilot
from fastslope.counts import (
    count_steps_without_decrease,
    count_steps_without_decrease_robust,
    count_steps_without_increase,
)
from fastslope.divergence import DivergenceDetector
from fastslope.events import Event
from fastslope.running_quantile import RunningQuantile
from fastslope.running_trend import RunningTrend
from fastslope.scheduler import PlateauScheduler
from fastslope.series import (
    fit,
    probability_that_sequence_is_increasing,
    rolling_fit,
    rolling_quantile,
    rolling_slope,
)
from fastslope.state import load, save
from fastslope.trend import Trend

__all__ = [
    "Autopilot",
    "DivergenceDetector",
    "Event",
    "PlateauScheduler",
    "RunningQuantile",
    "RunningTrend",
    "Trend",
    "count_steps_without_decrease",
    "count_steps_without_decrease_robust",
    "count_steps_without_increase",
    "fit",
    "load",
    "probability_that_sequence_is_increasing",
    "rolling_fit",
    "rolling_quantile",
    "rolling_slope",
    "save",
]
