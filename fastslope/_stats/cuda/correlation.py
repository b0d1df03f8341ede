"""Revises plain fits for correlated noise. Array operations gather the sums that this needs."""

import sys

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats import correlation
from fastslope._stats.correlation import Scatter
from fastslope._stats.cuda.statistics import BLOCK, FLOAT64, Tables, for_each, program

_FORMULAS = (
    (correlation.block_count, float),
    (correlation.inflation, float, float, Scatter),
    (correlation.student_probabilities, float, float, float),
)


def correlation_program() -> Program:
    return program("correlation.cu", FLOAT64, BLOCK, _FORMULAS)


def revised(device: Gpu, series: Array, x: Array, cutoffs: Array, plain: Tables) -> Tables:
    """`plain` are the fits to the values of `series` up to `cutoffs`, which may be None."""
    xp, (rows, size), (counts, fields) = device.xp, series.shape, plain
    slope, sigma, centre, level = (fields[row][:, None] for row in (0, 2, 6, 7))
    y, ceiling = series.astype(np.float64), sys.float_info.max
    kept = xp.isfinite(y) & (y <= (ceiling if cutoffs is None else cutoffs[:, None]))
    dx = xp.where(kept, (xp.arange(size) if x is None else x) - centre, 0.0)
    r = xp.where(kept, (y - level - slope * dx) / sigma, 0.0)
    order = xp.argsort(xp.arange(size) + size * ~kept, axis=1)  # the kept values close ranks
    r, dx = xp.take_along_axis(r, order, 1), xp.take_along_axis(dx, order, 1)
    jumps = xp.where(xp.arange(1, max(size, 1)) < counts[0][:, None], xp.diff(r), 0.0)
    sums = (xp.cumsum(r, 1), xp.cumsum(dx, 1), (dx * dx).sum(1), (jumps * jumps).sum(1))
    fields = xp.concatenate((fields, fields[:1]))
    arguments = (*map(xp.ascontiguousarray, sums), rows, size, counts, fields)
    for_each(correlation_program(), device, "revise_fits", rows, *arguments)
    return counts, fields


def student_negative(device: Gpu, slope: Array, stderr: Array, n: Array) -> Array:
    out = device.xp.empty(slope.shape, np.float64)
    inputs = map(device.xp.ascontiguousarray, (slope, stderr, n))
    for_each(correlation_program(), device, "student_negative", out.size, *inputs, out.size, out)
    return out
