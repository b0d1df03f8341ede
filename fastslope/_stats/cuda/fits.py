"""Fits to whole rows."""

from typing import Any

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats.cuda.correlation import revise
from fastslope._stats.cuda.select import select_rows
from fastslope._stats.cuda.statistics import (
    PART,
    SUMMARY,
    WARP,
    Tables,
    divide_up,
    for_each,
    program,
    row_arguments,
    trend_tables,
)

GROUP = 16  # summaries that one thread joins


def fit_program(dtype: Any, uneven: bool = False) -> Program:
    return program("fit.cu", dtype, 128, UNEVEN=uneven, GROUP=GROUP)


def summarise(
    device: Gpu, series: Array, x: Array, cutoffs: Array = None, pushed: Array = None
) -> tuple[Array, int, int, int]:
    """A few summaries for each row, the number of rows, how many each has, and a row's size."""
    xp, (rows, size) = device.xp, series.shape
    code = fit_program(series.dtype, x is not None)
    parts = max(divide_up(size, PART), 1) + (pushed is not None)
    summaries = xp.empty((rows, parts, SUMMARY), np.float64)
    arguments = (*row_arguments(device, series, x), parts, cutoffs, pushed, summaries)
    for_each(code, device, "summarise_parts", rows * parts * WARP, *arguments)
    while parts > GROUP:
        groups = divide_up(parts, GROUP)
        fewer = xp.empty((rows, groups, SUMMARY), np.float64)
        for_each(code, device, "join_parts", rows * groups, summaries, rows, parts, fewer)
        summaries, parts = fewer, groups
    return summaries, rows, parts, size


def fit(
    device: Gpu,
    series: Array,
    x: Array,
    quantile: float,
    correlated: bool = False,
    pushed: Array = None,
) -> Tables:
    """With `pushed`, each row is a ring buffer that has taken that many values."""
    series = device.xp.ascontiguousarray(series)
    cutoffs = select_rows(device, series, quantile) if quantile < 1 else None
    code = fit_program(series.dtype, x is not None)
    tables = trend_tables(device, len(series), correlated)
    summaries = summarise(device, series, x, cutoffs, pushed)
    for_each(code, device, "write_fits", len(series), *summaries, pushed, *tables)
    if correlated:
        revise(device, series, x, cutoffs, pushed, tables)
    return tables


def probability_negative(device: Gpu, slope: Array, stderr: Array) -> Array:
    out = device.xp.empty(slope.shape, np.float64)
    code, inputs = fit_program(out.dtype), map(device.xp.ascontiguousarray, (slope, stderr))
    for_each(code, device, "probability_negative", out.size, *inputs, out.size, out)
    return out
