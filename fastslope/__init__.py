"""Streaming trend tests that schedule, roll back and stop training, with fused update kernels."""

from fastslope.autopilot import Autopilot
from fastslope.averages import EMA, SWA, Polyak
from fastslope.counts import (
    count_steps_without_decrease,
    count_steps_without_decrease_robust,
    count_steps_without_increase,
)
from fastslope.divergence import DivergenceDetector
from fastslope.events import Event
from fastslope.flat import flatten
from fastslope.optimizer import Optimizer
from fastslope.rules import SGD, AdaGrad, Adam, AdamW, RMSProp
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
from fastslope.svrg import SVRG
from fastslope.trend import Trend

__all__ = [
    "EMA",
    "SGD",
    "SVRG",
    "SWA",
    "AdaGrad",
    "Adam",
    "AdamW",
    "Autopilot",
    "DivergenceDetector",
    "Event",
    "Optimizer",
    "PlateauScheduler",
    "Polyak",
    "RMSProp",
    "RunningQuantile",
    "RunningTrend",
    "Trend",
    "count_steps_without_decrease",
    "count_steps_without_decrease_robust",
    "count_steps_without_increase",
    "fit",
    "flatten",
    "load",
    "probability_that_sequence_is_increasing",
    "rolling_fit",
    "rolling_quantile",
    "rolling_slope",
    "save",
]
