"""`python -m bench.gpu`, rehearsed under emulation."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.emulated
for needed in ("pytest_benchmark", "xdist", "torch"):
    pytest.importorskip(needed)

OTHER_TESTS = """
import pytest

pytestmark = pytest.mark.emulated

def test_wrong():
    assert 1 + 1 == 3

def test_right():
    assert 1 + 1 == 2
"""


@pytest.fixture(autouse=True)
def _outside_xdist(monkeypatch):
    """pytest-benchmark times nothing where it sees this."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def rehearse(tmp_path, *options):
    results = tmp_path / "results.txt"
    command = [sys.executable, "-m", "bench.gpu", results, "--emulated", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    return done, results.read_text("utf-8").splitlines()


def test_each_stage_runs_in_turn_and_a_failure_is_reported(tmp_path):
    (tmp_path / "test_other.py").write_text(OTHER_TESTS)
    (tmp_path / "test_needy.py").write_text("import a_package_that_is_missing")
    done, lines = rehearse(tmp_path, "--seconds", "3000", "--tests", tmp_path)
    results = [line for line in lines if line.startswith(("passed", "failed", "not run"))]
    smoke = [line for line in results if line.startswith("passed tests/test_cuda_smoke.py")]
    benchmark = [line for line in results if line.startswith("passed bench/gpu/")]
    *ours, needy, wrong, right = results
    assert smoke and benchmark and ours == smoke + benchmark, "\n".join(lines)
    assert needy.startswith("not run") and "test_needy.py" in needy
    assert wrong.startswith("failed") and wrong.endswith("test_wrong")
    assert right.startswith("passed") and right.endswith("test_right")
    assert any("assert (1 + 1) == 3" in line for line in lines)
    assert "| emulated, AdamW, 1e4 |" in done.stdout
    assert done.returncode == 1 and f"{len(ours) + 1} passed, 1 failed" in done.stdout


def test_a_stage_that_runs_out_of_time_is_stopped_and_named(tmp_path):
    done, lines = rehearse(tmp_path, "--seconds", "0.1")
    assert lines == [
        f"stopped the {stage} at the time limit"
        for stage in ("smoke tests", "benchmark", "other tests")
    ]
    assert done.returncode == 1 and lines[0] in done.stdout
