"""Spreads whole-series work over threads, as contiguous tiles of series."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

# About ten times what it costs to hand work to another thread.
NANOSECONDS_PER_THREAD = 200_000
TILE_VALUES = 2**17

# Takes a C-contiguous tile, its first row's number, and the range of its pieces to do.
Task = Callable[[np.ndarray, int, int, int], None]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS, "fastslope")


if hasattr(os, "register_at_fork"):  # a child inherits the pool but not its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def contiguous(series: np.ndarray) -> np.ndarray:
    flags = series.flags
    return series if flags.c_contiguous and flags.aligned else series.copy()


def for_tiles(series: np.ndarray, task: Task, nanoseconds: float, pieces: int = 1) -> None:
    """Runs `task` over all `pieces` of every row. `nanoseconds` is roughly its cost per value."""
    rows = len(series)
    worth = int(series.size * nanoseconds) // NANOSECONDS_PER_THREAD
    threads = min(numba.config.NUMBA_NUM_THREADS, worth)
    if threads < 2:
        _rows(series, task, pieces, 0, rows)
    elif rows >= 4 * threads or rows >= pieces:
        _split(functools.partial(_rows, series, task, pieces), rows, threads)
    else:
        for row in range(rows):
            _split(functools.partial(task, contiguous(series[row : row + 1]), row), pieces, threads)


def _rows(series: np.ndarray, task: Task, pieces: int, first: int, last: int) -> None:
    size = series.shape[1]
    # Strided rows are gathered several at a time, so that each cache line is fetched once.
    height = last if series.flags.c_contiguous else max(TILE_VALUES // size, min(8, last // 16), 1)
    for row in range(first, last, height or 1):
        task(contiguous(series[row : min(row + height, last)]), row, 0, pieces)


def _split(work: Callable[[int, int], None], count: int, threads: int) -> None:
    threads = min(threads, count)
    edges = [count * part // threads for part in range(threads + 1)]
    others = [_pool().submit(work, *edges[part : part + 2]) for part in range(1, threads)]
    work(*edges[:2])
    for other in others:
        other.result()
