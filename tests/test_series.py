import math
import os
import subprocess
import sys
from collections import deque
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastslope as fs
from tests import oracle
from tests.samples import FUNCTIONS, HARD, hard, hostile


@pytest.mark.parametrize("discard", [0, 0.1])
@pytest.mark.parametrize("name", HARD)
def test_fit_is_accurate(device, name, discard):
    y = hard(name, 2500)
    trend = fs.fit(device.put(y), quantile_discard=discard)
    oracle.assert_trend(oracle.on_host(trend, device), oracle.fit(y, discard))


@pytest.mark.parametrize(("window", "discard"), [(3, 0), (20, 0), (150, 0), (20, 0.1), (150, 0.1)])
@pytest.mark.parametrize("name", HARD)
def test_rolling_is_accurate(device, name, window, discard):
    y = hard(name, 600)
    trends = fs.rolling_fit(device.put(y), window, quantile_discard=discard)
    slopes = device.get(fs.rolling_slope(device.put(y), window))
    for end in {*range(window, 600, window // 7 + 1), 200 + window, 201 + window, 600}:
        exact = oracle.fit(y[end - window : end], discard)
        oracle.assert_trend(oracle.on_host(trends, device, end - 1), exact)
        if not discard:
            oracle.assert_slope(slopes[end - 1], exact)
    assert np.isnan(slopes[: window - 1]).all()
    assert np.isnan(device.get(trends.p_decreasing)[: window - 1]).all()
    assert np.isnan(device.get(trends.probability_slope_below(0))[: window - 1]).all()


@pytest.mark.parametrize("name", ["offset", "steep", "1e17 leaves", "twelve decades", "gaps"])
def test_long_windows_do_not_drift(name):
    y, window = hard(name, 1_000_000), 20_000
    trends, slopes = fs.rolling_fit(y, window), fs.rolling_slope(y, window)
    for end in (len(y) // 3 + window + 1, len(y)):
        exact = oracle.fit(y[end - window : end])
        oracle.assert_slope(slopes[end - 1], exact)
        assert trends.stderr[end - 1] == pytest.approx(exact.stderr, rel=1e-6)


@given(st.lists(hostile, max_size=40), st.integers(3, 12), st.sampled_from([0, 0.1, 0.5]))
def test_hostile_values(device, y, window, discard):
    given = device.put(y, float)
    trend = oracle.on_host(fs.fit(given, quantile_discard=discard), device)
    oracle.assert_trend(trend, oracle.fit(y, discard))
    trends = fs.rolling_fit(given, window, quantile_discard=discard)
    for end in range(window, len(y) + 1):
        exact = oracle.fit(y[end - window : end], discard)
        oracle.assert_trend(oracle.on_host(trends, device, end - 1), exact)


@given(st.lists(hostile, max_size=150), st.integers(1, 60), st.floats(0, 1))
def test_rolling_quantile_is_exact(device, y, window, q):
    expected = [
        oracle.quantile(y[end - window : end], q) if end >= window else math.nan
        for end in range(1, len(y) + 1)
    ]
    found = fs.rolling_quantile(device.put(y, float), window, q)
    np.testing.assert_array_equal(device.get(found), expected)


@pytest.mark.parametrize("name", ["noise", "steep", "kinked", "tied", "gaps"])
@pytest.mark.parametrize("q", [0, 0.37, 0.9, 1])
def test_rolling_quantile_of_long_windows(device, name, q):
    y = hard(name, 20_000 if device.kind != "emulated" else 3000)
    found = device.get(fs.rolling_quantile(device.put(y), 1001, q))
    for end in range(1001, len(y), 499):
        assert found[end - 1] == oracle.quantile(y[end - 1001 : end], q)


def test_large_values_leave_no_trace(device):
    assert device.get(fs.rolling_slope(device.put([1e17, 1, 2, 3]), 3))[-1] == 1
    y = device.put([3, 1e-8, 0, 0, 0, 0])
    last = oracle.on_host(fs.rolling_fit(y, 4), device, -1)
    assert (last.slope, last.sigma, last.p_decreasing) == (0, 0, 0.5)
    assert device.get(fs.rolling_slope(y, 4))[-1] == 0


def test_uneven_steps(device):
    i = np.arange(100)
    assert device.get(fs.fit(device.put(2 * i), x=device.put(1e10 + i)).slope) == 2
    assert device.get(fs.fit(device.put([10, 9, 8, 0]), x=device.put([0, 1, 2, 10])).slope) == -1


@pytest.mark.parametrize("size", [0, 1, 2])
def test_too_few_values(device, size):
    y = [5.0, 1.0][:size]
    oracle.assert_trend(oracle.on_host(fs.fit(device.put(y, float)), device), oracle.fit(y))


def test_x_may_be_shuffled_repeated_and_per_series(device, rng):
    x = rng.integers(0, 500, (3, 1500))
    y = 1e6 - 40.0 * x + 1e-4 * rng.normal(size=x.shape)
    trends = fs.fit(device.put(y.T), x=device.put(x.T), axis=0, quantile_discard=0.1)
    for row in range(3):
        oracle.assert_trend(oracle.on_host(trends, device, row), oracle.fit(y[row], 0.1, x[row]))
    assert device.get(fs.fit(device.put([1, 2, 3]), x=device.put([4, 4, 4])).p_decreasing) == 0.5


def test_matches_scipy(rng):
    y = rng.normal(size=500) - 0.0005 * np.arange(500)
    ours, theirs = fs.fit(y), stats.linregress(np.arange(500), y)
    assert (ours.slope, ours.intercept, ours.stderr) == pytest.approx(
        (theirs.slope, theirs.intercept, theirs.stderr), rel=1e-10
    )
    below = stats.norm.cdf(-0.001, theirs.slope, theirs.stderr)
    assert ours.probability_slope_below(-0.001) == pytest.approx(below)
    assert fs.fit([y, y]).probability_slope_below(-0.001) == pytest.approx([below, below])
    assert fs.probability_that_sequence_is_increasing(y) == ours.p_increasing


def test_probabilities_keep_their_precision_far_into_the_tail():
    scores, ones = np.linspace(-36, 36, 20_001), np.ones(20_001)
    trends = fs.Trend(ones, ones, scores, ones, ones, ones, ones, ones)
    np.testing.assert_allclose(trends.probability_slope_below(0), stats.norm.sf(scores), rtol=2e-12)


def test_flat_noise_has_the_stated_variance_and_uniform_probabilities(rng):
    n = 200
    trends = fs.fit(3 * rng.normal(size=(20_000, n)))
    assert trends.slope.var() == pytest.approx(12 * 9 / (n**3 - n), rel=0.03)
    assert stats.kstest(trends.p_decreasing, "uniform").pvalue > 0.01


def test_ties_at_the_cutoff_do_not_tilt_the_slope(rng):
    trends = fs.fit(rng.integers(0, 3, (4000, 300)), quantile_discard=0.3)
    assert trends.p_decreasing.mean() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("shape", "axis"), [((3, 40), 1), ((40, 3), 0), ((2, 30, 3), -2)])
def test_axis(device, rng, name, shape, axis):
    y, function = rng.normal(size=shape), FUNCTIONS[name]
    y.flat[::23] = np.nan
    found = device.get(function(device.put(y), axis=axis))
    np.testing.assert_allclose(found, np.apply_along_axis(function, axis, y), rtol=1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(3000, 301), (300_000, 3)])
def test_threads_and_tiles_change_nothing(rng, name, shape):
    y, function = rng.normal(size=shape), FUNCTIONS[name]
    y[1234] = np.nan
    found = function(y, axis=0)
    for column in (0, shape[1] // 2, -1):
        np.testing.assert_array_equal(found[..., column], function(y[:, column]))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(0,), (0, 20), (3, 0), (2, 5)])
