"""Changes of several steps that no signal, and no fork, may find half done."""

import functools
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# Ctrl-C, time-outs, and what job schedulers send before they evict a job.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_LONGEST_HOLD = 10.0  # seconds, after which another signal gets through to a change that hangs
# The same functions without their conversion to enums, which takes ten times as long as they do.
_signal: Any = getattr(signal, "_signal", signal)


class _Hold:
    """A signal handler that keeps signals for the `handlers` that it has displaced."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, Any], Any]] = {}
        self._held: dict[int, Any] = {}
        self._until = float("inf")

    def __call__(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        if now >= self._until:
            self.handlers[number](number, frame)
        else:
            self._held[number], self._until = frame, min(self._until, now + _LONGEST_HOLD)

    def release(self) -> None:
        try:
            for number, handler in reversed(self.handlers.items()):
                _signal.signal(number, handler)
        finally:
            self._until = 0.0  # if an interrupt has left this installed, it only passes signals on
        for number, frame in self._held.items():
            self.handlers[number](number, frame)


def uninterrupted(function: F) -> F:
    """Makes Python's signal handlers, and so KeyboardInterrupt, wait until a call has ended.

    It costs about two microseconds. A path that cannot afford that changes state in one assignment
    or one kernel call instead.
    """

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if threading.get_ident() != threading.main_thread().ident:  # handlers run only there
            return function(*arguments, **keywords)
        hold = _Hold()
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    hold.handlers[number] = handler
                    _signal.signal(number, hold)
            return function(*arguments, **keywords)
        finally:
            hold.release()

    return cast(F, call)


class _Abandoned:
    """Takes the place of a lock whose holder does not exist in this process."""

    def acquire(self, blocking: bool = True) -> bool:
        return False

    def __enter__(self) -> NoReturn:
        raise RuntimeError(
            "this process was forked while another thread was changing this object, so its state "
            "is incomplete; fork between steps"
        )

    def __exit__(self, *_: Any) -> None:
        pass


_lock_owners: weakref.WeakSet[Any] = weakref.WeakSet()


def give_lock(owner: Any, shared: Any = None) -> None:
    """Sets `owner._lock`, which in a forked child raises an error where it would hang."""
    owner._lock = threading.RLock() if shared is None else shared
    _lock_owners.add(owner)


def _after_fork() -> None:
    for owner in _lock_owners:
        if owner._lock.acquire(blocking=False):
            owner._lock.release()
        else:
            owner._lock = _Abandoned()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
