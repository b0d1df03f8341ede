"""The `fastslope` command."""

import argparse
import gc
import io
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import metadata

from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW
from fastslope.logs import Log, LogError, Report, plot, read_log, report
from fastslope.logs._follow import versions
from fastslope.logs._log import printable
from fastslope.logs._read import parse_log
from fastslope.logs._wording import progress_line

_LARGE_LOG = 1 << 24
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 after any verdict, and 1 if there is none. A misuse exits with 2."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.plot is not None and not options.plot.lower().endswith(_PICTURES):
        parser.error(f"--plot needs a name that ends in one of {', '.join(_PICTURES)}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.follow:
            _follow(options)
        else:
            _show(report(_read(options.log, options.column), window=options.window), options)
    except KeyboardInterrupt:
        return 0 if options.follow else 130
    except BrokenPipeError:  # the reader left, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        _complain(f"{error.filename or options.log}: {error.strerror or error}")
        return 1
    except (LogError, ImportError) as error:
        _complain(f"{options.log}: {error}" if isinstance(error, LogError) else str(error))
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


def _read(path: str, column: str | None) -> Log:
    if path == "-":
        return read_log(sys.stdin.buffer, column)
    # A fork is not safe once Polars has started its threads.
    if sys.platform != "linux" or "polars" in sys.modules or os.stat(path).st_size < _LARGE_LOG:
        return read_log(path, column)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        reading = pool.submit(read_log, path, column)
        report(range(100))  # loads the kernels meanwhile
        return reading.result()


def _follow(options: argparse.Namespace) -> None:
    shown = waiting_for = None
    for data, growing in versions(options.log):
        try:
            log = parse_log(data, options.column, growing=growing)
        except LogError as error:
            if not growing:
                raise
            # What is missing or ambiguous now may be settled by the next lines.
            if waiting_for != (waiting_for := str(error)):
                _complain(f"{options.log}: waiting, since {error}")
            continue
        latest = (log.column, log.restarts, log.losses.tobytes())
        if latest != shown or not (growing or options.json):
            brief = growing and shown is not None
            _show(report(log, window=options.window), options, brief)
        shown = latest


def _show(result: Report, options: argparse.Namespace, brief: bool = False) -> None:
    if options.plot is not None:
        plot(result, file=options.plot)
    if options.json:
        print(json.dumps(result.as_dict(), allow_nan=False), flush=True)
    else:
        print(progress_line(result.as_dict()) if brief else result, flush=True)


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
        description="Says whether the loss in a log is improving, flat, rising, diverged or too "
        "short to judge. Reads CSV, TSV, JSON Lines, trainer_state.json, .npy, TensorBoard event "
        "files, one number a line, and text with name:value or name=value fields.",
    )
    add = command.add_argument
    add("log", metavar="LOG", help="the log's file, or - for standard input")
    add("--column", metavar="NAME", help="the series to judge (default: the training loss)")
    add("--window", metavar="N", type=_window, help="entries to fit (default: the last quarter)")
    add("--plot", metavar="FILE", help="draw the curve, the fit and the marks in this picture")
    add("--json", action="store_true", help="print one JSON object")
    add("--follow", action="store_true", help="report again as the log grows, until Ctrl-C")
    return parser
