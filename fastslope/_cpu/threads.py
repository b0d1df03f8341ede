"""The one way into Numba's thread pool, which is neither safe nor polite by itself."""

import functools
import os
import threading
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
