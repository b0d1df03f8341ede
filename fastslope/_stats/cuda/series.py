"""Whole-series statistics of the rows of a two-dimensional float array, with any strides."""

from fastslope._stats.cuda.correlation import student_negative
from fastslope._stats.cuda.counts import count_stalled
from fastslope._stats.cuda.fits import fit, probability_negative
from fastslope._stats.cuda.rolling import rolling_fit, rolling_quantile, rolling_slope

__all__ = [
    "count_stalled",
    "fit",
    "probability_negative",
    "rolling_fit",
    "rolling_quantile",
    "rolling_slope",
    "student_negative",
]
