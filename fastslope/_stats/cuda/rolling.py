"""Statistics of every window. The rows are laid end to end, and each row's head is blanked last."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats.cuda.statistics import LINE, Tables, for_each, program, trend_tables

LEAF = 8  # as in tree.cuh
LANES, STRETCH = 4, 128
BATCH = 2**22  # windows that are ranked at a time, which bounds the scratch memory


def sliding_program(dtype: Any) -> Program:
    return program("rolling.cu", dtype, 128, LANES=LANES, STRETCH=STRETCH)


def ranks_program(dtype: Any) -> Program:
    return program("ranks.cu", dtype, 128)


def rolling_slope(device: Gpu, series: Array, window: int) -> Array:
    out = device.xp.empty(series.shape, np.float64)
    _slide(device, series, window, None, out)
    return _blank(out, series, window, np.nan)


def rolling_quantile(device: Gpu, series: Array, window: int, q: float) -> Array:
    out = device.xp.empty(series.size, np.float64)
    for first, batch in _batches(device, series, window):
        *_, order = batch.descend(q)
        batch.launch("write_quantiles", batch.y, order, batch.queries, batch.windows, out[first:])
    return _blank(out, series, window, np.nan).reshape(series.shape)


def rolling_fit(device: Gpu, series: Array, window: int, quantile: float) -> Tables:
    counts, fields = trend_tables(device, series.size)
    if quantile < 1:
        _trim(device, series, window, quantile, counts, fields)
    else:
        _slide(device, series, window, counts, fields)
    return _blank(counts, series, window, 0), _blank(fields, series, window, np.nan)


def _blank(results: Array, series: Array, window: int, value: float) -> Array:
    if results.size:
        results.reshape(-1, series.shape[1])[:, : window - 1] = value
    return results


def _tree(code: Program, device: Gpu, y: Array, order: Array, longest: int) -> Array:
    """The nodes that ranges of up to `longest` values need."""
    nodes = device.xp.empty((2 * y.size // LEAF, LINE), np.float64)
    length = LEAF
    while length <= longest:
        for_each(code, device, "build_level", y.size // length, y, order, y.size, length, nodes)
        length *= 2
    return nodes


def _slide(device: Gpu, series: Array, window: int, counts: Array, fields: Array) -> None:
    rows, size = series.shape
    if size < window:
        return
    y = device.xp.ascontiguousarray(series)
    code = sliding_program(y.dtype)
    stretches = -(-(size - window + 1) // STRETCH)
    arguments = (y, _tree(code, device, y, None, window), rows, size, window, stretches)
    for_each(code, device, "rolling_fits", rows * stretches * LANES, *arguments, counts, fields)


def _trim(device: Gpu, series: Array, window: int, quantile: float, *tables: Array) -> None:
    for first, batch in _batches(device, series, window):
        lines = device.xp.zeros((batch.windows, LINE), np.float64)
        for order in batch.descend(quantile):
            nodes = _tree(batch.code, device, batch.y, order, window)
            state = (batch.y, order, nodes, batch.queries, batch.windows, lines)
            batch.launch("add_below", *state)
        batch.launch("write_trimmed", *state, window, series.size, first, *tables)


def _batches(device: Gpu, series: Array, window: int) -> Iterator[tuple[int, "_Batch"]]:
    """Each with the flat index of its first window's last value."""
    if series.shape[1] >= window:
        y, step = device.xp.ascontiguousarray(series).reshape(-1), max(BATCH, window)
        for first in range(window - 1, y.size, step):
            yield first, _Batch(device, y[first + 1 - window : first + step], window)


class _Batch:
    """The search for the quantiles of all the windows of `y`; ranks.cu explains it."""

    def __init__(self, device: Gpu, y: Array, window: int) -> None:
        self.device, self.y, self.window, self.windows = device, y, window, y.size - window + 1
        self.code = ranks_program(y.dtype)
        self.queries = device.xp.empty((self.windows, 6), np.int64)

    def launch(self, name: str, *arguments: Any) -> None:
        for_each(self.code, self.device, name, self.y.size, *arguments)

    def descend(self, quantile: float) -> Iterator[Array]:
        """Yields the values' order after each split by rank. It is valid until the next."""
        xp, size, windows = self.device.xp, self.y.size, self.windows
        top = size.bit_length()
        keys, bits = xp.empty(size, np.uint64), xp.zeros(size + 1, np.int64)
        items, spare = xp.empty((2, 2, size), np.int64)  # ranks and order
        self.launch("make_keys", self.y, size, keys)
        self.launch("make_ranks", keys, xp.sort(keys), size, top, *items, bits)
        for bit in range(top, -1, -1):
            ones = xp.cumsum(bits)
            self.launch("split", ones, size, bit, *items, *spare, bits)
            items, spare = spare, items
            if bit == top:
                self.launch("start_queries", ones, windows, self.window, quantile, self.queries)
            else:
                self.launch("descend", ones, size, windows, self.queries)
                yield items[1]
