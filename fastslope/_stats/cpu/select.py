"""One quantile of a whole array, by quickselect without unpredictable branches."""

import math

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._compile.jit import jitable
from fastslope._stats.cpu.compact import compact
from fastslope._stats.cpu.summarise import LARGEST, count_finite
from fastslope._stats.quantile import rank_position
from fastslope.ops import isfinite, where

SAMPLE = 16


def select_rows(tile: np.ndarray, quantile: float) -> np.ndarray:
    """The quantile of the finite values in each row; NaN if there are none."""
    out = np.empty(len(tile))
    _select_rows(tile, quantile, np.empty(SAMPLE + tile.shape[1]), out)
    return out


def select_one(values: np.ndarray, quantile: float) -> float:
    return _select_one.builds[values.dtype](values, quantile, np.empty(SAMPLE + len(values)))


@on_values(nogil=True)
def _select_rows(tile: np.ndarray, quantile: float, scratch: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(tile)):
        out[row] = select(tile[row], quantile, scratch)


@jitable
def select(values: np.ndarray, quantile: float, scratch: np.ndarray) -> float:
    size = count_finite(values)
    if size == 0:
        return math.nan
    rank = int(rank_position(size, quantile))
    sample, rest = scratch[:SAMPLE], scratch[SAMPLE:]
    pivot, size, rank = _narrow(values, size, rank, sample, rest)
    while size > 0:
        pivot, size, rank = _narrow(rest[:size], size, rank, sample, rest)
    return pivot


_select_one = on_values(nogil=True)(select)


@jitable
def _narrow(
    values: np.ndarray, size: int, rank: int, sample: np.ndarray, rest: np.ndarray
) -> tuple[float, int, int]:
    """Moves the side of a pivot that holds `rank` to `rest`; its size is 0 if the pivot is it."""
    pivot = _pivot(values, (rank + 0.5) / size, sample)
    below = above = 0
    for i in range(len(values)):
        below += (values[i] < pivot) & (values[i] >= -LARGEST)
        above += (values[i] > pivot) & (values[i] <= LARGEST)
    if below <= rank < size - above:
        return pivot, 0, 0
    if rank < below:
        low, high = -LARGEST, np.nextafter(pivot, -math.inf)
    else:
        low, high, rank = np.nextafter(pivot, math.inf), LARGEST, rank - (size - above)
    # The bound ends the search even if another thread is writing to the input.
    return pivot, min(compact(values, low, high, rest), size - 1), rank


@jitable
def _pivot(values: np.ndarray, fraction: float, sample: np.ndarray) -> float:
    """A finite value that probably lies a little to the middle of the one wanted."""
    size = len(values)
    finite = 0
    for i in range(SAMPLE):
        if size <= SAMPLE:
            value = values[i] if i < size else math.inf
        else:  # golden-ratio steps cover the array evenly and follow no period in it
            value = values[int(((i + size) * 2654435769 & 0xFFFFFFFF) * 2.0**-32 * size)]
        sample[i] = where(isfinite(value), value, math.inf)
        finite += isfinite(value)
    if finite == 0:
        for i in range(size):
            if isfinite(values[i]):
                return np.float64(values[i])
    margin = 0.0 if size <= SAMPLE else (1.5 if fraction < 0.5 else -1.5)
    wanted = min(max(int(fraction * finite + margin), 0), finite - 1)
    pivot = -math.inf
    for i in range(SAMPLE):
        smaller = 0
        for j in range(SAMPLE):
            smaller += sample[j] < sample[i]
        pivot = max(pivot, where(smaller <= wanted, np.float64(sample[i]), -math.inf))
    return pivot
