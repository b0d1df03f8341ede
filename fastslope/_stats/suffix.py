"""Whether a suffix confidently falls, as arithmetic that both back ends compile.

Positions t count backwards from the end, so a fall is a positive covariance C of t and y. A suffix
of n values falls when C² (n - 2 + z²) >= z² Stt Syy, which needs no root and cancels nothing.
"""

from typing import NamedTuple

from fastslope._compile.jit import inlined
from fastslope.ops import maximum, sqrt, where


class Suffix(NamedTuple):
    """Sums of t and of d = (y - pivot) * scale, over the usable among the last `length` values."""

    length: float
    n: float
    t: float
    tt: float
    d: float
    td: float
    dd: float
    scale: float


@inlined
def _centred(s: Suffix) -> tuple[float, float, float]:
    """n times each of C, Stt and Syy."""
    return s.n * s.td - s.t * s.d, s.n * s.tt - s.t * s.t, s.n * s.dd - s.d * s.d


@inlined
def stalls(suffix: Suffix, z2: float) -> bool:
    c, stt, syy = _centred(suffix)
    return (suffix.n >= 3) & ((c <= 0) | (c * c * (suffix.n - 2 + z2) < z2 * stt * syy))


@inlined
def falls_throughout(shorter: Suffix, longer: Suffix, trimmed: bool, z2: float) -> bool:
    """Whether every suffix between two of one scale falls, by a lower bound on its C.

    New values add sum (t - mean t)(d - mean d) to C. Each t - mean t is within `width` of `reach`,
    and by Cauchy-Schwarz the terms d - mean d sum, in absolute value, to at most `size`.
    """
    added, per_value = longer.n - shorter.n, 1 / maximum(shorter.n, 1.0)
    mean = shorter.d * per_value
    total = longer.d - shorter.d - added * mean
    squares = longer.dd - shorter.dd - mean * (2 * total + added * mean)
    size = sqrt(added * (squares + 1e-12 * longer.dd))
    reach = where(trimmed, longer.n, longer.length) - shorter.t * per_value
    width = longer.length - shorter.length + added * per_value * reach
    least = _centred(shorter)[0] * per_value - reach * (size - total) / 2 - width * size
    _, stt, syy = _centred(longer)
    least *= longer.n
    clear = least * least * (shorter.n - 2 + z2) >= z2 * stt * syy
    return (shorter.n >= 3) & (least > 0) & clear
