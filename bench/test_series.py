"""Whole-series functions. Results are checked against the peer's before they are timed."""

from functools import partial

import dlib
import numpy as np
import pandas as pd
import polars as pl
import polars_ols  # noqa: F401  (adds the least_squares namespace)
import pytest
import talib

import fastslope as fs
from bench import by_hand

SHAPES = ["falling", "flat", "heavy-tailed"]
WINDOWS = [20, 1000, 100_000]
MILLION = 1_000_000


def series(shape, size, seed=0):
    rng = np.random.default_rng(seed)
    if shape == "heavy-tailed":
        return rng.lognormal(0, 1.5, size)
    return rng.normal(size=size) + (np.linspace(20, 0, size) if shape == "falling" else 0)


def on_each(function, inputs):
    return lambda: [function(each) for each in inputs]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [2000, 100_000, MILLION])
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("count_steps_without_decrease", (35, 100)),
        ("count_steps_without_decrease_robust", (15, 30)),
    ],
)
def test_counts(race, name, targets, size, shape):
    # How much of a flat series must be looked into is a matter of luck, so take several.
    arrays = [series(shape, size, seed) for seed in range(20 if size == 2000 else 4)]
    ours = on_each(getattr(fs, name), arrays)
    theirs = on_each(getattr(dlib, name), [array.tolist() for array in arrays])
    assert ours() == theirs()
    label = f"{name}, {shape}, {size:,}"
    race(label, ours, {"dlib": theirs}, target=targets[size > 2000], per=len(arrays), rounds=5)


@pytest.mark.parametrize("function", [fs.count_steps_without_decrease, fs.fit])
def test_time_per_value_is_flat(race, function):
    small, large = series("falling", 100_000), series("falling", 100 * MILLION)
    peers = {"1,000 calls on 1e5": on_each(function, [small] * 1000)}
    label = f"{function.__name__}, a value of 1e8"
    race(label, partial(function, large), peers, per=len(large), rounds=3)


@pytest.mark.parametrize(
    ("shape", "axis"), [((1000, 3000), 1), ((3000, 1000), 0), ((100_000, 30), 1)]
)
def test_fit_of_many_series(race, shape, axis):
    y = series("flat", shape)
    ours, theirs = partial(fs.fit, y, axis=axis), partial(by_hand.fit, np.moveaxis(y, axis, -1))
    np.testing.assert_allclose(ours().p_decreasing, theirs())
    race(f"fit, shape {shape}, axis {axis}", ours, {"NumPy": theirs}, rest=0.2)  # BLAS spins long


def race_slope(race, y, window, label, target=None):
    ours = partial(fs.rolling_slope, y, window)
    theirs = partial(talib.LINEARREG_SLOPE, y, window)
    np.testing.assert_allclose(ours(), theirs(), atol=1e-5)
    race(f"rolling_slope, {label}, window {window:,}", ours, {"TA-Lib": theirs}, target=target)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("shape", SHAPES)
def test_rolling_slope(race, shape, window):
    race_slope(race, series(shape, MILLION), window, shape, 1.5)


@pytest.mark.parametrize("size", [300, 30_000, 10 * MILLION])
def test_rolling_slope_sizes(race, size):
    race_slope(race, series("flat", size), 50, f"{size:,} values", 1)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("shape", SHAPES)
def test_rolling_fit(race, shape, window):
    y = series(shape, MILLION)
    frame = pl.DataFrame({"y": y, "x": np.arange(MILLION, dtype=float)})
    query = pl.col("y").least_squares.rolling_ols(
        pl.col("x"), window_size=window, add_intercept=True, mode="coefficients"
    )
    theirs = partial(frame.select, query)

    def ours():
        trends = fs.rolling_fit(y, window)
        return trends.slope, trends.intercept

    slopes = theirs().to_series().struct.field("x").to_numpy()
    # Early on, because the peer drifts.
    early = slice(window, window + 100)
    np.testing.assert_allclose(ours()[0][early], slopes[early], atol=1e-6)
    label = f"rolling_fit's slope and intercept, {shape}, window {window:,}"
    race(label, ours, {"polars-ols": theirs}, target=100, rounds=3)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("kind", ["trimmed", "uneven"])
def test_other_rolling_fits(race, kind, window):
    y, x = series("falling", MILLION), np.cumsum(series("heavy-tailed", MILLION, 1))
    options = {"quantile_discard": 0.1} if kind == "trimmed" else {"x": x}
    peers = {"the plain fit": lambda: fs.rolling_fit(y, window).p_decreasing}
    label = f"rolling_fit's p_decreasing, {kind}, window {window:,}"
    race(label, lambda: fs.rolling_fit(y, window, **options).p_decreasing, peers, rounds=3)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("q", [0.5, 0.9])
@pytest.mark.parametrize("shape", SHAPES)
def test_rolling_quantile(race, shape, q, window):
    y = series(shape, MILLION)
    ours = partial(fs.rolling_quantile, y, window, q)
    peers = {
        "polars": partial(pl.Series(y).rolling_quantile, q, "nearest", window),
        "pandas": partial(pd.Series(y).rolling(window).quantile, q, "nearest"),
    }
    np.testing.assert_array_equal(ours(), peers["polars"]().to_numpy())
    race(f"rolling_quantile {q}, {shape}, window {window:,}", ours, peers, target=2, rounds=3)
