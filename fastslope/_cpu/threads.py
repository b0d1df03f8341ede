"""The one way into Numba's thread pool, which is unsafe by itself in three ways."""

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


@functools.cache
def _start() -> None:
    """Starting the pool sets the starter's OpenMP thread count, which is torch's too."""
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()


def run(serial: Callable[..., T], threaded: Callable[..., T], *arguments: Any) -> T:
    """Calls `threaded` if the pool is free, and otherwise `serial`."""
    if numba.config.NUMBA_NUM_THREADS == 1 or not _pool.acquire(False):
        return serial(*arguments)
    try:
        _start()
        return threaded(*arguments)
    finally:
        _pool.release()
