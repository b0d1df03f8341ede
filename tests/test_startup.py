"""Importing and compiling, in fresh processes on a copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fastslope

FIRST_STEP = """
import sys, numpy as np, fastslope as fs
dtype = sys.argv[1]
weights = np.ones(4, dtype)
optimizer = fs.SGD(weights, lr=0.25, momentum=0.9)
pilot = fs.Autopilot(optimizer)
optimizer.step(np.ones(4, dtype))
pilot.step(1.0)
print(weights[0], fs.fit(np.array([3, 2, 1], dtype)).slope)
assert not {"torch", "jax", "cupy", "matplotlib", "polars", "ml_dtypes"} & set(sys.modules)
"""


@pytest.fixture
def package(tmp_path):
    source = Path(fastslope.__file__).parent
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(source, tmp_path / "fastslope", ignore=ignore)


def start(package, dtype="float32", **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-c", FIRST_STEP, dtype]
    return subprocess.Popen(command, cwd=package.parent, env=environment, stdout=subprocess.PIPE)


def results(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return [float(word) for word in output.split()]


def cached(package):
    return {path: path.stat().st_mtime_ns for path in package.rglob("*.nb[ic]")}


def test_a_crowd_fills_the_cache_and_an_upgrade_outdates_it(package):
    crowd = [start(package, dtype) for dtype in ["float32", "float64"] * 4]
    assert [results(process) for process in crowd] == [[0.75, -1]] * 8
    filled = cached(package)
    assert results(start(package)) == [0.75, -1]
    assert cached(package) == filled != {}

    callee = package / "_line.py"  # in another file than the kernel, which Numba would miss
    source = callee.read_text(encoding="utf-8")
    callee.write_text(source.replace("return slope, where", "return 2 * slope, where"), "utf-8")
    assert results(start(package)) == [0.75, -2]


def test_with_nowhere_to_write(package):
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()  # a file in the way stops even root
    blocked = str(package / "__pycache__" / "home")
    assert results(start(package, HOME=blocked, XDG_CACHE_HOME=blocked)) == [0.75, -1]
    assert cached(package) == {}
