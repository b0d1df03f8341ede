"""The one way into Numba's thread pool, which is neither safe nor polite by itself."""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numba

T = TypeVar("T")

# Numba's fallback pool aborts the process when two threads enter it at once.
_pool = threading.Lock()

if hasattr(os, "register_at_fork"):
    # GNU OpenMP does not survive a fork, whoever started it, so in a child it is taken for good.
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


# By default OpenMP's idle threads spin for milliseconds, on the cores that the caller's next matrix
# product needs. This has no effect if OpenMP is loaded already, as it is by torch, which shares it.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}


@functools.cache
def _start() -> None:
    chosen = any(name in os.environ for name in ("OMP_WAIT_POLICY", *_BRIEF_SPIN))
    borrowed = {} if chosen else _BRIEF_SPIN
    os.environ.update(borrowed)
    try:
        # Starting the pool sets the starter's OpenMP thread count, which is torch's too.
        starter = threading.Thread(target=numba.get_num_threads)
        starter.start()
        starter.join()
    finally:
        for name in borrowed:
            del os.environ[name]


def run(serial: Callable[..., T], threaded: Callable[..., T], *arguments: Any) -> T:
    """Calls `threaded` if the pool is free, and otherwise `serial`."""
    if numba.config.NUMBA_NUM_THREADS == 1 or not _pool.acquire(False):
        return serial(*arguments)
    try:
        _start()
        return threaded(*arguments)
    finally:
        _pool.release()


class Faster:
    """For work that is repeated and short: uses threads only while they save time.

    They cost more than such work if they must be woken each time, or if other cores are busy.
    Both functions must give the same bits, so that the clock decides nothing else.
    """

    # Threads have a credit of seconds, which grows by what they save and shrinks by what they lose.
    _FIRST_CREDIT, _MOST_CREDIT = 0.002, 0.02
    _REST_PER_LOSS, _LONGEST_REST = 20, 0.5

    def __init__(self, serial: Callable[..., None], threaded: Callable[..., None]) -> None:
        self._serial, self._threaded = serial, threaded
        self._credit, self._resting_until, self._serial_seconds = self._FIRST_CREDIT, 0.0, 0.0
        self._calls = 0

    def run(self, *arguments: Any) -> None:
        start = time.perf_counter()
        self._calls += 1
        if start < self._resting_until or self._calls == 2:
            self._serial(*arguments)
            self._serial_seconds = time.perf_counter() - start
            return
        run(self._serial, self._threaded, *arguments)
        if self._calls == 1:  # it compiled, and touched new memory
            return
        end = time.perf_counter()
        self._credit = min(self._credit + self._serial_seconds - (end - start), self._MOST_CREDIT)
        if self._credit < 0:
            lost, self._credit = self._FIRST_CREDIT - self._credit, self._FIRST_CREDIT
            self._resting_until = end + min(self._REST_PER_LOSS * lost, self._LONGEST_REST)
