"""Whole processes, against their time limits, from an empty and from a filled kernel cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bench.conftest import ROWS, Row

FIRST_STEP = """
import numpy as np, fastslope as fs
weights = np.zeros(10)
optimizer = fs.SGD(weights, lr=0.1, momentum=0.9)
pilot = fs.Autopilot(optimizer)
optimizer.step(np.ones(10))
pilot.step(1.0)
"""
DIGITS = Path(__file__).parents[1] / "docs" / "examples" / "train_digits.py"


@pytest.mark.parametrize(
    ("label", "arguments", "cold", "limit"),
    [
        ("import to first step, cold cache", ["-c", FIRST_STEP], True, 5),
        ("import to first step, warm cache", ["-c", FIRST_STEP], False, 1),
        ("the digits example, cold cache", [DIGITS], True, 30),
    ],
    ids=["cold", "warm", "digits"],
)
def test_process(benchmark, tmp_path, label, arguments, cold, limit):
    def run():
        cache = tempfile.mkdtemp(dir=tmp_path) if cold else str(tmp_path)
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, check=True)

    benchmark.pedantic(run, rounds=3, warmup_rounds=int(not cold))
    ROWS.append(Row(label, benchmark.stats["median"], {"the limit": limit}, target=1))
