"""The longest suffix that does not confidently fall.

Positions t count backwards from the end, so a fall is a positive covariance C of t and y. A suffix
of n values falls when C² (n - 2 + z²) >= z² Stt Syy, which needs no root and cancels nothing.

Suffixes grow a block at a time, in vectorised sums. A block is looked into only if a bound cannot
show that every suffix ending in it falls, and only if no longer suffix has settled the matter.
"""

import math
from typing import NamedTuple

import numpy as np

from fastslope._cpu.jit import jitable
from fastslope._cpu.summarise import HUGE, LARGEST, accumulate, is_kept
from fastslope.ops import isfinite

SMALLEST_BLOCK, LARGEST_BLOCK = 64, 1024
DOUBTS = 128  # blocks that may wait to be looked into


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


class Terms(NamedTuple):
    pivot: float  # a value in every suffix, so that an offset costs no precision
    ceiling: float
    trimmed: bool  # whether the usable values close ranks
    z2: float


FIELDS = len(Suffix._fields)
SCRATCH = LARGEST_BLOCK + 1 + DOUBTS * FIELDS


@jitable
def longest_stall(
    values: np.ndarray,
    score: float,
    sign: float,
    ceiling: float,
    trimmed: bool,
    scratch: np.ndarray,
) -> int:
    """`sign` is -1 to look for a rise instead. `scratch` has SCRATCH elements."""
    size = len(values)
    best = 0
    while best < size and not isfinite(values[size - 1 - best]):
        best += 1
    last = size - 1 - best
    while last >= 0 and not is_kept(values[last], ceiling):
        last -= 1
    if last < 0:
        return size
    terms = Terms(np.float64(values[last]), ceiling, trimmed, score * score)
    suffix = Suffix(0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, sign * _first_scale(values, last, terms))
    kept, doubts = scratch[: LARGEST_BLOCK + 1], scratch[LARGEST_BLOCK + 1 :]
    waiting = 0
    while suffix.length < size:
        longer, comparable = _add_block(values[_next_block(size, suffix)], suffix, terms, kept)
        if _stalls(longer, terms.z2):
            best, waiting = int(longer.length), 0
        elif not _falls_throughout(suffix, longer, comparable, terms):
            for field in range(FIELDS):
                doubts[waiting * FIELDS + field] = suffix[field]
            waiting += 1
        suffix = longer
        if waiting == DOUBTS or suffix.length == size:
            best, waiting = max(best, _settle(values, doubts, waiting, terms)), 0
    return best


@jitable
def _first_scale(values: np.ndarray, last: int, terms: Terms) -> float:
    """Makes the first difference about 1, so that later sums can overflow but never vanish."""
    while last >= 0 and (values[last] == terms.pivot or not is_kept(values[last], terms.ceiling)):
        last -= 1
    return _scale_for(values[last] - terms.pivot) if last >= 0 else 1.0


@jitable
def _scale_for(difference: float) -> float:
    return math.ldexp(1.0, -max(math.frexp(min(abs(difference), LARGEST))[1], -1000))


@jitable
def _next_block(size: int, suffix: Suffix) -> slice:
    """The bound holds for blocks up to about the root of the suffix's length."""
    end = size - int(suffix.length)
    width = min(max(int(math.sqrt(suffix.length)) & -64, SMALLEST_BLOCK), LARGEST_BLOCK)
    return slice(max(end - width, 0), end)


@jitable
def _add_block(
    block: np.ndarray, suffix: Suffix, terms: Terms, kept: np.ndarray
) -> tuple[Suffix, bool]:
    """The longer suffix, and whether its sums are on the shorter one's scale."""
    length, n, st, stt, sd, std, sdd, scale = suffix
    if terms.trimmed:
        used = np.uintp(0)
        for i in range(len(block)):
            value = block[i]
            kept[used] = value
            used += np.uintp(value <= terms.ceiling)
        first, m = n, float(used)
        d, td, dd = _block_sums(kept[: np.intp(used)], terms.pivot, scale)
    else:
        first, m = length, float(len(block))
        d, td, dd = _block_sums(block, terms.pivot, scale)
    if not dd < HUGE:  # too large, or not finite
        longer = _walk(block, suffix, terms)[0]
        return longer, longer.scale == scale
    middle = first + (m - 1) / 2
    stt += m * (middle * middle + (m * m - 1) / 12)
    std += (first + m - 1) * d - td
    return Suffix(
        length + len(block), n + m, st + m * middle, stt, sd + d, std, sdd + dd, scale
    ), True


