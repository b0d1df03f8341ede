"""The summary of a run of values, in vectorised blocks."""

import sys
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fastslope._compile.jit import inlined, jitable
from fastslope._stats.line import (
    EMPTY,
    Line,
    Sums,
    centroid,
    estimates,
    from_sums,
    merge,
    point,
    probabilities,
    residual,
)
from fastslope.ops import isfinite, where

Tables = tuple[np.ndarray, np.ndarray]

LARGEST = sys.float_info.max  # the ceiling that keeps every finite value
BLOCK = 1024
# Between these magnitudes, sums of squares neither underflow nor overflow.
TINY, HUGE = 1e-100, 1e100
NOTHING = Sums(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@intrinsic
def accumulate(typing: Any, total: Any, term: Any) -> Any:
    """An addition that a loop may reorder, so that it vectorises without any other fast math."""
    real = types.float64
    return real(real, real), lambda context, builder, signature, args: builder.fadd(
        *args, flags=("reassoc", "contract")
    )


@jitable
def is_kept(value: float, ceiling: float) -> bool:
    return (value <= ceiling) & (value >= -LARGEST)


@jitable
def summarise(values: np.ndarray, first_x: float, ceiling: float, xs: np.ndarray) -> Line:
    """Of the finite values up to `ceiling`: at `xs`, or if that is empty at `first_x` and on."""
    line = EMPTY
    for start in range(0, len(values), BLOCK):
        block = slice(start, start + BLOCK)
        part = _summarise_block(values[block], first_x + start, ceiling, xs[block])
        line = merge(line, part) if start else part
    return line


@inlined
def position(index: int, first_x: float, xs: np.ndarray) -> float:
    # AVX2 converts only 32-bit integers in vectors.
    return xs[np.uintp(index)] if len(xs) else first_x + np.int32(index)


@inlined
def _summarise_block(values: np.ndarray, first_x: float, ceiling: float, xs: np.ndarray) -> Line:
    anchor = 0
    while anchor < len(values) and not is_kept(values[anchor], ceiling):
        anchor += 1
    if anchor == len(values):
        return EMPTY
    x0, y0 = position(anchor, first_x, xs), np.float64(values[anchor])
    line = EMPTY
    for _ in range(2):
        slope = line.slope + line.correction
        n = sx = sxx = sr = sxr = srr = size = 0.0
        for i in range(len(values)):
            y = np.float64(values[i])
            kept = is_kept(y, ceiling)
            dx = where(kept, position(i, first_x, xs) - x0, 0.0)
            r = where(kept, residual(dx, y, y0, slope) if slope else y - y0, 0.0)
            n = accumulate(n, where(kept, 1.0, 0.0))
            sx, sxx = accumulate(sx, dx), accumulate(sxx, dx * dx)
            sr, sxr, srr = accumulate(sr, r), accumulate(sxr, dx * r), accumulate(srr, r * r)
            size = accumulate(size, abs(r))
        if not (size == 0 or TINY < size < HUGE):
            line = EMPTY
            for i in range(len(values)):
                if is_kept(values[i], ceiling):
                    line = merge(line, point(position(i, first_x, xs), np.float64(values[i])))
            break
        line = from_sums(x0, y0, slope, Sums(n, sx, sxx, sr, sxr, srr))
        if line.norm * line.norm >= 1e-6 * srr:
            break  # otherwise the slope drowned the noise, and the next pass takes it out first
    return line


@inlined
def is_accurate(line: Line, sums: Sums) -> bool:
    """Of `from_sums`: no square has left the range, and the reference line runs close enough."""
    in_range = (sums.rr > TINY * TINY) & (sums.rr < HUGE * HUGE)
    exact = (sums.rr == 0) & (abs(line.y0) > TINY)
    return (in_range | exact) & (line.norm * line.norm >= 1e-6 * sums.rr)


@inlined
def with_point(sums: Sums, dx: float, y: float, y0: float, slope: float) -> Sums:
    r = residual(dx, np.float64(y), y0, slope)
    n, sx, sxx, sr, sxr, srr = sums
    return Sums(n + 1, sx + dx, sxx + dx * dx, sr + r, sxr + dx * r, srr + r * r)


@jitable
def count_finite(values: np.ndarray) -> int:
    count = 0
    for i in range(len(values)):
        count += isfinite(values[i])
    return count


@inlined
def read_line(row: np.ndarray, at: int) -> Line:
    return Line(
        row[at], row[at + 1], row[at + 2], row[at + 3], row[at + 4],
        row[at + 5], row[at + 6], row[at + 7], row[at + 8],
    )  # fmt: skip


@inlined
def write_line(row: np.ndarray, at: int, line: Line | Sums) -> None:
    for field in range(len(line)):
        row[at + field] = line[field]


@inlined
def trend_fields(line: Line, origin: float) -> tuple[float, ...]:
    slope, intercept, sigma, stderr = estimates(line, origin)
    below, above = probabilities(slope, stderr)
    centre, level = centroid(line, origin)
    return slope, intercept, sigma, stderr, below, above, centre, level


@jitable
def write_trend(
    counts: np.ndarray, fields: np.ndarray, at: int, line: Line, nonfinite: int, origin: float
) -> None:
    """Fills column `at` of the two tables that a `Trend` is made from."""
    counts[0, at], counts[1, at] = line.n, nonfinite
    values = trend_fields(line, origin)
    for field in range(len(values)):
        fields[field, at] = values[field]


def trend_tables(size: int, correlated: bool = False) -> Tables:
    return np.empty((2, size), np.int64), np.empty((8 + correlated, size))
