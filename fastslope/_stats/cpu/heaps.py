"""A running quantile: two heaps that meet at it, in which any window slot can be replaced.

The lower heap holds the values up to the quantile. The upper one holds the rest, negated, so that
both are max-heaps. Each node has four children, which halves the depth at little cost a level.
"""

import math
from typing import NamedTuple

import numpy as np

from fastslope._compile.jit import inlined, jitable
from fastslope._stats.quantile import rank_position
from fastslope.ops import isfinite, where

LOWER, UPPER, SEEN, ASKED, SIZES = range(5)
ABSENT = -1
WAYS = 4
unsigned = np.uintp  # an index of this type needs no test for wrapping around


class Heaps(NamedTuple):
    """For one series; `allocate` adds a leading axis to each array."""

    keys: np.ndarray  # by side and node, followed by WAYS of -inf to spare a bounds test
    slots: np.ndarray  # the window slot of each key
    places: np.ndarray  # by slot: 2*node + side, or ABSENT for a value that is not finite
    sizes: np.ndarray  # by side; then the count when the heaps caught up, and at the last read


def allocate(series: int, capacity: int) -> dict[str, np.ndarray]:
    return {
        "keys": np.empty((series, 2, capacity + WAYS)),
        "slots": np.empty((series, 2, capacity), np.int32),
        "places": np.empty((series, capacity), np.int32),
        "sizes": np.zeros((series, SIZES), np.int64),
    }


@inlined
def catch_up(heaps: Heaps, ring: np.ndarray, count: int, quantile: float) -> None:
    """Takes in what has been written round the ring since the last call."""
    capacity, first = len(ring), heaps.sizes[SEEN]
    refill = count - first >= capacity
    if refill:
        heaps.sizes[LOWER] = heaps.sizes[UPPER] = 0
        first = count - capacity
    for step in range(first, count):
        slot = step % capacity
        put(heaps, slot, ring[unsigned(slot)], step >= capacity and not refill, quantile)
    heaps.sizes[SEEN] = count


@inlined
def cutoff(heaps: Heaps) -> float:
    return heaps.keys[LOWER, 0] if heaps.sizes[LOWER] else math.nan


@inlined
def put(heaps: Heaps, slot: int, value: float, occupied: bool, quantile: float) -> None:
    """Stores `value` in `slot`, in place of what is there if it is `occupied`."""
    place = heaps.places[unsigned(slot)] if occupied else ABSENT
    if place == ABSENT or not isfinite(value):
        _resize(heaps, slot, place, value, quantile)
        return
    side, node = place & 1, place >> 1
    other = 1 - side
    key = value * (1 - 2 * side)
    if heaps.sizes[unsigned(other)] and key > -heaps.keys[unsigned(other), 0]:
        # The value belongs across the divide, and swaps with the nearest one there.
        _rise(heaps, side, node, -heaps.keys[unsigned(other), 0], heaps.slots[unsigned(other), 0])
        _sink(heaps, other, 0, -key, slot)
    elif key > heaps.keys[unsigned(side), unsigned(node)]:
        _rise(heaps, side, node, key, slot)
    else:
        _sink(heaps, side, node, key, slot)


@jitable
def _resize(heaps: Heaps, slot: int, place: int, value: float, quantile: float) -> None:
    if place != ABSENT:
        _remove(heaps, place & 1, place >> 1)
    heaps.places[slot] = ABSENT
    if isfinite(value):
        side = int(heaps.sizes[UPPER] > 0 and value > -heaps.keys[UPPER, 0])
        _insert(heaps, side, value * (1 - 2 * side), slot)
    count = heaps.sizes[LOWER] + heaps.sizes[UPPER]
    wanted = int(rank_position(count, quantile)) + 1 if count else 0
    while heaps.sizes[LOWER] != wanted:
        side = int(heaps.sizes[LOWER] < wanted)
        key, moved = heaps.keys[side, 0], heaps.slots[side, 0]
        _remove(heaps, side, 0)
        _insert(heaps, 1 - side, -key, moved)


@jitable
def _insert(heaps: Heaps, side: int, key: float, slot: int) -> None:
    node = heaps.sizes[side]
    heaps.sizes[side] = node + 1
    for after in range(1, WAYS + 1):
        heaps.keys[side, node + after] = -math.inf
    _rise(heaps, side, node, key, slot)


@jitable
def _remove(heaps: Heaps, side: int, node: int) -> None:
    last = heaps.sizes[side] - 1
    key, slot = heaps.keys[side, last], heaps.slots[side, last]
    heaps.sizes[side] = last
    heaps.keys[side, last] = -math.inf
    if node != last:
        if key > heaps.keys[side, node]:
            _rise(heaps, side, node, key, slot)
        else:
            _sink(heaps, side, node, key, slot)


@inlined
def _store(heaps: Heaps, side: int, node: int, key: float, slot: int) -> None:
    heaps.keys[unsigned(side), unsigned(node)] = key
    heaps.slots[unsigned(side), unsigned(node)] = slot
    heaps.places[unsigned(slot)] = 2 * node + side


@inlined
def _rise(heaps: Heaps, side: int, node: int, key: float, slot: int) -> None:
    keys, slots = heaps.keys[unsigned(side)], heaps.slots[unsigned(side)]
    while node:
        parent = (node - 1) >> 2
        if keys[unsigned(parent)] >= key:
            break
        _store(heaps, side, node, keys[unsigned(parent)], slots[unsigned(parent)])
        node = parent
    _store(heaps, side, node, key, slot)


@inlined
def _sink(heaps: Heaps, side: int, node: int, key: float, slot: int) -> None:
    keys, slots = heaps.keys[unsigned(side)], heaps.slots[unsigned(side)]
    size = heaps.sizes[unsigned(side)]
    while WAYS * node + 1 < size:
        first = WAYS * node + 1
        a, b = keys[unsigned(first)], keys[unsigned(first + 1)]
        c, d = keys[unsigned(first + 2)], keys[unsigned(first + 3)]
        left, right = where(b > a, b, a), where(d > c, d, c)
        largest = where(right > left, right, left)
        if largest <= key:
            break
        # Arithmetic, because the compiler turns a select here into a branch that mispredicts.
        choices = int(b > a) | (2 + int(d > c)) << 2
        child = first + (choices >> 2 * int(right > left) & 3)
        _store(heaps, side, node, largest, slots[unsigned(child)])
        node = child
    _store(heaps, side, node, key, slot)
