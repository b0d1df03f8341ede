"""Streaming trend tests that schedule, roll back and stop training, with fused update kernels."""

from fastslope._control.autopilot.pilot import Autopilot
from fastslope._control.divergence import DivergenceDetector
from fastslope._control.events import Event
from fastslope._control.scheduler import PlateauScheduler
from fastslope._core.state import publish
from fastslope._core.state_file import load, save
from fastslope._fused.rows import SparseRows
from fastslope._optim.averages.kinds import EMA, SWA, Polyak
from fastslope._optim.flat import flatten
from fastslope._optim.optimizer import Optimizer
from fastslope._optim.rules import SGD, AdaGrad, Adam, AdamW, RMSProp
from fastslope._optim.svrg import SVRG
from fastslope._stats.counts import (
    count_steps_without_decrease,
    count_steps_without_decrease_robust,
    count_steps_without_increase,
)
from fastslope._stats.running_quantile import RunningQuantile
from fastslope._stats.running_trend import RunningTrend
from fastslope._stats.series import (
    fit,
    probability_that_sequence_is_increasing,
    rolling_fit,
    rolling_quantile,
    rolling_slope,
)
from fastslope._stats.trend import Trend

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
    "SparseRows",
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

publish(__name__, *(globals()[name] for name in __all__))
