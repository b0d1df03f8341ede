"""The summary of a sliding window, as a tree over its ring buffer that is repaired when read.

A node summarises the values under it that are at most a ceiling. It stays valid until one of its
slots is overwritten or the ceiling passes one of its values, so a step repairs O(log window) nodes.

Each node also summarises the smallest value above the ceiling, with all its ties. A cut-off that
dithers on the edge of a large tied group adds that group at the root and leaves the ceiling alone.
The ceiling passes the group only when the cut-off has, which takes as many steps as it has values.
"""

import math

import numpy as np

from fastslope._compile.jit import inlined, jitable
from fastslope._stats.cpu.summarise import (
    LARGEST,
    count_finite,
    is_kept,
    read_line,
    summarise,
    write_line,
)
from fastslope._stats.line import EMPTY, Line, merge, point
from fastslope.ops import where

LEAF = 64
# Columns of a node. TOP is the largest kept value, or NaN when the node is stale.
KEPT, NEXT, TOP, NEXT_VALUE, FINITE, COLUMNS = 0, 9, 18, 19, 20, 21
ROOT = 1
# Row 0 is no node. It holds how many values the tree has seen, and its ceiling.
SEEN, CEILING = 0, 1


def allocate(series: int, capacity: int) -> np.ndarray:
    """Trees that have seen nothing: a node of zeros is valid for no ceiling."""
    leaves = 1 << ((capacity - 1) // LEAF).bit_length()
    nodes = np.zeros((series, 2 * leaves, COLUMNS))
    nodes[:, 0, CEILING] = LARGEST
    return nodes


@jitable
def forget(nodes: np.ndarray) -> None:
    """Readies a tree for another series."""
    nodes[0, SEEN], nodes[0, CEILING] = -(2.0**60), LARGEST


@jitable
def summary(nodes: np.ndarray, ring: np.ndarray, count: int, cutoff: float) -> Line:
    """Of the finite values up to `cutoff`, once `count` have been written round the ring."""
    _mark_stale(nodes, len(ring), int(nodes[0, SEEN]), count)
    nodes[0, SEEN] = count
    if math.isnan(cutoff):
        cutoff = LARGEST
    ceiling = cutoff if nodes[0, CEILING] >= cutoff else np.nextafter(cutoff, -math.inf)
    while True:
        nodes[0, CEILING] = ceiling
        _repair(nodes, ring, count, ceiling)
        kept = read_line(nodes[ROOT], KEPT)
        if ceiling == cutoff:
            return kept
        ties = read_line(nodes[ROOT], NEXT)
        if ties.n > LEAF:
            return merge(kept, ties)
        ceiling = cutoff


@jitable
def finite_count(nodes: np.ndarray) -> int:
    """In the window, as of the last `summary`."""
    return int(nodes[ROOT, FINITE])


@inlined
def _mark_stale(nodes: np.ndarray, capacity: int, seen: int, count: int) -> None:
    if not 0 <= count - seen < capacity:
        seen, count = 0, capacity
    while seen < count:
        slot = seen % capacity
        node = len(nodes) // 2 + slot // LEAF
        while node and not math.isnan(nodes[node, TOP]):
            nodes[node, TOP] = math.nan
            node >>= 1
        seen += min(LEAF - slot % LEAF, capacity - slot)


@inlined
def _is_valid(nodes: np.ndarray, node: int, ceiling: float) -> bool:
    return nodes[node, TOP] <= ceiling < nodes[node, NEXT_VALUE]


@jitable
def _repair(nodes: np.ndarray, ring: np.ndarray, count: int, ceiling: float) -> None:
    leaves = len(nodes) // 2
    node = 0 if _is_valid(nodes, ROOT, ceiling) else ROOT
    while node:
        if node >= leaves:
            _summarise_leaf(nodes[node], ring, count, (node - leaves) * LEAF, ceiling)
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
def _summarise_leaf(
    node: np.ndarray, ring: np.ndarray, count: int, start: int, ceiling: float
) -> None:
    capacity = len(ring)
    values = ring[start : min(start + LEAF, count)]
    head = count % capacity  # slots from here on were written a lap earlier
    newer = min(max(head - start, 0), len(values))
    first_x = float(count - head + start)
    line = summarise(values[:newer], first_x, ceiling, None)
    if newer < len(values):
        older = summarise(values[newer:], first_x + newer - capacity, ceiling, None)
        line = merge(older, line) if newer else older
    finite = count_finite(values)

    top, next_value, ties = ceiling, math.inf, EMPTY
    if ceiling < LARGEST:
        top = -math.inf
        for i in range(len(values)):
            top = max(top, where(is_kept(values[i], ceiling), values[i], -math.inf))
            next_value = min(next_value, where(values[i] > ceiling, values[i], math.inf))
    if next_value < math.inf:
        for i in range(len(values)):
            if values[i] == next_value:
                tie = point(first_x + i - capacity * (i >= newer), next_value)
                ties = merge(ties, tie) if ties.n else tie
    write_line(node, KEPT, line)
    write_line(node, NEXT, ties)
    node[TOP], node[NEXT_VALUE], node[FINITE] = top, next_value, finite
