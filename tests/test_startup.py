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
pilot = fs.Autopilot(optimizer, restarts=0)
optimizer.step(np.ones(4, dtype))
pilot.step(1.0)
print(weights[0], fs.fit(np.array([3, 2, 1], dtype)).slope)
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

    callee = (
        package / "_stats" / "line.py"
    )  # in another file than the kernel, which Numba would miss
    source = callee.read_text(encoding="utf-8")
    callee.write_text(source.replace("return slope, where", "return 2 * slope, where"), "utf-8")
    assert results(start(package)) == [0.75, -2]


def test_with_nowhere_to_write(package):
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()  # a file in the way stops even root
    blocked = str(package / "__pycache__" / "home")
    assert results(start(package, HOME=blocked, XDG_CACHE_HOME=blocked)) == [0.75, -1]
    assert cached(package) == {}


def test_on_a_processor_without_vector_extensions(tmp_path):
    """Selection and residuals use AVX2 and fused instructions where there are any."""
    code = """
import numpy as np, fastslope as fs
from tests import oracle
y = np.random.default_rng(0).normal(size=999) - np.linspace(0, 1, 999)
oracle.assert_trend(fs.fit(1e9 + y, quantile_discard=0.1), oracle.fit(1e9 + y, 0.1))
"""
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    root = Path(__file__).parents[1]
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=root, env=os.environ | generic).returncode
        == 0
    )
