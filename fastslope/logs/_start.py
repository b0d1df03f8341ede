"""Gets the command's kernels ready on two cores, while its logs are being read."""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import numpy as np
from numba.core import event

from fastslope._stats.counts import count_steps_without_decrease
from fastslope._stats.series import fit

T = TypeVar("T")

_LEVEL = np.ones(100)


class _NotCached(Exception):
    pass


class _RefuseToCompile(event.Listener):
    def on_start(self, _: event.Event) -> None:
        raise _NotCached

    def on_end(self, _: event.Event) -> None:
        pass


def read_while_starting(read: Callable[[], T], is_long: bool) -> T:
    """The result of `read`, which runs in another process if it `is_long`."""
    # A fork is not safe once Polars has started its threads.
    if sys.platform != "linux" or "polars" in sys.modules:
        return read()
    if not is_long:
        _load_kernels()
        return read()
    with _pool() as pool:
        reading = pool.submit(read)
        _load_kernels()
        return reading.result()


def _load_kernels() -> None:
    try:
        with event.install_listener("numba:compile", _RefuseToCompile()):
            _fit()
    except _NotCached:  # Numba compiles on one thread, but processes share its cache
        with _pool() as pool:
            pool.submit(count_steps_without_decrease, _LEVEL)
            _fit()


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _fit() -> None:
    fit(_LEVEL, x=np.arange(100.0), correlated=True)
