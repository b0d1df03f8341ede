"""A set of integers with a fast next and previous member, as a tree of 64-bit words.

Bit u of the array is set when word u + 1 is not empty, up to `first_member`, where members begin.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from fastslope._compile.jit import inlined, jitable


def allocate(size: int) -> tuple[np.ndarray, int]:
    """The words for `size` members, and the number of the first."""
    first_word, words = 0, 1
    while 64 * words < size:
        first_word, words = first_word + words, 64 * words
    return np.empty(first_word + size // 64 + 1, np.int64), 64 * first_word


@inlined
def add(words: np.ndarray, bit: int) -> None:
    while bit >= 0:
        before = words[np.uintp(bit >> 6)]
        words[np.uintp(bit >> 6)] = before | 1 << (bit & 63)
        if before:
            break
        bit = (bit >> 6) - 1


@inlined
def remove(words: np.ndarray, bit: int) -> None:
    while bit >= 0:
        after = words[np.uintp(bit >> 6)] & ~(1 << (bit & 63))
        words[np.uintp(bit >> 6)] = after
        if after:
            break
        bit = (bit >> 6) - 1


@inlined
def _at_or_after(words: np.ndarray, first_member: int, bit: int) -> int:
    """There must be such a member."""
    while not words[np.uintp(bit >> 6)] >> (bit & 63):
        bit >>= 6
    bit += trailing_zeros(words[np.uintp(bit >> 6)] >> (bit & 63))
    while bit < first_member:
        bit = 64 * (bit + 1) + trailing_zeros(words[bit + 1])
    return bit


@inlined
def _at_or_before(words: np.ndarray, first_member: int, bit: int) -> int:
    """There must be such a member."""
    while not words[np.uintp(bit >> 6)] << (~bit & 63):
        bit = (bit >> 6) - 2
    bit -= leading_zeros(words[np.uintp(bit >> 6)] << (~bit & 63))
    while bit < first_member:
        bit = 64 * (bit + 1) + 63 - leading_zeros(words[bit + 1])
    return bit


@inlined
def seek(words: np.ndarray, first: int, cursor: int, excess: int) -> int:
    """The member that has `excess` fewer before it than the cursor has."""
    word, bit = words[np.uintp(cursor >> 6)], cursor & 63
    before, onward = word & ~(-1 << bit), word & -1 << bit
    # The usual moves, by at most one within a word, without a branch on their direction.
    ahead = onward & (onward + (excess >> 63))
    behind = -np.intp(excess > 0)
    candidates = before & behind | ahead & -ahead & ~behind
    if candidates != 0 and abs(excess) <= 1:
        return (cursor | 63) - leading_zeros(candidates)
    return _seek_far(words, first, cursor, excess)


@jitable
def _seek_far(words: np.ndarray, first: int, cursor: int, excess: int) -> int:
    for _ in range(excess):
        cursor = _at_or_before(words, first, cursor - 1)
    cursor = _at_or_after(words, first, cursor)
    for _ in range(-excess):
        cursor = _at_or_after(words, first, cursor + 1)
    return cursor
