"""Revises plain fits for correlated noise."""

from typing import Any

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats import correlation
from fastslope._stats.correlation import Scatter
from fastslope._stats.cuda.statistics import (
    PART,
    WARP,
    Tables,
    divide_up,
    for_each,
    program,
    row_arguments,
)

BLOCKS = int(correlation.block_count(np.inf))

_FORMULAS = (
    (correlation.block_count, float),
    (correlation.inflation, float, float, Scatter),
    (correlation.student_probabilities, float, float, float),
)


def correlation_program(dtype: Any, uneven: bool = False) -> Program:
    return program("correlation.cu", dtype, 128, _FORMULAS, UNEVEN=uneven, BLOCKS=BLOCKS)


def revise(
    device: Gpu, series: Array, x: Array, cutoffs: Array, pushed: Array, tables: Tables
) -> None:
    """`tables` hold the plain fits to the values of `series` up to `cutoffs`, if there are any."""
    xp, (rows, size) = device.xp, series.shape
    code, parts = correlation_program(series.dtype, x is not None), max(divide_up(size, PART), 1)
    each_part = (rows * parts * WARP, *row_arguments(device, series, x), parts, cutoffs, pushed)
    kept, totals = None, xp.empty((rows, parts, 2 * BLOCKS + 2), np.float64)
    if parts > 1:
        kept = xp.empty((rows, parts), np.int64)
        for_each(code, device, "count_kept", *each_part, kept)
        kept = xp.ascontiguousarray(xp.cumsum(kept, 1))
    for_each(code, device, "sum_blocks", *each_part, kept, *tables, totals)
    totals = xp.ascontiguousarray(totals.sum(1)) if parts > 1 else totals
    for_each(code, device, "revise_fits", rows, totals, rows, *tables)


def student_negative(device: Gpu, slope: Array, stderr: Array, n: Array) -> Array:
    out = device.xp.empty(slope.shape, np.float64)
    inputs = map(device.xp.ascontiguousarray, (slope, stderr, n))
    code = correlation_program(out.dtype)
    for_each(code, device, "student_negative", out.size, *inputs, out.size, out)
    return out
