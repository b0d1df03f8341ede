"""From a file to a `Log`."""

import os
from typing import BinaryIO

import numpy as np

from fastslope.logs._log import Log, LogError, missing_extra, quoted

LARGEST_LOG = 2**31 - 1

Source = str | os.PathLike[str] | BinaryIO


def read_log(source: Source, column: str | None = None) -> Log:
    """Reads one series from a path or a binary file: `column`, or the obvious training loss.

    Raises `LogError`, with the cause, rather than guess.
    """
    if column is not None and not isinstance(column, str):
        raise TypeError(f"column must be a name, got {type(column).__name__}")
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            return parse_log(read_bytes(file), column)
    if not hasattr(source, "read") or not isinstance(source.read(0), bytes):
        raise TypeError(f"source must be a path or a binary file, got {type(source).__name__}")
    return parse_log(read_bytes(source), column)


def read_bytes(file: BinaryIO) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(1 << 28):
        chunks.append(chunk)
        size += len(chunk)
        check_size(size)
    return b"".join(chunks)


def check_size(size: int) -> None:
    if size > LARGEST_LOG:
        raise LogError("the log is larger than the limit of 2 GiB")


def parse_log(data: bytes, column: str | None, *, growing: bool = False) -> Log:
    """In a `growing` log, a line counts only once its line break is there."""
    try:
        from fastslope.logs._choose import choose
        from fastslope.logs._formats import read_tables
        from fastslope.logs._steps import find_counter
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error

    notes: list[str] = []
    format_name, tables = read_tables(data, growing, notes)
    table, name = choose(tables, column, notes)
    for other in table.names:
        if other.startswith(f"other {name} (from line"):
            notes.append(f"Left out {quoted(other)}, which is on another kind of line.")
    values = table.numbers(name)
    losses = values.drop_nulls().to_numpy(writable=True)
    if not losses.size:
        raise LogError(f"{quoted(name)} holds no numbers")
    counter, moves = find_counter(table, name, values.is_not_null())
    step_column, steps = counter or (None, None)
    if len(moves) > 1 and moves.min() < 0 and moves.max() <= 0:
        notes.append("The log lists the newest entry first, so it was read backwards.")
        losses, moves = losses[::-1], -moves[::-1]
        steps = None if steps is None else steps[::-1]
    restarts = np.flatnonzero(moves < 0) + 1
    if len(restarts) > max(5, len(losses) // 4):
        raise LogError(
            f"the steps go back {len(restarts):,} times in {len(losses):,} entries: "
            "the rows are out of order, or several runs are interleaved"
        )
    steps = np.arange(1.0, len(losses) + 1) if steps is None else np.array(steps)
    return Log(
        losses, steps, tuple(restarts.tolist()), name, step_column, format_name, tuple(notes)
    )
