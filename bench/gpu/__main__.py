"""Everything that needs a GPU, within a time limit: smoke tests, the benchmark, the other tests.

It needs no installation. Each result is appended to a file as it comes, and a summary comes last.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from bench.conftest import HEADING
from tests.cuda.plugin import no_gpu

ROOT = Path(__file__).parents[2]
SMOKE = "tests/test_cuda_smoke.py"
FAILURES_SHOWN = 20


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("gpu-results.txt"))
    parser.add_argument("--seconds", type=float, default=450, help="the limit (%(default)s)")
    parser.add_argument("--tests", nargs="+", default=["tests"], help="where the other tests are")
    parser.add_argument("--emulated", action="store_true", help="rehearse without a GPU")
    return parser.parse_args()


def run_pytest(arguments, deadline):
    """Its exit status, or None if it had to be stopped."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary", *arguments]
    # The workers share the cores. A session of its own lets them be stopped together.
    environment = {"OMP_NUM_THREADS": "2", **os.environ}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def summary(lines):
    rows = [line for line in lines if line.startswith("|")]
    failures = [
        line[:200] for line in lines if line.startswith(("failed ", "not run ", "stopped "))
    ]
    outcomes = Counter(line.split(" ", 1)[0] for line in lines)
    tally = ", ".join(f"{outcomes[word]} {word}" for word in ("passed", "failed", "skipped"))
    counts = [line.removeprefix("counted ") for line in lines if line.startswith("counted ")]
    return "\n".join(["", *counts, "", *HEADING, *rows, "", *failures[-FAILURES_SHOWN:], tally])


def main():
    options, start = parse_arguments(), time.monotonic()
    if not options.emulated and no_gpu():
        return no_gpu()
    results, marker = options.results.resolve(), "emulated" if options.emulated else "gpu"
    results.write_text("", "utf-8")
    shared = ["-p", "bench.gpu.results", f"--results={results}", "--continue-on-collection-errors"]
    workers = ["--numprocesses=auto", f"--maxprocesses={1 if options.emulated else 8}"]
    tests = ["-m", f"{marker} and not slow", *workers]
    stages = [  # each with the share of the time by which it must end
        ("the smoke tests", 0.2, [SMOKE, *tests]),
        ("the benchmark", 0.6, ["bench/gpu", "-m", f"{marker} or nvrtc", "--benchmark-quiet"]),
        ("the other tests", 1.0, [*options.tests, f"--deselect={SMOKE}", *tests]),
    ]
    statuses = []
    for name, share, arguments in stages:
        print(f"{time.monotonic() - start:.0f} s: {name}", flush=True)
        statuses.append(run_pytest([*shared, *arguments], start + share * options.seconds))
        if statuses[-1] is None:
            with results.open("a", encoding="utf-8") as file:
                print(f"stopped {name} at the time limit", file=file)
    print(summary(results.read_text("utf-8").splitlines()))
    print(f"The details are in {results}.")
    return int(any(status != 0 for status in statuses))


sys.exit(main())
