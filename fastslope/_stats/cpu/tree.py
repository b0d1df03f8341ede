"""The summary of a sliding window, as a tree over its ring buffer that is repaired when read.

A node summarises the values under it that are at most a ceiling. It stays valid until one of its
slots is overwritten or the ceiling passes one of its values, so a step repairs O(log window) nodes.

Each node also summarises the smallest value above the ceiling, with all its ties. A cut-off that
dithers on the edge of a large tied group adds that group at the root and leaves the ceiling alone.
The ceiling passes the group only when the cut-off has, which takes as many steps as it has values.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fastslope._compile.jit import inlined, jitable, returns_view
from fastslope._compile.memory import row_at
from fastslope._stats.cpu.summarise import (
    LARGEST,
    count_finite,
    is_kept,
    position,
    read_line,
    summarise,
    write_line,
)
from fastslope._stats.line import EMPTY, Line, merge, point
from fastslope.ops import where

LEAF = 64
SHORT = 512  # a ring up to this long is summed whole sooner than a tree is repaired
# Columns of a node. TOP is the largest kept value, or NaN when the node is stale.
KEPT, NEXT, TOP, NEXT_VALUE, FINITE, COLUMNS = 0, 9, 18, 19, 20, 21
ROOT = 1
# Row 0 is no node. It holds the range of steps that the tree covers, and its ceiling.
FIRST, END, CEILING = range(3)


def leaves_for(capacity: int) -> int:
    return 1 if capacity <= SHORT else 1 << ((capacity - 1) // LEAF).bit_length()


def allocate(series: int, capacity: int) -> np.ndarray:
    """Trees that have seen nothing: a node of zeros is valid for no ceiling."""
    nodes = np.zeros((series, 2 * leaves_for(capacity), COLUMNS))
    nodes[:, 0, CEILING] = LARGEST
    return nodes


@returns_view
def nodes_at(address: int, row: int, leaves: int) -> np.ndarray:
    return row_at(address, row, (2 * leaves, COLUMNS), np.float64)


@inlined
def forget(nodes: np.ndarray) -> None:
    """Readies a tree for another series."""
    nodes[0, END], nodes[0, CEILING] = -(2.0**60), LARGEST


@jitable
def summary(
    nodes: np.ndarray, ring: np.ndarray, xs: np.ndarray, first: int, end: int, cutoff: float
) -> tuple[Line, int]:
    """Of the finite values up to `cutoff` from step `first` to `end`, and how many are finite.

    Steps are written round the ring, and `xs` holds their positions unless it is empty.
    """
    if math.isnan(cutoff):
        cutoff = LARGEST
    if len(ring) <= SHORT:
        return _summarise_slots(ring, xs, first, end, 0, len(ring), cutoff)
    for column in (FIRST, END):
        old, step = int(nodes[0, column]), first if column == FIRST else end
        _mark_stale(nodes, len(ring), min(old, step), max(old, step))
        nodes[0, column] = step
    ceiling = cutoff if nodes[0, CEILING] >= cutoff else np.nextafter(cutoff, -math.inf)
    while True:
        nodes[0, CEILING] = ceiling
        _repair(nodes, ring, xs, first, end, ceiling)
        kept, finite = read_line(nodes[ROOT], KEPT), int(nodes[ROOT, FINITE])
        if ceiling == cutoff:
            return kept, finite
        ties = read_line(nodes[ROOT], NEXT)
        if ties.n > LEAF:
            return merge(kept, ties), finite
        ceiling = cutoff


@jitable
def find(
    nodes: np.ndarray,
    ring: np.ndarray,
    first: int,
    end: int,
    low: float,
    high: float,
    steps: np.ndarray,
) -> int:
    """After a `summary` up to `low`, lists the steps with values above that and up to `high`.

    Returns how many there are, or -1 if there are too many to list, or to look for.
    """
    leaves, span = len(nodes) // 2, len(ring) if len(ring) <= SHORT else LEAF
    node, found, searched = ROOT if low < high else 0, 0, 0
    while node:
        if leaves == 1 or nodes[node, NEXT_VALUE] <= high:
            if node < leaves:
                node *= 2
                continue
            start, searched = (node - leaves) * span, searched + 1
            for lap in range(2):
                begin, stop, step = _lap(len(ring), first, end, start, start + span, lap)
                for slot in range(begin, stop):
                    if (ring[np.uintp(slot)] > low) & (ring[np.uintp(slot)] <= high):
                        if found == len(steps):
                            return -1
                        steps[found], found = int(step) + slot - begin, found + 1
            if searched > len(steps):
                return -1
        while node & 1:
            node >>= 1
        node += node > 0
    return found


@inlined
def _mark_stale(nodes: np.ndarray, capacity: int, step: int, end: int) -> None:
    if end - step >= capacity:
        step, end = 0, capacity
    while step < end:
        slot = step % capacity
        node = len(nodes) // 2 + slot // LEAF
        while node and not math.isnan(nodes[node, TOP]):
            nodes[node, TOP] = math.nan
            node >>= 1
        step += min(LEAF - slot % LEAF, capacity - slot)


@inlined
def _is_valid(nodes: np.ndarray, node: int, ceiling: float) -> bool:
    return nodes[node, TOP] <= ceiling < nodes[node, NEXT_VALUE]


@jitable
def _repair(
    nodes: np.ndarray, ring: np.ndarray, xs: np.ndarray, first: int, end: int, ceiling: float
) -> None:
    leaves = len(nodes) // 2
    node = 0 if _is_valid(nodes, ROOT, ceiling) else ROOT
    while node:
        if node >= leaves:
            _summarise_leaf(nodes[node], ring, xs, first, end, (node - leaves) * LEAF, ceiling)
            node >>= 1
        elif not _is_valid(nodes, 2 * node, ceiling):
            node = 2 * node
        elif not _is_valid(nodes, 2 * node + 1, ceiling):
            node = 2 * node + 1
        else:
            _join(nodes[node], nodes[2 * node], nodes[2 * node + 1])
            node >>= 1


@inlined
def _join(node: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    write_line(node, KEPT, merge(read_line(left, KEPT), read_line(right, KEPT)))
    node[TOP] = max(left[TOP], right[TOP])
    node[FINITE] = left[FINITE] + right[FINITE]
    node[NEXT_VALUE] = value = min(left[NEXT_VALUE], right[NEXT_VALUE])
    if value == math.inf:  # nothing is above the ceiling
        node[NEXT] = 0.0
        return
    ties = read_line(left if left[NEXT_VALUE] == value else right, NEXT)
    if left[NEXT_VALUE] == right[NEXT_VALUE]:
        ties = merge(ties, read_line(right, NEXT))
    write_line(node, NEXT, ties)


@inlined
def _lap(
    size: int, first: int, end: int, start: int, stop: int, lap: int
) -> tuple[int, int, float]:
    """Which slots from `start` to `stop` hold the older or newer steps, and the first such step."""
    zero = first - first % size + lap * size
    low = max(start, first - zero)
    return low, max(min(stop, size, end - zero), low), float(zero + low)


@jitable
def _summarise_slots(
    ring: np.ndarray, xs: np.ndarray, first: int, end: int, start: int, stop: int, ceiling: float
) -> tuple[Line, int]:
    line, finite = EMPTY, 0
    for lap in range(2):
        low, high, step = _lap(len(ring), first, end, start, stop, lap)
        if low < high:
            part = summarise(ring[low:high], step, ceiling, xs[low:high])
            line = merge(line, part) if line.n else part
            finite += count_finite(ring[low:high]) if ceiling < LARGEST else int(part.n)
    return line, finite


@intrinsic
def _larger(typing: Any, a: Any, b: Any) -> Any:
    """Of two numbers that are not NaN, which lets a loop of them vectorise."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = ("nnan", "nsz")
        return builder.select(builder.fcmp_ordered(">", *args, flags=flags), *args, flags=flags)

    return types.float64(types.float64, types.float64), generate


@inlined
def _summarise_leaf(
    node: np.ndarray,
    ring: np.ndarray,
    xs: np.ndarray,
    first: int,
    end: int,
    start: int,
    ceiling: float,
) -> None:
    line, finite = _summarise_slots(ring, xs, first, end, start, start + LEAF, ceiling)
    top, next_value, ties = -math.inf if ceiling < LARGEST else ceiling, math.inf, EMPTY
    for lap in range(2 if ceiling < LARGEST else 0):
        low, high, step = _lap(len(ring), first, end, start, start + LEAF, lap)
        values, negated = ring[low:high], -next_value
        for i in range(len(values)):
            top = _larger(top, where(is_kept(values[i], ceiling), values[i], -math.inf))
            negated = _larger(negated, where(values[i] > ceiling, -values[i], -math.inf))
        if -negated < next_value:
            next_value, ties = -negated, EMPTY
        for i in range(len(values) if next_value < math.inf else 0):
            if values[i] == next_value:
                tie = point(position(i, step, xs[low:high]), next_value)
                ties = merge(ties, tie) if ties.n else tie
    write_line(node, KEPT, line)
    write_line(node, NEXT, ties)
    node[TOP], node[NEXT_VALUE], node[FINITE] = top, next_value, finite
