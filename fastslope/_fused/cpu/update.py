"""Launches plans on the CPU: one call for any number of arrays, threaded if they are large."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from fastslope._compile.jit import jitable, kernel
from fastslope._compile.memory import call, pointer, word
from fastslope._core.devices import Array
from fastslope._fused.cpu import threads
from fastslope._fused.cpu.update_source import compiled, source
from fastslope._fused.layout import address_of
from fastslope._fused.plan import Plan
from fastslope._fused.table import Table

# The work is cut by its size alone, so sums do not depend on the number of threads.
_SMALLEST_SHARE = 2**13
_MOST_SHARES = 256
_THREADS_FROM, _THREADS_ALWAYS_FROM = 2**16, 2**23
_LARGE_FROM = 2**21

_SHARES, _FIRSTS, _SUMS, _TOTALS = range(4)
_CHUNK_WORDS = 5  # the row's address, start, stop, whether to count, and the function's address
_SUM_BYTES = 64  # a cache line for each share


@jitable
def _run_share(job: int, share: Any, argument: float) -> None:
    sums = word(job, _SUMS) + _SUM_BYTES * share
    pointer(sums, np.float64)[0] = pointer(sums, np.float64)[1] = 0.0
    chunk, end = word(word(job, _FIRSTS), share), word(word(job, _FIRSTS), share + 1)
    while chunk < end:
        call(word(chunk, 4), chunk, argument, sums)
        chunk += 8 * _CHUNK_WORDS


@jitable
def _finish(job: int, argument: float) -> None:
    """The last share advances the counters, which all the others must have read by then."""
    shares = word(job, _SHARES)
    _run_share(job, shares, argument)
    first = second = 0.0
    while shares >= 0:
        sums = pointer(word(job, _SUMS) + _SUM_BYTES * shares, np.float64)
        first, second, shares = first + sums[0], second + sums[1], shares - 1
    totals = pointer(word(job, _TOTALS), np.float64)
    totals[0], totals[1] = first, second


@jitable
def run_serially(job: int, argument: float) -> None:
    for share in range(word(job, _SHARES)):
        _run_share(job, share, argument)
    _finish(job, argument)


def _threaded(job: int, argument: float) -> None:
    for share in numba.prange(word(job, _SHARES)):
        _run_share(job, np.int64(share), argument)
    _finish(job, argument)


@functools.cache
def _drivers() -> tuple[Any, Any]:
    """They reach a plan's code by address, so each is compiled once for all plans."""
    serial = kernel(run_serially, nogil=True).compile((numba.int64, numba.float64))
    return serial, kernel(_threaded, nogil=True, parallel=True)


def threaded_or_not(size: int) -> Callable[[int, float], None]:
    """What runs a job on this many elements."""
    serial, threaded = _drivers()
    if size >= _THREADS_ALWAYS_FROM:
        return functools.partial(threads.run, serial, threaded)
    return threads.Faster(serial, threaded).run if size >= _THREADS_FROM else serial


class Job:
    """Shares of chunks, as the drivers read them. The last share runs after all others."""

    def __init__(self, shares: list[list[Any]], totals: Array | None) -> None:
        chunks = np.array([chunk for share in shares for chunk in share], np.int64)
        firsts = address_of(chunks) + 8 * _CHUNK_WORDS * np.cumsum([0, *map(len, shares)])
        sums = np.zeros((len(shares), _SUM_BYTES), np.uint8)
        self.totals = np.zeros(2) if totals is None else totals
        job = np.array([len(shares) - 1, *map(address_of, (firsts, sums, self.totals))], np.int64)
        self.address, self._memory = address_of(job), (chunks, firsts, sums, job)


class Launch:
    """Runs each plan on its rows of a table. Their sums of squares go to `totals`."""

    def __init__(
        self, table: Table, plans: Sequence[tuple[Plan, list[int]]], totals: Array | None
    ) -> None:
        large = sum(table.sizes) >= _LARGE_FROM
        functions = [
            (compiled(source(plan, table.columns, large)).address, rows) for plan, rows in plans
        ]
        work = sorted((row, function) for function, rows in functions for row in rows)
        shares = _shares([(table.row_address(row), table.sizes[row], f) for row, f in work])
        self._memory = table, Job(shares, totals)
        self.job, self._drive = self._memory[1].address, threaded_or_not(sum(table.sizes))

    def run(self, argument: float, source: Any) -> None:
        self._drive(self.job, argument)


def _shares(arrays: list[tuple[int, int, int]]) -> list[list[tuple[int, ...]]]:
    """Cuts (row, size, function) into equal shares of chunks, and the last one that counts."""
    total = sum(size for _, size, _ in arrays)
    if total < _THREADS_FROM:
        return [[(row, 0, size, 1, function) for row, size, function in arrays]]
    count = min(_MOST_SHARES, 1 << (total // _SMALLEST_SHARE).bit_length() - 1)
    length = -(-total // count)
    shares: list[list[tuple[int, ...]]] = [[] for _ in range(count)]
    before = 0
    for row, size, function in arrays:
        start = 0
        while start < size:
            share = min((before + start) // length, count - 1)
            stop = (share + 1) * length - before
            stop = min(size, stop + -stop % 64)  # whole vectors and cache lines
            shares[share].append((row, start, stop, 0, function))
            start = stop
        before += size
    return [*shares, [(row, 0, 0, 1, function) for row, _, function in arrays]]


def is_writable(array: Array, source: Any) -> bool:
    return bool(array.flags.writeable)


def as_result(flag: Array) -> Any:
    """What a step returns for a flag in this device's memory."""
    return bool(flag)
