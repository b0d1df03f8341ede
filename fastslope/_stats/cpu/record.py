"""A stream's store as kernels see it: one record, which holds the addresses of its arrays.

A call from Python then converts one number where it would convert many arrays, and a user's
compiled function works on the very same memory.
"""

from typing import Any

import numpy as np

from fastslope._compile.jit import returns_view
from fastslope._compile.memory import row_at
from fastslope._stats.line import EMPTY

_SIZES = "count folded limit capacity series stride leaves edge_rows edge_size altered"
ARRAYS = "ring xs lines edges cores trimmed keys slots places sizes scratch results"
_KERNELS = "fold push push_at read clear"
# `folded` values have left the ring for `lines`. At `limit` values, the ring is full. A store
# is `altered` once it has grown or taken on positions.
FIELDS = [
    *((name, np.int64) for name in f"{_SIZES} {ARRAYS} {_KERNELS}".split()),
    ("quantile", np.float64),
    ("origin", np.float64),
]
STORE = np.dtype(FIELDS)


@returns_view
def ring_of(store: Any, row: int) -> np.ndarray:
    return row_at(store.ring, row, (store.capacity,), np.float64)


@returns_view
def positions_of(store: Any) -> np.ndarray:
    """Slot for slot with the rings, or empty where the steps are even."""
    return row_at(store.xs, 0, (store.capacity if store.xs else 0,), np.float64)


@returns_view
def folded_of(store: Any, row: int) -> np.ndarray:
    """The `Line` of the values that have left the ring."""
    return row_at(store.lines, row, (len(EMPTY),), np.float64)
