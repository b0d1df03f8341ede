"""Rolling quantiles of any length, and trimmed rolling fits; wavelet.cu explains them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats.cuda.statistics import LINE, Tables, for_each, program

LEAF = 8  # values in the smallest node of a tree
BATCH = 2**22  # windows that are searched at a time, which bounds the scratch memory


def wavelet_program(dtype: Any, uneven: bool = False) -> Program:
    return program("wavelet.cu", dtype, 128, UNEVEN=uneven, LEAF=LEAF)


def quantiles(device: Gpu, y: Array, window: int, q: float, out: Array) -> None:
    for first, batch in _batches(device, y, None, window):
        *_, order = batch.descend(q)
        batch.launch("write_quantiles", batch.y, order, batch.queries, batch.windows, out[first:])


def trimmed_fits(
    device: Gpu, y: Array, x: Array, window: int, quantile: float, tables: Tables
) -> None:
    for first, batch in _batches(device, y, x, window):
        lines = device.xp.zeros((batch.windows, LINE), np.float64)
        for order in batch.descend(quantile):
            nodes = batch.tree(order)
            state = (batch.y, batch.x, order, nodes, batch.queries, batch.windows, lines)
            batch.launch("add_below", *state)
        batch.launch("write_trimmed", *state, window, y.size, first, *tables)


def _batches(device: Gpu, y: Array, x: Array, window: int) -> Iterator[tuple[int, "_Batch"]]:
    """Each with the index of its first window's last value."""
    step = max(BATCH, window)
    for first in range(window - 1, y.size, step):
        span = slice(first + 1 - window, first + step)
        yield first, _Batch(device, y[span], None if x is None else x[span], window)


class _Batch:
    """The search for the quantiles of all the windows of `y`."""

    def __init__(self, device: Gpu, y: Array, x: Array, window: int) -> None:
        self.device, self.y, self.x = device, y, x
        self.window, self.windows = window, y.size - window + 1
        self.code = wavelet_program(y.dtype, x is not None)
        self.queries = device.xp.empty((self.windows, 6), np.int64)

    def launch(self, name: str, *arguments: Any) -> None:
        for_each(self.code, self.device, name, self.y.size, *arguments)

    def descend(self, quantile: float) -> Iterator[Array]:
        """Yields the values' order after each split. It is valid until the next."""
        xp, size, windows = self.device.xp, self.y.size, self.windows
        top = size.bit_length()
        keys, bits = xp.empty(size, np.uint64), xp.zeros(size + 1, np.int64)
        items, spare = xp.empty((2, 2, size), np.int64)  # ordinals and order
        self.launch("make_keys", self.y, size, keys)
        self.launch("make_ordinals", keys, xp.sort(keys), size, top, *items, bits)
        for bit in range(top, -1, -1):
            ones = xp.cumsum(bits)
            self.launch("split", ones, size, bit, *items, *spare, bits)
            items, spare = spare, items
            if bit == top:
                self.launch("start_queries", ones, windows, self.window, quantile, self.queries)
            else:
                self.launch("descend", ones, size, windows, self.queries)
                yield items[1]

    def tree(self, order: Array) -> Array:
        """The nodes that the ranges of a window need."""
        size, length = self.y.size, LEAF
        nodes = self.device.xp.empty((2 * size // LEAF, LINE), np.float64)
        while length <= self.window:
            arguments = (self.y, self.x, order, size, length, nodes)
            for_each(self.code, self.device, "build_level", size // length, *arguments)
            length *= 2
        return nodes
