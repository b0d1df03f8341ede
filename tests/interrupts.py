"""Ctrl-C, pressed at each line in turn."""

import itertools
import signal
import sys
from pathlib import Path

import fastslope

PACKAGE = str(Path(fastslope.__file__).parent)


def interrupted_at(line, action):
    """Sends SIGINT before the package's `line`th line. False if the action ends sooner."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, handler)
    assert next(lines) <= line, "the interrupt was lost"
    return False
