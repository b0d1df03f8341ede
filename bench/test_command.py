"""The whole command, from the interpreter's start to its exit."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from bench.conftest import ROWS as TABLE
from bench.conftest import Row
from tests.log_files import WRITERS

ROWS = 1_000_000
LIMIT_SECONDS = 3


@pytest.fixture(scope="module")
def losses():
    noise = np.random.default_rng(0).normal(0, 0.1, ROWS)
    return (2 + 3 * np.exp(-3 * np.arange(ROWS) / ROWS) + noise).astype(np.float32).tolist()


@pytest.mark.parametrize("name", WRITERS)
def test_million_rows(benchmark, tmp_path, losses, name):
    path = tmp_path / "log"
    path.write_bytes(WRITERS[name](range(1, ROWS + 1), losses))

    def command():
        line = [sys.executable, "-m", "fastslope", "report", path, "--json"]
        return json.loads(subprocess.run(line, capture_output=True, check=True).stdout)

    facts = command()
    assert (facts["n"], facts["last"], facts["verdict"]) == (ROWS, losses[-1], "improving")
    benchmark.pedantic(command, rounds=3)
    label = f"fastslope report, a million rows, {name}"
    TABLE.append(Row(label, benchmark.stats["median"], {"the limit": LIMIT_SECONDS}, target=1))
    path.unlink()


def test_first_run(benchmark, tmp_path, losses):
    path = tmp_path / "log.csv"
    path.write_bytes(WRITERS["CSV"](range(10_000), losses[-10_000:]))

    def command():
        empty_cache = os.environ | {"NUMBA_CACHE_DIR": tempfile.mkdtemp(dir=tmp_path)}
        line = [sys.executable, "-m", "fastslope", "report", path]
        subprocess.run(line, env=empty_cache, capture_output=True, check=True)

    benchmark.pedantic(command, rounds=3)
    label = "fastslope report, 10,000 rows, cold cache"
    TABLE.append(Row(label, benchmark.stats["median"], {"the limit": 5}, target=1))