def test_empty_and_short_inputs(device, name, shape):
    found = device.get(FUNCTIONS[name](device.put(np.ones(shape))))
    assert found.shape == (shape if "roll" in name or name == "trimmed" else shape[:-1])


def read_only(y):
    y = y.copy()
    y.flags.writeable = False
    return y


CONTAINERS = {
    "list": lambda y: y.tolist(),
    "tuple of ints": lambda y: tuple(map(int, y)),
    "deque": lambda y: deque(y.tolist()),
    "generator": lambda y: (value for value in y),
    "decimals": lambda y: [Decimal(value) for value in y],
    "int16": lambda y: y.astype(np.int16),
    "float16": lambda y: y.astype(np.float16),
    "float32": lambda y: y.astype(np.float32),
    "big-endian": lambda y: y.astype(">f8"),
    "strided": lambda y: np.repeat(y[::-1], 2)[::-2],
    "read-only": read_only,
    "unaligned": lambda y: np.frombuffer(b" " + y.tobytes(), offset=1),
    "pandas": lambda y: pytest.importorskip("pandas").Series(y, index=y[::-1], dtype="Float64"),
    "polars": lambda y: pytest.importorskip("polars").Series(y),
    "torch": lambda y: pytest.importorskip("torch").tensor(y, requires_grad=True),
    "torch bfloat16": lambda y: pytest.importorskip("torch").tensor(y).bfloat16(),
    "torch scalars": lambda y: list(pytest.importorskip("torch").tensor(y, requires_grad=True)),
    "jax": lambda y: pytest.importorskip("jax.numpy").asarray(y),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(rng, container):
    y = rng.integers(-99, 99, 80).astype(float)
    for function in FUNCTIONS.values():
        expected = function(y)
        found = function(CONTAINERS[container](y))
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-13)
        assert type(found) is type(expected) in (int, float, np.ndarray)


