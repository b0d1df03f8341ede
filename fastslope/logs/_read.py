"""From a file to a `Log`."""

import io
import os
from typing import BinaryIO

from fastslope.logs._log import Log, LogError, missing_extra

LARGEST_LOG = 2**31 - 1
_HELD_WHOLE = 1 << 26  # bytes; a logger may rewrite a small file while it is being read


def read_path(path: str | os.PathLike[str], column: str | None, growing: bool = False) -> Log:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _HELD_WHOLE:
            return read_stream(file, column, growing)
        _check_size(size)
        return _parse(file, size, column, growing)


def read_stream(file: BinaryIO, column: str | None, growing: bool = False) -> Log:
    """In a `growing` log, a line counts only once its line break is there."""
    held = io.BytesIO()
    while chunk := file.read(1 << 24):
        _check_size(held.tell() + held.write(chunk))
    return _parse(held, held.tell(), column, growing)


def _check_size(size: int) -> None:
    if size > LARGEST_LOG:
        raise LogError("the log is larger than the limit of 2 GiB")


def _parse(file: BinaryIO, size: int, column: str | None, growing: bool) -> Log:
    try:
        from fastslope.logs._columns.choose import choose
        from fastslope.logs._columns.steps import series
        from fastslope.logs._formats import read_tables
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error

    notes: list[str] = []
    file.seek(0)
    return series(*choose(read_tables(file, size, growing, notes), column, notes), notes)
