"""Keeps up with a log that is still being written."""

import os
import stat
import sys
import threading
import time
from collections.abc import Iterator

from fastslope.logs._read import LARGEST_LOG, check_size, read_bytes

_POLL_SECONDS = 0.25


def versions(path: str) -> Iterator[tuple[bytes, bool]]:
    """The log's whole content each time it has changed, and whether more may come."""
    is_pipe = path == "-" or not stat.S_ISREG(os.stat(path).st_mode)
    for version in _pipe_versions(path) if is_pipe else _file_versions(path):
        started = time.monotonic()
        if version is not None:
            yield version
        # Resting as long as the work took leaves the processor to the training.
        if version is None or version[1]:
            time.sleep(max(_POLL_SECONDS, time.monotonic() - started))


def _file_versions(path: str) -> Iterator[tuple[bytes, bool] | None]:
    """Opens the file afresh, since loggers such as Lightning's rewrite it."""
    seen = None
    while True:
        data = None
        try:
            with open(path, "rb") as file:
                status = os.fstat(file.fileno())
                if seen != (seen := (status.st_ino, status.st_size, status.st_mtime_ns)):
                    data = read_bytes(file)
        except FileNotFoundError:  # it is being replaced
            seen = None
        yield None if data is None else (data, True)


def _pipe_versions(path: str) -> Iterator[tuple[bytes, bool] | None]:
    descriptor = sys.stdin.fileno() if path == "-" else os.open(path, os.O_RDONLY)
    received = bytearray()
    errors: list[OSError] = []

    def drain() -> None:  # on its own thread, so that the writer never waits for a report
        try:
            while len(received) <= LARGEST_LOG and (chunk := os.read(descriptor, 1 << 20)):
                received.extend(chunk)
        except OSError as error:
            errors.append(error)

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    size = 0
    while reader.is_alive():
        yield (bytes(received), True) if size != (size := len(received)) else None
    if errors:
        raise errors[0]
    check_size(len(received))
    yield bytes(received), False
