"""Runs the tests that need a GPU and then the GPU benchmark, whose table comes last."""

import subprocess
import sys
from pathlib import Path

from tests.cuda.plugin import no_gpu


def pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not slow", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2]).returncode


if no_gpu():
    sys.exit(no_gpu())
tested = pytest("tests", "--numprocesses=auto", "--maxprocesses=8", "--tb=short")
timed = pytest("bench/gpu", "--tb=short", "--benchmark-quiet", "--benchmark-columns=median")
if tested:
    print("Some GPU tests FAILED: see above the benchmark.")
sys.exit(tested or timed)
