"""The least-squares summary behind every statistic, as arithmetic that both back ends compile.

Summaries are only ever merged, never subtracted, so a huge value leaves no trace once it is gone.
Each one describes its points by their residuals from a reference line through one of them. The
residuals are as small as the noise, however large the offset or steep the slope.
"""

import math
from typing import NamedTuple

from fastslope._compile.jit import inlined, jitable
from fastslope.ops import erfc, fma, maximum, sqrt, where


class Line(NamedTuple):
    """The fit `y0 + slope*(x - x0) + level + correction*(x - x0 - centre)` to `n` points."""

    n: float
    x0: float
    y0: float
    slope: float
    level: float
    correction: float
    centre: float  # the mean of x - x0
    spread: float  # the sum of squared deviations of x
    norm: float  # the root of the sum of squared residuals, whose square could overflow


class Sums(NamedTuple):
    """Sums over points, of x - x0 and of the residuals r from a reference line."""

    n: float
    x: float
    xx: float
    r: float
    xr: float
    rr: float


EMPTY = Line(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@jitable
def point(x: float, y: float) -> Line:
    return Line(1.0, x, y, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@jitable
def shifted(line: Line, dx: float) -> Line:
    n, x0, y0, slope, level, correction, centre, spread, norm = line
    return Line(n, x0 + dx, y0, slope, level, correction, centre, spread, norm)


def negated(line: Line) -> Line:
    n, x0, y0, slope, level, correction, centre, spread, norm = line
    return Line(n, x0, -y0, -slope, -level, -correction, centre, spread, norm)


@inlined
def residual(dx: float, y: float, y0: float, slope: float) -> float:
    """`y - y0 - slope*dx`, rounded as the small result is rather than as its large terms are."""
    rise = y - y0
    back = rise - y
    return fma(-slope, dx, rise) + ((y - (rise - back)) - (y0 + back))


@inlined
def from_sums(x0: float, y0: float, slope: float, sums: Sums) -> Line:
    """Accurate when the reference line runs close to the points."""
    count = maximum(sums.n, 1.0)
    centre = sums.x / count
    level = sums.r / count
    spread = sums.xx - sums.x * centre
    covariance = sums.xr - sums.r * centre
    correction = covariance / where(spread > 0, spread, math.inf)
    squares = sums.rr - sums.r * level - covariance * correction
    return Line(
        sums.n, x0, y0, slope, level, correction, centre, spread, sqrt(maximum(squares, 0.0))
    )


@inlined
def to_sums(line: Line) -> tuple[float, Sums]:
    """The inverse of `from_sums`, with the fitted slope for the reference line's."""
    n, _, _, old_slope, level, correction, centre, spread, norm = line
    slope = old_slope + correction
    level, correction = (old_slope - slope) * centre + level, (old_slope - slope) + correction
    x, covariance = n * centre, correction * spread
    squares = norm * norm + n * level * level + correction * covariance
    return slope, Sums(n, x, spread + x * centre, n * level, covariance + x * level, squares)


@jitable
def merge(a: Line, b: Line) -> Line:
    """The summary of two sets of points, which may interleave.

    The slope is a weighted mean of three: each set's own, and the one between their centres.
    The squared residuals are the sets' own plus what those three slopes disagree by.
    """
    n = a.n + b.n
    share = b.n / maximum(n, 1.0)
    gap = b.x0 - a.x0
    dx = gap + (b.centre - a.centre)
    weight = a.n * share
    spread = a.spread + b.spread + weight * dx * dx
    inverse = 1.0 / where(spread > 0, spread, math.inf)
    for_a, for_b, for_rise = a.spread * inverse, b.spread * inverse, weight * dx * inverse

    rise = (b.y0 - a.y0) + (b.slope * b.centre + b.level) - (a.slope * a.centre + a.level)
    slope = for_a * (a.slope + a.correction) + for_b * (b.slope + b.correction) + for_rise * rise

    # The same mean again, of what that rounded slope leaves over.
    correction_a, correction_b = (a.slope - slope) + a.correction, (b.slope - slope) + b.correction
    level_a = (a.slope - slope) * a.centre + a.level
    level_b = (b.slope - slope) * b.centre + b.level + residual(gap, b.y0, a.y0, slope)
    step = level_b - level_a
    correction = for_a * correction_a + for_b * correction_b + for_rise * step

    off_a, off_b, off_step = (
        correction_a - correction,
        correction_b - correction,
        step - correction * dx,
    )
    size = maximum(a.norm + b.norm + abs(off_a) + abs(off_b) + abs(off_step), 1e-300)
    unit = 1.0 / size
    squares = (
        (_square(a.norm * unit) + _square(b.norm * unit))
        + (a.spread * _square(off_a * unit) + b.spread * _square(off_b * unit))
        + weight * _square(off_step * unit)
    )
    level, centre = level_a + share * step, a.centre + share * dx
    both = Line(n, a.x0, a.y0, slope, level, correction, centre, spread, size * sqrt(squares))
    return where(a.n == 0, b, where(b.n == 0, a, both))


@jitable
def _square(value: float) -> float:
    return value * value


@jitable
def mean(line: Line) -> float:
    return line.y0 + (line.slope * line.centre + line.level)


@inlined
def estimates(line: Line, origin: float) -> tuple[float, float, float, float]:
    """The slope, the intercept at x = `origin`, sigma and the slope's standard error."""
    sloped = line.spread > 0
    slope = where(sloped, line.slope + line.correction, math.nan)
    dx = origin - line.x0
    intercept = fma(line.slope, dx, line.y0) + (line.level + line.correction * (dx - line.centre))
    width = sqrt(where(sloped, line.spread, math.nan))
    # Far below the rounding of the values themselves, what is left is our own.
    norm = where(line.norm < 1e-22 * abs(slope) * width, 0.0, line.norm)
    sigma = norm / sqrt(where(sloped & (line.n > 2), line.n - 2.0, math.nan))
    return slope, where(sloped, intercept, math.nan), sigma, sigma / width


@inlined
def centroid(line: Line, origin: float) -> tuple[float, float]:
    """The mean of x, counted from `origin`, and the line's value at that rounded position."""
    start = line.x0 - origin
    centre = where(line.n > 0, start + line.centre, math.nan)
    dx = centre - start
    return centre, fma(line.slope, dx, line.y0) + (
        line.level + line.correction * (dx - line.centre)
    )


@inlined
def score(slope: float, stderr: float) -> float:
    """How many standard errors the slope is from zero: 0 where there is no evidence."""
    size = where(stderr == 0, abs(slope) * math.inf, abs(slope) / where(stderr == 0, 1.0, stderr))
    return where(size > 0, size, 0.0)


@inlined
def sides(slope: float, tail: float) -> tuple[float, float]:
    return where(slope < 0, 1.0 - tail, tail), where(slope < 0, tail, 1.0 - tail)


@inlined
def probabilities(slope: float, stderr: float) -> tuple[float, float]:
    """That the true slope is below zero, and above."""
    return sides(slope, 0.5 * erfc(score(slope, stderr) * 0.7071067811865476))
