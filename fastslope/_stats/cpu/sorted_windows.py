"""The quantile of every window of a series.

With the whole series at hand, sorting is twice as fast as the streaming heaps. A chunk several
windows long is sorted once. A window is then a set of ranks, in which the quantile moves by one.
"""

import math

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._stats.cpu import bitset
from fastslope._stats.quantile import rank_position
from fastslope.ops import isfinite

BATCH_VALUES = 2**16
LAST = np.iinfo(np.int64).max


def windows_per_chunk(size: int, window: int) -> int:
    """Longer chunks overlap less. Where there are few, an even number shares out better."""
    windows = size - window + 1
    chunks = -(-windows // max(4 * window, 200))
    return -(-windows // (chunks + chunks % 2 if window > BATCH_VALUES // 16 else chunks))


def quantiles(
    tile: np.ndarray, window: int, quantile: float, first: int, last: int, out: np.ndarray
) -> None:
    """Fills `out` for chunks `first` to `last` of each row."""
    size = tile.shape[1]
    step = windows_per_chunk(size, window)
    length, starts = step + window - 1, np.arange(first * step, last * step, step)
    # The last chunk backs up to be as long as the rest, and gives some results a second time.
    starts[-1] = min(starts[-1], size - length)
    if len(tile) > 1:
        starts = np.add.outer(np.arange(0, tile.size, size), starts).ravel()
    height = min(max(BATCH_VALUES // length, 1), len(starts))
    all_keys, ranks = np.empty((height, length), np.int64), np.empty(length, np.int32)
    values, results, mask = tile.reshape(-1), out.reshape(-1), (1 << length.bit_length()) - 1
    members = bitset.allocate(length)
    for at in range(0, len(starts), height):
        batch = starts[at : at + height]
        keys = all_keys[: len(batch)]
        _pack(values, batch, mask, keys)
        keys.sort()  # NumPy sorts integers three times faster than it finds their order
        if not _unpack(values, batch, mask, keys):
            keys[:] = values[batch[:, None] + np.arange(length)].argsort()
        _slide(values, batch, keys, window, quantile, results, ranks, *members)


@on_values(nogil=True)
def _pack(values: np.ndarray, starts: np.ndarray, mask: int, keys: np.ndarray) -> None:
    """Integers that sort as the values do, but with the position in place of the last bits."""
    for chunk in range(len(starts)):
        source, target = values[starts[chunk] :], keys[chunk]
        for i in range(len(target)):
            bits = np.float64(source[i] + 0.0).view(np.int64)
            target[i] = (bits ^ (bits >> 63 & LAST)) & ~mask | i


@on_values(nogil=True)
def _unpack(values: np.ndarray, starts: np.ndarray, mask: int, keys: np.ndarray) -> bool:
    """Leaves the positions, and sorts values that the lost bits decide, unless they are many."""
    budget = 4 * keys.size
    for chunk in range(len(starts)):
        source, order = values[starts[chunk] :], keys[chunk]
        previous = ~order[0]
        for rank in range(len(order)):
            key = order[rank]
            position, at = key & mask, rank
            if (key ^ previous) & ~mask == 0:
                while at and source[order[at - 1]] > source[position]:
                    order[at] = order[at - 1]
                    at -= 1
                budget -= rank - at
                if budget < 0:
                    return False
            order[np.uintp(at)], previous = position, key
    return True


@on_values(nogil=True)
def _slide(
    values: np.ndarray,
    starts: np.ndarray,
    orders: np.ndarray,
    window: int,
    quantile: float,
    out: np.ndarray,
    ranks: np.ndarray,
    words: np.ndarray,
    first: int,
) -> None:
    for chunk in range(len(starts)):
        source, order, results = values[starts[chunk] :], orders[chunk], out[starts[chunk] :]
        for rank in range(len(order)):
            ranks[np.uintp(order[rank])] = rank
        for word in range(len(words)):
            words[word] = 0
        count, cursor, below = 0, first, 0  # `below` members come before the cursor
        for i in range(len(order)):
            if isfinite(source[i]):
                member = first + ranks[i]
                bitset.add(words, member)
                count, below = count + 1, below + (member < cursor)
            else:
                ranks[i] = -1
            if i < window - 1:
                continue
            if count:
                wanted = int(rank_position(count, quantile))
                cursor, below = bitset.seek(words, first, cursor, below - wanted), wanted
            results[i] = source[np.uintp(order[np.uintp(cursor - first)])] if count else math.nan
            leaving = ranks[np.uintp(i - window + 1)]
            if leaving >= 0:
                bitset.remove(words, first + leaving)
                count, below = count - 1, below - (first + leaving < cursor)
