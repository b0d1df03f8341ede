"""One quantile of each row."""

import numpy as np

from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats.cuda.statistics import divide_up, program, threads_for

# A long row is shared among blocks, in parts of at least this length.
SHORTEST_PART, MAX_PARTS = 16384, 4096


def select_rows(device: Gpu, series: Array, quantile: float) -> Array:
    """Of the finite values in each row of a contiguous array."""
    xp, (rows, size) = device.xp, series.shape
    code = program("select.cu", series.dtype, threads_for(size))
    cutoffs, parts = xp.empty(rows, np.float64), min(divide_up(size, SHORTEST_PART), MAX_PARTS)
    if parts <= 1:
        code.launch(device, "select_rows", rows, series, size, quantile, cutoffs)
        return cutoffs
    searches, totals = xp.zeros((rows, 2), np.int64), xp.zeros((rows, 256), np.uint64)
    for shift in range(56, -1, -8):
        code.launch(
            device, "tally_parts", rows * parts, series, size, parts, searches, shift, totals
        )
        code.launch(device, "narrow_rows", rows, searches, shift, totals, quantile, cutoffs)
    return cutoffs
