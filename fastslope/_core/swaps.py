"""Weights that hold an average for now, and how checkpoints and rollbacks see past it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from fastslope._core.atomic import uninterrupted


class Swap(Protocol):
    thread: int
    holds_average: bool

    def exchange(self) -> None:
        """Exchanges the weights' contents with the copy that was set aside."""


active: list[Any] = []  # from the outermost


@contextmanager
def true_weights(swaps: Iterable[Swap] | None = None) -> Iterator[None]:
    """Within this context these swaps are undone; by default, all that this thread has made."""
    if swaps is None:
        swaps = [swap for swap in active if swap.thread == threading.get_ident()]
    chosen = [swap for swap in swaps if swap.holds_average]
    if not chosen:
        yield
        return
    try:
        _hold_average(chosen[::-1], False)
        yield
    finally:
        _hold_average(chosen, True)


@uninterrupted
def _hold_average(swaps: list[Swap], wanted: bool) -> None:
    for swap in swaps:
        if swap.holds_average is not wanted:
            swap.exchange()
            swap.holds_average = wanted
