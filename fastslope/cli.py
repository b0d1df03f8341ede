"""The `fastslope` command."""

import argparse
import gc
import io
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib import metadata

from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope.logs import Log, LogError, compare, plot, read_log
from fastslope.logs._follow import versions
from fastslope.logs._log import printable
from fastslope.logs._runs import read_all
from fastslope.logs._start import read_while_starting
from fastslope.logs._wording import progress_line

_WORTH_A_PROCESS = range(1 << 24, 1 << 28)  # bytes; above, the copy of the result costs too much
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 after any verdict, and 1 if there is none. A misuse exits with 2."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.plot is not None and not options.plot.lower().endswith(_PICTURES):
        parser.error(f"--plot needs a name that ends in one of {', '.join(_PICTURES)}")
    if "-" in options.logs and len(options.logs) > 1:
        parser.error("standard input cannot be compared with other logs")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.follow:
            _follow(options)
        else:
            _show(_read(options.logs, options.column), options)
    except KeyboardInterrupt:
        return 0 if options.follow else 130
    except BrokenPipeError:  # the reader left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _complain(f"{error.filename or options.logs[0]}: {error.strerror or error}")
        return 1
    except (LogError, ImportError) as error:
        _complain(str(error))
        return 1
    return 0


def run() -> None:
    """The entry point of a process that does nothing else."""
    # Nearly all that the imports and Numba allocate lives to the end, so collecting it is waste.
    gc.set_threshold(1_000_000)
    # Numba would import SciPy's BLAS, which no kernel here uses.
    sys.modules.setdefault("scipy.linalg", None)  # type: ignore[arg-type]
    status = main()
    gc.freeze()
    sys.exit(status)


def _read(paths: list[str], column: str | None) -> dict[str, Log]:
    if paths == ["-"]:
        return {"-": read_while_starting(partial(read_log, sys.stdin.buffer, column), False)}
    is_long = sum(map(os.path.getsize, paths)) in _WORTH_A_PROCESS
    return read_while_starting(partial(read_all, paths, column), is_long)


def _follow(options: argparse.Namespace) -> None:
    shown = waiting_for = None
    for read, growing in versions(options.logs, options.column):
        try:
            logs = read()
        except (LogError, FileNotFoundError) as error:
            if not growing:
                raise
            # What is missing or ambiguous now may be settled by the next lines.
            if waiting_for != (waiting_for := str(error)):
                _complain(f"waiting, since {error}")
            continue
        latest = [(log.column, log.restarts, hash(log.losses.tobytes())) for log in logs.values()]
        if latest != shown or not (growing or options.json):
            _show(logs, options, brief=growing and shown is not None)
        shown = latest
        gc.collect()  # a figure is a cycle of few objects, which hold large arrays


def _show(logs: dict[str, Log], options: argparse.Namespace, brief: bool = False) -> None:
    comparison = compare(logs, window=options.window)
    only, *others = comparison.reports.values()
    result = comparison if others else only
    if options.plot is not None:
        plot(result, file=options.plot)
    if options.json:
        print(json.dumps(result.as_dict(), allow_nan=False), flush=True)
    else:
        print(progress_line(only.as_dict()) if brief and not others else result, flush=True)


def _complain(message: str) -> None:
    print(f"fastslope: {printable(message)}", file=sys.stderr)


def _window(text: str) -> int:
    try:
        return checks.integer("it", int(text), 3, MAX_WINDOW)
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"needs a whole number from 3 to {MAX_WINDOW:,}"
        ) from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fastslope", description="Trend tests for training runs.")
    parser.add_argument("--version", action="version", version=metadata.version("fastslope"))
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "report",
        help="say whether the loss in a log is still improving",
        description="Says whether the loss in a log is improving, flat or rising, has diverged or "
        "never learned, and compares several runs. Reads console output, CSV, TSV, JSON, JSON "
        "Lines, .npy and TensorBoard event files.",
    )
    add = command.add_argument
    add("logs", metavar="LOG", nargs="+", help="a log, a folder of runs, or - for standard input")
    add("--column", metavar="NAME", help="the series to judge (default: the training loss)")
    add("--window", metavar="N", type=_window, help="entries to fit (default: the last quarter)")
    add("--plot", metavar="FILE", help="draw the curve, the fit and the marks in this picture")
    add("--json", action="store_true", help="print one JSON object")
    add("--follow", action="store_true", help="report again as the log grows, until Ctrl-C")
    return parser