def test_masked_values_are_left_out():
    trend = fs.fit(np.ma.array([4, 3, 99, 1], mask=[0, 0, 1, 0]))
    assert (trend.n, trend.nonfinite, trend.slope) == (3, 1, pytest.approx(-1))
    running = fs.RunningTrend()
    for value in np.ma.array([4, 3, 99, 1], mask=[0, 0, 1, 0]):
        running.push(value)
    assert running.trend() == trend


def test_x_as_nanosecond_timestamps():
    first, i = 1_700_000_000_000_000_000, np.arange(100)
    trend = fs.fit(2 * i, x=first + i)
    assert (trend.slope, trend.intercept) == (2, -2 * first)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (["1", "2", "3"], "text"),
        ([1.0, "2", 3.0], "text"),
        ("123", "text"),
        ([1.0, 2j, 3.0], "complex"),
        ([[1.0, 2.0, 3.0], [1.0]], "ragged"),
        ({1, 2, 3}, "set"),
        (np.arange(3).astype("datetime64[s]"), "datetime"),
        (3.0, "single number"),
    ],
)
def test_bad_data(name, y, cause):
    with pytest.raises((TypeError, ValueError), match=rf"\b(y|time_series) .*{cause}"):
        FUNCTIONS[name](y)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda y: fs.rolling_fit(y, 2), "window"),
        (lambda y: fs.rolling_slope(y, 4.0), "window"),
        (lambda y: fs.rolling_quantile(y, 10**15, 0.5), "window"),
        (lambda y: fs.rolling_quantile(y, 3, 1.5), "q"),
        (lambda y: fs.fit(y, quantile_discard=1), "quantile_discard"),
        (lambda y: fs.fit(y, axis=1), "axis"),
        (lambda y: fs.fit(y, x=[1, 2]), "x"),
        (lambda y: fs.fit(y, x=[1, 2, 3, math.nan]), "x"),
        (lambda y: fs.count_steps_without_decrease(y, 0.5), "probability_of_decrease"),
        (lambda y: fs.count_steps_without_increase(y, math.nan), "probability_of_increase"),
        (lambda y: fs.count_steps_without_decrease_robust(y, 0.6, -1), "quantile_discard"),
    ],
)
def test_bad_arguments(call, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        call([4.0, 3.0, 2.0, 1.0])


def test_a_rolling_fit_is_of_the_values_as_they_were_at_the_call(device, rng):
    y = rng.normal(size=50)
    given = device.put(y)
    trends = fs.rolling_fit(given, 10)
    given[...] = 0.0
    trends.slope[:9] = 0.0
    assert device.get(trends.slope)[0] == 0
    oracle.assert_trend(oracle.on_host(trends, device, -1), oracle.fit(y[-10:]))


def test_a_large_fit_works_while_python_shuts_down():
    code = """
import atexit, threading, numpy as np, fastslope as fs
def fit():
    print(fs.fit(np.ones((100, 1)) * np.arange(20_000.0)).slope.sum(), flush=True)
def outlive():
    threading.main_thread().join()
    fit()
atexit.register(fit)
threading.Thread(target=outlive).start()
"""
    threads = os.environ | {"NUMBA_NUM_THREADS": "3"}
    ran = subprocess.run([sys.executable, "-c", code], env=threads, capture_output=True, text=True)
    assert ran.stdout.split() == ["100.0", "100.0"], ran.stderr


@pytest.mark.parametrize("name", ["noise", "steep", "a tenth tied", "two levels", "long gap"])
@pytest.mark.parametrize("window", [40, 500, 600])
def test_every_trimmed_window_is_the_fit_to_its_values(name, window):
    y = hard(name, 3000)
    trends = fs.rolling_fit(y, window, quantile_discard=0.1)
    whole = fs.fit(np.lib.stride_tricks.sliding_window_view(y, window), quantile_discard=0.1)
    for field in ("n", "nonfinite", "stderr", "p_decreasing"):
        found, expected = getattr(trends, field)[window - 1 :], getattr(whole, field)
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_a_deleted_jax_array_is_refused():
    y = pytest.importorskip("jax.numpy").ones(3)
    y.delete()
    with pytest.raises(TypeError, match=r"y cannot be used.*deleted"):
        fs.fit(y)
