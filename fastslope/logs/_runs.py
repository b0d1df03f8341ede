"""Finds the runs among files and folders."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from fastslope.logs._joining import distinct, joined
from fastslope.logs._log import EVENTS, Log, LogError, NoSeries, listing, quoted
from fastslope.logs._read import read_path, read_stream

Source = str | os.PathLike[str] | BinaryIO

_LOG_NAME = re.compile(r"(?i)tfevents|\.([ct]sv|jsonl?|ndjson|log|txt|out|err|dat)$|^log$")
_BINARY_NAME = re.compile(r"(?i)\.(png|jpe?g|svg|pdf|pth?|ckpt|h5|keras|pkl|pyc?|safetensors)$")
_MOST_FILES = 10_000


def read_log(source: Source, column: str | None = None) -> Log:
    """Reads one series from a path, a folder or a binary file: `column`, or the training loss.

    Raises `LogError`, with the cause, rather than guess.
    """
    if column is not None and not isinstance(column, str):
        raise TypeError(f"column must be a name, got {type(column).__name__}")
    if isinstance(source, str | os.PathLike):
        runs = _read_runs(source, column)
        if len(runs) > 1:
            raise LogError(
                f"the folder holds several runs, which compare takes: {listing([*map(str, runs)])}"
            )
        return runs.popitem()[1]
    if not hasattr(source, "read") or not isinstance(source.read(0), bytes):
        raise TypeError(f"source must be a path or a binary file, got {type(source).__name__}")
    return read_stream(source, column)


def read_all(paths: Iterable[Any], column: str | None, growing: bool = False) -> dict[str, Log]:
    """Each run, named by the part of its path that sets it apart."""
    logs: dict[Path, Log] = {}
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"sources must be paths or a dict, got a {type(path).__name__} in it")
        try:
            logs |= _read_runs(path, column, growing)
        except LogError as error:
            raise LogError(f"{path}: {error}") from error
    # A shell's pattern lists the event files of one run singly.
    given = sorted((file for file in logs if logs[file].format == EVENTS), key=_in_order)
    for files, log in joined({file: logs[file] for file in given if file.is_file()}):
        for file in files[1:]:
            del logs[file]
        logs[files[0]] = log
    parts = [path.parts for path in logs]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, parts), default=0) > 1 and len({path[end] for path in parts}) == 1:
            parts = [path[rest] for path in parts]
    return {str(Path(*path)): log for path, log in zip(parts, logs.values(), strict=True)}


def _read_runs(
    path: str | os.PathLike[str], column: str | None, growing: bool = False
) -> dict[Path, Log]:
    """The log in a file, or each run in a folder and its subfolders, by its path."""
    if not os.path.isdir(path):
        return {Path(path): read_path(path, column, growing)}
    logs, problems = {}, []
    for file in candidates(Path(path), column):
        try:
            logs[file] = read_path(file, None if _is_metric(file, column) else column, growing)
        except (NoSeries, FileNotFoundError):  # old checkpoints are deleted as a run goes on
            continue
        except (LogError, OSError) as error:
            problems.append(f"{quoted(str(file.relative_to(path)))}: {error}")
    ranks = _ranks(logs, column)
    if not ranks:
        wanted = "a loss" if column is None else quoted(column)
        raise LogError(problems[0] if problems else f"found no log of {wanted} in the folder")

    def listed(files: list[Path]) -> str:
        return listing([str(file.relative_to(path)) for file in files])

    chosen = _like_the_best({file: logs[file] for file in ranks}, ranks)
    runs: dict[Path, Log] = {}
    for files, log in distinct(joined(chosen)):
        notes = [f"{'Joined' if len(files) > 1 else 'Read'} {listed(files)}.", *log.notes]
        if beside := [it for it in ranks if it.parent == files[0].parent and it not in chosen]:
            notes.append(f"Left out the other kinds of log beside it: {listed(beside)}.")
        if not runs:
            notes += [f"Skipped {problem}." for problem in problems[:5]]
        name = files[0].parent if log.format == EVENTS else files[0]
        runs[name] = replace(log, notes=tuple(notes))
    return runs


def candidates(folder: Path, column: str | None) -> list[Path]:
    """The files that may be logs, with the numbers in their paths in order."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            is_named = "loss" in path.name.lower() or _is_metric(path, column)
            is_log = _LOG_NAME.search(path.name) or (
                is_named and not _BINARY_NAME.search(path.name)
            )
            if is_log and path.is_file():
                found.append(path)
        if len(found) > _MOST_FILES:
            raise LogError(f"the folder holds more than {_MOST_FILES:,} files that may be logs")
    return sorted(found, key=lambda path: (_in_order(path), path))


def _is_metric(path: Path, column: str | None) -> bool:
    """MLflow keeps each series in a file of its name."""
    return column is not None and path.as_posix().endswith(f"/{column}")


def _in_order(path: Path) -> str:
    """An event file's name says when it was begun, which its folder's may not."""
    name = path.name if "tfevents" in path.name else str(path)
    return re.sub(r"\d+", lambda number: number[0].zfill(30), name)


def _ranks(logs: dict[Path, Log], column: str | None) -> dict[Path, int]:
    """The files that hold the series, and how plainly. A held-out loss is the last resort."""
    from fastslope.logs._columns.names import HELD_OUT, TERM, is_anonymous, is_phase, loss_rank

    ranks = {}
    for file, log in logs.items():
        # MLflow names a file after its metric, and Keras a folder after its phase.
        name = file.stem if is_anonymous(log.column) else log.column
        rank = loss_rank(f"{file.parent.name * is_phase(file.parent.name)} {name}")
        if (rank is not None or column) and (len(log.losses) > 1 or log.format == EVENTS):
            ranks[file] = 0 if rank is None or rank < TERM else rank
    return {file: rank for file, rank in ranks.items() if rank < HELD_OUT} or ranks


def _like_the_best(logs: dict[Path, Log], ranks: dict[Path, int]) -> dict[Path, Log]:
    """Of each folder, the files of one kind: that with the plainest loss and the most entries."""

    def kind(file: Path) -> tuple[object, ...]:
        return logs[file].format, logs[file].column, ranks[file]

    by_merit = sorted(logs, key=lambda file: (-ranks[file], len(logs[file].losses)))
    best = {file.parent: kind(file) for file in by_merit}
    return {file: log for file, log in logs.items() if kind(file) == best[file.parent]}
