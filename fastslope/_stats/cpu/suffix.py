"""The longest suffix that does not confidently fall.

Suffixes grow a block at a time, in vectorised sums. A block is looked into only if a bound cannot
show that every suffix ending in it falls, and only if no longer suffix has settled the matter.
"""

import math
from typing import NamedTuple

import numpy as np

from fastslope._compile.jit import inlined, jitable
from fastslope._stats.cpu.compact import compact
from fastslope._stats.cpu.summarise import HUGE, LARGEST, accumulate, is_kept
from fastslope._stats.suffix import Suffix, falls_throughout, stalls
from fastslope.ops import fma, isfinite

NARROW, LARGEST_BLOCK = 48, 1024
DOUBTS = 256  # blocks that may wait to be looked into
_RAMP = np.arange(float(LARGEST_BLOCK))  # loading an index costs less than converting it


class Terms(NamedTuple):
    pivot: float  # a value in every suffix, so that an offset costs no precision
    ceiling: float
    trimmed: bool  # whether the usable values close ranks
    z2: float


DOUBT = len(Suffix._fields) + 1  # a waiting block is the suffix before it, and its width
SCRATCH = LARGEST_BLOCK + (DOUBTS + LARGEST_BLOCK // NARROW + 1) * DOUBT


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
    kept, doubts = scratch[:LARGEST_BLOCK], scratch[LARGEST_BLOCK:]
    length = waiting = 0
    while length < size:
        # The bound holds over wide blocks for a clear fall, and otherwise over about a root.
        width = min(max(length // 4 & -32, 64), 512 if length < 2**19 else LARGEST_BLOCK)
        end, length = size - length, min(length + width, size)
        suffix, best, waiting = _advance(
            values[size - length : end], suffix, terms, best, waiting, kept, doubts
        )
        if waiting >= DOUBTS or length == size:
            best, waiting = _settle(values, terms, best, waiting, kept, doubts), 0
    return best


@inlined
def _advance(
    block: np.ndarray,
    suffix: Suffix,
    terms: Terms,
    best: int,
    waiting: int,
    kept: np.ndarray,
    doubts: np.ndarray,
) -> tuple[Suffix, int, int]:
    """Adds a block, which ends a stall that outdoes all doubts, or is a doubt, or is ruled out."""
    longer, comparable = _add_block(block, suffix, terms, kept)
    if stalls(longer, terms.z2):
        return longer, int(longer.length), 0
    if comparable and falls_throughout(suffix, longer, terms.trimmed, terms.z2):
        return longer, best, waiting
    doubt = doubts[np.uintp(waiting * DOUBT) :]
    for field in range(len(suffix)):
        doubt[field] = suffix[field]
    doubt[DOUBT - 1] = len(block)
    return longer, best, waiting + 1


@jitable
def _settle(
    values: np.ndarray, terms: Terms, best: int, waiting: int, kept: np.ndarray, doubts: np.ndarray
) -> int:
    """Looks into the doubts, longest first: a wide one in narrow blocks, a narrow one by value."""
    while waiting:
        waiting -= 1
        s = doubts[waiting * DOUBT :]
        suffix = Suffix(s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7])
        end = len(values) - int(suffix.length)
        start = end - int(s[DOUBT - 1])
        if end - start <= 2 * NARROW:
            _, found = _walk(values[start:end], suffix, terms)
            if found:
                return found
        else:
            for stop in range(end, start, -NARROW):
                block = values[max(stop - NARROW, start) : stop]
                suffix, best, waiting = _advance(block, suffix, terms, best, waiting, kept, doubts)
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


@inlined
def _add_block(
    block: np.ndarray, suffix: Suffix, terms: Terms, kept: np.ndarray
) -> tuple[Suffix, bool]:
    """The longer suffix, and whether its sums are on the shorter one's scale."""
    length, n, st, stt, sd, std, sdd, scale = suffix
    if terms.trimmed:
        used = compact(block, -LARGEST, terms.ceiling, kept)
        first, m = n, float(used)
        d, td, dd = _block_sums(kept[:used], terms.pivot, scale)
    else:
        first, m = length, float(len(block))
        d, td, dd = _block_sums(block, terms.pivot, scale)
    if not dd < HUGE:  # too large, or not finite
        longer = _walk(block, suffix, terms)[0]
        return longer, longer.scale == scale
    middle = first + (m - 1) / 2
    stt += m * (middle * middle + (m * m - 1) / 12)
    std += first * d + td
    return Suffix(
        length + len(block), n + m, st + m * middle, stt, sd + d, std, sdd + dd, scale
    ), True


@inlined
def _block_sums(block: np.ndarray, pivot: float, scale: float) -> tuple[float, float, float]:
    """Backwards, as the blocks go, or the processor would not fetch ahead."""
    sd = sid = sdd = 0.0
    offset = -pivot * scale
    for i in range(len(block)):
        d = fma(np.float64(block[np.uintp(len(block) - 1 - i)]), scale, offset)
        sd, sdd = accumulate(sd, d), accumulate(sdd, d * d)
        sid = accumulate(sid, _RAMP[np.uintp(i)] * d)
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
        if stalls(suffix, terms.z2):
            best = length
    return suffix, int(best)
