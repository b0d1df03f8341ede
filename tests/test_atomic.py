"""Signals wait for a change to end, and are then delivered."""

import signal
import threading

import pytest

from fastslope._core import atomic


@pytest.fixture
def seen():
    """What has happened, in order. SIGTERM adds to it, as a job's own handler would."""
    happened = []
    handler = signal.signal(signal.SIGTERM, lambda *_: happened.append("signal"))
    yield happened
    signal.signal(signal.SIGTERM, handler)


def test_a_handler_runs_after_the_outermost_change_even_if_that_fails(seen):
    handler = signal.getsignal(signal.SIGTERM)

    @atomic.uninterrupted
    def outer():
        atomic.uninterrupted(signal.raise_signal)(signal.SIGTERM)
        seen.append("changed")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        outer()
    assert seen == ["changed", "signal"]
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_later_signal_gets_through_to_a_change_that_hangs(seen, monkeypatch):
    monkeypatch.setattr(atomic, "_LONGEST_HOLD", 0.0)

    @atomic.uninterrupted
    def change():
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
            seen.append("waiting")

    change()
    assert seen[:3] == ["waiting", "signal", "waiting"]


def test_other_threads_need_no_handlers(seen):
    thread = threading.Thread(target=atomic.uninterrupted(seen.append), args=["changed"])
    thread.start()
    thread.join()
    assert seen == ["changed"]
