"""Finds the runs in a folder, and joins the pieces of one that was resumed."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fastslope.logs._log import EVENTS, Log, LogError, NoSeries, listing, quoted
from fastslope.logs._read import read_path, read_stream

Source = str | os.PathLike[str] | BinaryIO

_LOG_NAME = re.compile(r"(?i)tfevents|\.([ct]sv|jsonl?|ndjson|log|txt|out|err|dat)$|^log$")
_BINARY_NAME = re.compile(r"(?i)\.(png|jpe?g|svg|pdf|pth?|ckpt|h5|keras|pkl|pyc?|safetensors)$")
_DATE_OR_NUMBER = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-[^/\\]*|\d+")  # SummaryWriter adds the host
_MOST_FILES = 10_000


def read_log(source: Source, column: str | None = None) -> Log:
    """Reads one series from a path, a folder or a binary file: `column`, or the training loss.

    Raises `LogError`, with the cause, rather than guess.
    """
    if column is not None and not isinstance(column, str):
        raise TypeError(f"column must be a name, got {type(column).__name__}")
    if isinstance(source, str | os.PathLike):
        runs = read_runs(source, column)
        if len(runs) > 1:
            raise LogError(
                f"the folder holds several runs, which compare takes: {listing([*runs])}"
            )
        return runs.popitem()[1]
    if not hasattr(source, "read") or not isinstance(source.read(0), bytes):
        raise TypeError(f"source must be a path or a binary file, got {type(source).__name__}")
    return read_stream(source, column)


def read_runs(
    path: str | os.PathLike[str], column: str | None, growing: bool = False
) -> dict[str, Log]:
    """The log in a file, or each run in a folder and its subfolders, by its path."""
    if not os.path.isdir(path):
        return {os.fspath(path): read_path(path, column, growing)}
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
    runs: dict[str, Log] = {}
    for files, log in _distinct(_joined(chosen)):
        notes = [f"{'Joined' if len(files) > 1 else 'Read'} {listed(files)}.", *log.notes]
        if beside := [it for it in ranks if it.parent == files[0].parent and it not in chosen]:
            notes.append(f"Left out {listed(beside)}, as another record of the same run.")
        if not runs:
            notes += [f"Skipped {problem}." for problem in problems[:5]]
        name = files[0].parent if log.format == EVENTS else files[0]
        runs[str(name)] = replace(log, notes=tuple(notes))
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


def _joined(logs: dict[Path, Log]) -> list[tuple[list[Path], Log]]:
    """A folder's event files are one run, and so are numbered files that carry on each other."""
    runs: list[tuple[list[Path], Log]] = []
    latest: dict[object, int] = {}
    for file, log in logs.items():
        is_events = log.format == EVENTS
        series = log.column, _DATE_OR_NUMBER.sub("", str(file.parent if is_events else file))
        index = latest.get(file.parent) if is_events else None
        if index is None and series in latest and _resumes(runs[latest[series]][1], log):
            index = latest[series]
        if index is None:
            index = len(runs)
            runs.append(([file], log))
        else:
            runs[index] = [*runs[index][0], file], _appended(runs[index][1], log)
        latest[series] = latest[file.parent if is_events else None] = index
    return runs


def _resumes(earlier: Log, later: Log) -> bool:
    """Whether a log begins in the latter half of another, or right after it."""
    if not (earlier.step_column and later.step_column) or len(later.steps) < 2:
        return False
    steps = earlier.steps[(0, *earlier.restarts)[-1] :]
    stride = np.diff(earlier.steps).max(initial=0)
    is_fresh = later.steps[0] <= 1.5 * (later.steps[1] - later.steps[0])
    return not is_fresh and (steps[0] + steps[-1]) / 2 < later.steps[0] <= steps[-1] + 2 * stride


def _appended(earlier: Log, later: Log) -> Log:
    """What a resumed run does again replaces the earlier entries. From the start, it restarts."""
    start = (0, *earlier.restarts)[-1]
    kept = start + int(np.searchsorted(earlier.steps[start:], later.steps[0]))
    restarts, bad = earlier.restarts, later.bad_gradients
    if kept == start:
        kept = len(earlier.losses)
        restarts += (kept,)
    return replace(
        later,
        losses=np.r_[earlier.losses[:kept], later.losses],
        steps=np.r_[earlier.steps[:kept], later.steps],
        bad_gradients=None if bad is None else np.r_[np.zeros(kept, bool), bad],
        restarts=(*restarts, *(kept + index for index in later.restarts)),
    )


def _distinct(runs: list[tuple[list[Path], Log]]) -> list[tuple[list[Path], Log]]:
    """Without the logs that only repeat the start of another, as each checkpoint's does."""

    def repeats(index: int, other: int) -> bool:
        (files, short), (other_files, long) = runs[index], runs[other]
        # Two runs with one seed are logged alike, and side by side.
        is_twin = files[0].name == other_files[0].name and "checkpoint" not in str(files[0].parent)
        is_twin |= short.format == long.format and files[0].parent == other_files[0].parent
        is_twin |= short.format == long.format == EVENTS
        start = long.losses[: len(short.losses)]
        return not is_twin and np.allclose(short.losses, start, 1e-3, 1e-4, equal_nan=True)

    kept: list[int] = []
    for index in sorted(range(len(runs)), key=lambda index: -len(runs[index][1].losses)):
        if not any(repeats(index, other) for other in kept):
            kept.append(index)
    return [runs[index] for index in sorted(kept)]
