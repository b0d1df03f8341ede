"""Spreads whole-series work over threads, as contiguous tiles of series."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent import futures

import numba
import numpy as np

from fastslope._compile.entry import on_values

# About ten times what it costs to hand work to another thread.
NANOSECONDS_PER_THREAD = 200_000
TILE_VALUES = 2**16
_EVEN = np.empty((1, 0))

# Takes a C-contiguous tile, its first row's number, and the range of its chunks to do.
Task = Callable[[np.ndarray, int, int, int], None]


@functools.cache
def _pool() -> futures.Executor:
    return futures.ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "fastslope")


if hasattr(os, "register_at_fork"):  # a child inherits the pool but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def contiguous(series: np.ndarray) -> np.ndarray:
    flags = series.flags
    return series if flags.c_contiguous and flags.aligned else series.copy()


def position_rows(x: np.ndarray | None) -> np.ndarray:
    """As kernels take them: a row for all the series or for each, which is empty without any."""
    return _EVEN if x is None else x if x.flags.carray else x.copy()


def scratch(*shape: int) -> np.ndarray:
    """With room on both sides: two threads' small arrays would otherwise share a cache line."""
    return np.empty((shape[0] + 32, *shape[1:]))[16:-16]


def for_tiles(series: np.ndarray, task: Task, nanoseconds: float, chunks: int = 1) -> None:
    """Runs `task` over all `chunks` of every row. `nanoseconds` is roughly its cost per value."""
    rows, worth = len(series), series.size * nanoseconds / NANOSECONDS_PER_THREAD
    threads = 1 if worth < 2 else min(numba.config.NUMBA_NUM_THREADS, int(worth))
    if threads == 1:
        _rows(series, task, chunks, 0, rows)
    elif rows >= 4 * threads or rows >= chunks:
        _split(functools.partial(_rows, series, task, chunks), rows, threads)
    else:
        for row in range(rows):
            _split(functools.partial(task, contiguous(series[row : row + 1]), row), chunks, threads)


def _rows(series: np.ndarray, task: Task, chunks: int, first: int, last: int) -> None:
    if series.flags.c_contiguous or series.size < TILE_VALUES or not series.flags.aligned:
        task(contiguous(series[first:last]), first, 0, chunks)
        return
    # Several rows at a time, so that a cache line that runs across them is fetched once.
    size = series.shape[1]
    height = max(TILE_VALUES // size, min(32, len(series) // 32), 1)
    buffer = np.empty((height, size), series.dtype)
    for row in range(first, last, height):
        tile = buffer[: last - row]
        if series.strides[1] == series.itemsize:  # plain copies, with no kernel to compile
            tile[...] = series[row : row + len(tile)]
        else:
            _gather(series[row : row + len(tile)], tile)
        task(tile, row, 0, chunks)


@on_values(nogil=True, layout="A")
def _gather(series: np.ndarray, tile: np.ndarray) -> None:
    """NumPy's own copy takes four times as long to transpose."""
    rows, size = tile.shape
    whole = size - size % 8  # eight lines stay in the cache even if they all map to one set
    for start in range(0, whole, 8):
        for row in range(rows):
            for i in range(8):
                tile[row, np.uintp(start + i)] = series[row, np.uintp(start + i)]
    for i in range(whole, size):
        for row in range(rows):
            tile[row, i] = series[row, i]


def _split(work: Callable[[int, int], None], count: int, threads: int) -> None:
    threads = min(threads, count)
    edges = [count * part // threads for part in range(threads + 1)]
    others = []
    with contextlib.suppress(RuntimeError):  # Python is shutting down, and starts no more work
        for _ in range(1, threads):
            others.append(_pool().submit(work, *edges[-2:]))
            edges.pop()
    work(0, edges[-1])
    for other in others:
        other.result()
