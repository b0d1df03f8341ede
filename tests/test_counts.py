import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastslope as fs
from tests import oracle
from tests.samples import HARD, hard, hostile


@pytest.mark.parametrize("name", HARD)
def test_hard_series(device, name):
    oracle.assert_counts(device, hard(name, 700))


@pytest.mark.parametrize("probability", [0.51, 0.9, 0.999])
def test_weak_falls(device, rng, probability):
    for _ in range(3):
        oracle.assert_counts(device, rng.standard_t(2, 900) - 0.002 * np.arange(900), probability)


@given(st.lists(hostile, max_size=90))
def test_hostile_values(device, y):
    oracle.assert_counts(device, y)


def test_a_faint_line_on_an_offset(device):
    y = device.put(np.linspace(1e-9, 0, 2000) + 1.0)
    assert device.get(fs.count_steps_without_decrease(y)) == 0


@pytest.mark.parametrize(
    "count", [fs.count_steps_without_decrease, fs.count_steps_without_decrease_robust]
)
def test_trailing_nan_is_no_progress(device, count):
    y = np.concatenate([np.linspace(5, 1, 500), np.full(50, np.nan)])
    assert device.get(count(device.put(y))) == 50


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_plain_count_copies_nothing(rng, dtype):
    y = rng.normal(size=1_000_000).astype(dtype)
    fs.count_steps_without_decrease(y)
    tracemalloc.start()
    fs.count_steps_without_decrease(y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes / 100


def assert_as_dlib(y, *arguments):
    dlib = pytest.importorskip("dlib")
    for name in ("count_steps_without_decrease", "count_steps_without_decrease_robust"):
        assert getattr(fs, name)(y, *arguments) == getattr(dlib, name)(y.tolist(), *arguments)
    assert fs.probability_that_sequence_is_increasing(y) == pytest.approx(
        dlib.probability_that_sequence_is_increasing(y.tolist()), abs=0.02
    )


@pytest.mark.parametrize("size", [300, 3000, 30_000, 300_000])
def test_dlib_on_random_series(rng, size):
    for fall in rng.uniform(0, 12, 12):
        y = rng.standard_t(3, size) - fall * np.arange(size) / size**1.5
        assert_as_dlib(y)
        assert_as_dlib(y, 0.9)


def test_dlib_on_real_curves(curves, rng):
    """Where dlib's prior makes it differ, exact arithmetic must side with us."""
    dlib = pytest.importorskip("dlib")
    agreed = []
    for curve in curves.values():
        for _ in range(20):
            start, stop = np.sort(rng.choice(len(curve) + 1, 2, replace=False))
            y = curve[start:stop]
            for name, discard in [("", None), ("_robust", 0.1)]:
                ours = getattr(fs, f"count_steps_without_decrease{name}")(y)
                agreed.append(
                    ours == getattr(dlib, f"count_steps_without_decrease{name}")(y.tolist())
                )
                assert agreed[-1] or ours == oracle.count(y, 0.51, discard)
    assert np.mean(agreed) > 0.97
