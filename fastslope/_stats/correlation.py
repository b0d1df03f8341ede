"""The standard error under correlated noise, as arithmetic that both back ends compile.

The kept values are cut into eight equal blocks. Long blocks are nearly independent, so the scatter
of their mean residuals measures the noise at the scale that matters to a slope.
"""

import math
from typing import NamedTuple

from fastslope._compile.jit import jitable
from fastslope._stats.line import score, sides
from fastslope.ops import maximum, minimum, sqrt, where


class Scatter(NamedTuple):
    """Of the residuals, in units of sigma."""

    between: float  # the sum of squares that the blocks' means account for
    leverage: float  # the share of the spread of x that they account for
    jumps: float  # the sum of squared differences between neighbours


@jitable
def block_count(n: float) -> float:
    """Even, which makes Student's distribution a polynomial."""
    return where(n >= 8, 8.0, where(n >= 6, 6.0, 4.0))


@jitable
def inflation(n: float, sigma: float, scatter: Scatter) -> float:
    """What the plain standard error is multiplied by."""
    # The floor is for periodic noise, which can cancel exactly within each block.
    variance = maximum(scatter.between / (block_count(n) - 1.0 - scatter.leverage), 0.25)
    # Noise that outlasts a block is understated by it. This is its correlation time.
    memory = 4.0 * (n - 2.0) / scatter.jumps - 1.0
    variance = variance * (1.0 + 8.0 * minimum(maximum(memory - 1.0, 0.0) / n, 0.25))
    # A random walk shows a memory of only a part of its length, as the line takes up the rest.
    likeness = minimum(7.0 * memory / n, 1.0)
    of_a_walk = 0.1 * n * scatter.jumps * (likeness * likeness) * (likeness * likeness)
    factor = sqrt(maximum(variance, of_a_walk))
    return where(n < 4, math.nan, where(sigma > 0, factor, 1.0))


@jitable
def student_probabilities(slope: float, stderr: float, n: float) -> tuple[float, float]:
    """`line.probabilities` by Student's t, with two degrees of freedom fewer than the blocks."""
    t, freedom = score(slope, stderr), block_count(n) - 2.0
    squares = freedom + t * t
    u = 0.5 * freedom / (squares + t * sqrt(squares))
    of_four, of_six = u * u * (3.0 - 2.0 * u), u * u * u * (10.0 + u * (6.0 * u - 15.0))
    return sides(slope, where(freedom == 6, of_six, where(freedom == 4, of_four, u)))
