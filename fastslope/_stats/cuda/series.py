"""Whole-series statistics of the rows of a two-dimensional float array, with any strides."""

from typing import Any, NamedTuple

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats.cuda.correlation import revised, student_negative
from fastslope._stats.cuda.rolling import rolling_fit, rolling_quantile, rolling_slope
from fastslope._stats.cuda.statistics import (
    LINE,
    WARP,
    Tables,
    for_each,
    program,
    threads_for,
    trend_tables,
)

__all__ = [
    "count_stalled",
    "fit",
    "probability_negative",
    "rolling_fit",
    "rolling_quantile",
    "rolling_slope",
    "student_negative",
]

# A long row is shared among blocks in parts, and among threads in runs, of at least these lengths.
FIT_PART, SELECT_PART, RUN = 2048, 16384, 64
MAX_PARTS, MAX_RUNS = 4096, 65536


class Runs(NamedTuple):
    rows: int
    size: int
    runs: int  # in each row
    length: int  # of a run


def counts_program(dtype: Any, threads: int) -> Program:
    return program("counts.cu", dtype, threads, Runs=Runs)


def _parts(size: int, length: int) -> int:
    return min(max(-(-size // length), 1), MAX_PARTS)


def select_rows(device: Gpu, series: Array, quantile: float) -> Array:
    """Of the finite values in each row of a contiguous array."""
    xp, (rows, size) = device.xp, series.shape
    code, parts = program("select.cu", series.dtype, threads_for(size)), _parts(size, SELECT_PART)
    cutoffs = xp.empty(rows, np.float64)
    if parts == 1:
        code.launch(device, "select_rows", rows, series, size, quantile, cutoffs)
        return cutoffs
    searches, totals = xp.zeros((rows, 2), np.int64), xp.zeros((rows, 256), np.uint64)
    for shift in range(56, -1, -8):
        code.launch(
            device, "tally_parts", rows * parts, series, size, parts, searches, shift, totals
        )
        code.launch(device, "narrow_rows", rows, searches, shift, totals, quantile, cutoffs)
    return cutoffs


def summarise(
    device: Gpu, series: Array, x: Array, quantile: float, pushed: Array
) -> tuple[Array, int, int]:
    """The summaries of each row's parts, the size of a row, and how many parts it has."""
    xp, (rows, size) = device.xp, series.shape
    series, x = xp.ascontiguousarray(series), None if x is None else xp.ascontiguousarray(x)
    cutoffs = select_rows(device, series, quantile) if quantile < 1 else None
    parts, x_step = _parts(size, FIT_PART), size if x is not None and len(x) > 1 else 0
    summaries = xp.empty((rows, parts, LINE + 1), np.float64)
    arguments = (series, size, parts, cutoffs, x, x_step, pushed, summaries)
    program("fit.cu", series.dtype, WARP).launch(
        device, "summarise_parts", rows * parts, *arguments
    )
    return summaries, size, parts


def fit(device: Gpu, series: Array, x: Array, quantile: float, correlated: bool = False) -> Tables:
    tables = fit_rings(device, series, x, quantile, None)
    if not correlated:
        return tables
    series = device.xp.ascontiguousarray(series)
    cutoffs = select_rows(device, series, quantile) if quantile < 1 else None
    return revised(device, series, x, cutoffs, tables)


def fit_rings(device: Gpu, series: Array, x: Array, quantile: float, pushed: Array) -> Tables:
    """With `pushed`, each row is a ring buffer that has taken that many values."""
    tables = trend_tables(device, len(series))
    parts = summarise(device, series, x, quantile, pushed)
    code = program("fit.cu", series.dtype, WARP)
    code.launch(device, "write_fits", len(series), *parts, pushed, *tables)
    return tables


def count_stalled(
    device: Gpu, series: Array, score: float, sign: float, quantile: float | None
) -> Array:
    """The longest suffix where `sign * y` does not fall. With a `quantile`, ranks are closed."""
    xp, (rows, size) = device.xp, series.shape
    counts, anchors = xp.full(rows, size, np.int64), xp.full(rows, size, np.int64)
    if size == 0:
        return counts
    series = xp.ascontiguousarray(series)
    cutoffs = None if quantile is None else select_rows(device, series, quantile)
    length = max(RUN, -(-size // MAX_RUNS))
    layout = Runs(rows, size, -(-size // length), length)
    code = counts_program(series.dtype, threads_for(layout.runs))
    runs, shared, z2 = rows * layout.runs, (series, layout, cutoffs, anchors), score * score
    sums = xp.empty((runs, 8), np.float64)
    for_each(code, device, "find_anchors", runs, *shared, counts)
    for_each(code, device, "sum_runs", runs, *shared, sign, sums)
    code.launch(device, "scan_runs", rows, layout, z2, sums, counts)
    for_each(code, device, "test_runs", runs, *shared, sign, z2, sums, counts)
    return counts


def probability_negative(device: Gpu, slope: Array, stderr: Array) -> Array:
    out = device.xp.empty(slope.shape, np.float64)
    inputs = map(device.xp.ascontiguousarray, (slope, stderr))
    code = program("fit.cu", out.dtype, WARP)
    for_each(code, device, "probability_negative", out.size, *inputs, out.size, out)
    return out