@jitable
def _block_sums(block: np.ndarray, pivot: float, scale: float) -> tuple[float, float, float]:
    sd = sid = sdd = 0.0
    for i in range(len(block)):
        d = (block[i] - pivot) * scale
        sd, sdd = accumulate(sd, d), accumulate(sdd, d * d)
        sid = accumulate(sid, np.int32(i) * d)
    return sd, sid, sdd


@jitable
def _walk(block: np.ndarray, suffix: Suffix, terms: Terms) -> tuple[Suffix, int]:
    """Adds a block value by value, and finds the longest suffix ending in it that stalls."""
    length, n, st, stt, sd, std, sdd, scale = suffix
    best = 0.0
    for i in range(len(block) - 1, -1, -1):
        value = block[np.uintp(i)]
        if is_kept(value, terms.ceiling):
            t = n if terms.trimmed else length
            d = (value - terms.pivot) * scale
            if not d * d < HUGE:
                smaller = math.copysign(_scale_for(value - terms.pivot), scale)
                ratio, scale = smaller / scale, smaller
                sd, std, sdd = sd * ratio, std * ratio, sdd * ratio * ratio
                d = value * scale - terms.pivot * scale
            n, st, stt, sd, std, sdd = n + 1, st + t, stt + t * t, sd + d, std + t * d, sdd + d * d
        length += 1
        suffix = Suffix(length, n, st, stt, sd, std, sdd, scale)
        if _stalls(suffix, terms.z2):
            best = length
    return suffix, int(best)


@jitable
def _centred(s: Suffix) -> tuple[float, float, float]:
    """n times each of C, Stt and Syy."""
    return s.n * s.td - s.t * s.d, s.n * s.tt - s.t * s.t, s.n * s.dd - s.d * s.d


@jitable
def _stalls(suffix: Suffix, z2: float) -> bool:
    c, stt, syy = _centred(suffix)
    falls = (c > 0) & (c * c * (suffix.n - 2 + z2) >= z2 * stt * syy)
    return (suffix.n >= 3) & (not falls)


@jitable
def _falls_throughout(shorter: Suffix, longer: Suffix, comparable: bool, terms: Terms) -> bool:
    """By Cauchy-Schwarz, new values move C by at most sqrt(sum (t - mean t)² sum (d - mean d)²)."""
    if shorter.n < 3 or not comparable:
        return False
    added, per_value = longer.n - shorter.n, 1 / shorter.n
    mean = shorter.d * per_value
    squares = longer.dd - shorter.dd - mean * (2 * (longer.d - shorter.d) - added * mean)
    reach = (longer.n if terms.trimmed else longer.length) - shorter.t * per_value
    least = _centred(shorter)[0] * per_value - reach * math.sqrt(
        added * (squares + 1e-12 * longer.dd)
    )
    _, stt, syy = _centred(longer)
    least *= longer.n
    return least > 0 and least * least * (shorter.n - 2 + terms.z2) >= terms.z2 * stt * syy


@jitable
def _settle(values: np.ndarray, doubts: np.ndarray, waiting: int, terms: Terms) -> int:
    """The longest stalling suffix that ends in a waiting block, or 0."""
    for at in range((waiting - 1) * FIELDS, -1, -FIELDS):
        s = doubts[at:]
        suffix = Suffix(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7])
        _, best = _walk(values[_next_block(len(values), suffix)], suffix, terms)
        if best:
            return best
    return 0
