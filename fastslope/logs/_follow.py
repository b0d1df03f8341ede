"""Keeps up with logs that are still being written."""

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from fastslope.logs._log import Log
from fastslope.logs._read import LARGEST_LOG, read_stream
from fastslope.logs._runs import candidates, read_all

Version = tuple[Callable[[], dict[str, Log]], bool]

_POLL_SECONDS = 0.25


def versions(paths: list[str], column: str | None) -> Iterator[Version]:
    """Each time the logs have changed, a function that reads them, and whether more may come."""
    for path in set(paths) - {"-"}:
        os.stat(path)  # a misspelt name is not worth waiting for
    is_pipe = paths[0] == "-" or not (os.path.isfile(paths[0]) or os.path.isdir(paths[0]))
    for version in _pipe_versions(paths[0], column) if is_pipe else _file_versions(paths, column):
        started = time.monotonic()
        if version is not None:
            yield version
        # Resting as long as the work took leaves the processor to the training.
        if version is None or version[1]:
            time.sleep(max(_POLL_SECONDS, time.monotonic() - started))


def _file_versions(paths: list[str], column: str | None) -> Iterator[Version | None]:
    """Looks at the files afresh, since loggers such as Lightning's rewrite them."""
    seen = None
    while True:
        files = [
            file
            for path in map(Path, paths)
            for file in (candidates(path, column) if path.is_dir() else [path])
        ]
        now = seen
        with contextlib.suppress(FileNotFoundError):  # one is being replaced
            now = [(it.st_ino, it.st_size, it.st_mtime_ns) for it in map(os.stat, files)]
        yield (partial(read_all, paths, column, True), True) if seen != (seen := now) else None


def _pipe_versions(path: str, column: str | None) -> Iterator[Version | None]:
    descriptor = sys.stdin.fileno() if path == "-" else os.open(path, os.O_RDONLY)
    received = bytearray()
    errors: list[OSError] = []

    def drain() -> None:  # on its own thread, so that the writer never waits for a report
        try:
            while len(received) <= LARGEST_LOG and (chunk := os.read(descriptor, 1 << 20)):
                received.extend(chunk)
        except OSError as error:
            errors.append(error)

    def read(growing: bool) -> dict[str, Log]:
        return {path: read_stream(io.BytesIO(received), column, growing)}

    reader = threading.Thread(target=drain, daemon=True)
    reader.start()
    size = 0
    while reader.is_alive():
        yield (partial(read, True), True) if size != (size := len(received)) else None
    if errors:
        raise errors[0]
    yield partial(read, False), False
