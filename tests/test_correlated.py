import numpy as np
import pytest
from scipy import signal

import fastslope as fs
from tests import oracle
from tests.samples import HARD, hard


def smoothed(rng, weight, shape):
    noise = rng.normal(size=shape)
    noise[..., 0] /= np.sqrt(1 - weight**2)
    return signal.lfilter([1], [1, -weight], noise)


def share_sure(trends):
    return np.mean(abs(trends.p_decreasing - 0.5) > 0.49)


@pytest.mark.parametrize(
    ("size", "weight"), [(1600, 0), (1600, 0.6), (1600, 0.95), (1600, 0.99), (300, 0.95), (20, 0)]
)
def test_smoothed_noise_is_seldom_called_a_trend(rng, size, weight):
    assert share_sure(fs.fit(smoothed(rng, weight, (3000, size)), correlated=True)) <= 0.04


@pytest.mark.parametrize(
    ("size", "weight"), [(30, 0.98), (100, 0.99), (100, 0.9999), (1600, 0.9999)]
)
def test_noise_that_outlasts_the_series_is_seldom_called_a_trend(rng, size, weight):
    assert share_sure(fs.fit(smoothed(rng, weight, (3000, size)), correlated=True)) <= 0.05


def test_averaged_noise_is_seldom_called_a_trend(rng):
    y = signal.lfilter(np.ones(20), [20], rng.normal(size=(3000, 1620)))[:, 20:]
    assert share_sure(fs.fit(y)) > 0.5
    assert share_sure(fs.fit(y, correlated=True)) <= 0.04


def test_five_standard_errors_are_still_found(rng):
    n = 1600
    y = rng.normal(size=(3000, n)) - 5 * np.sqrt(12 / (n**3 - n)) * np.arange(n)
    trends = fs.fit(y, correlated=True)
    assert np.mean(trends.p_decreasing > 0.99) >= 0.9
    np.testing.assert_array_equal(trends.slope, fs.fit(y).slope)
    np.testing.assert_array_equal(trends.probability_slope_below(0), trends.p_decreasing)


@pytest.mark.parametrize("discard", [0, 0.1])
@pytest.mark.parametrize("name", HARD)
def test_matches_the_formula(device, name, discard):
    y = hard(name, 203)
    trend = fs.fit(device.put(y), quantile_discard=discard, correlated=True)
    oracle.assert_correlated(oracle.on_host(trend, device), oracle.correlated_fit(y, discard))
    assert device.get(trend.probability_slope_below(0)) == device.get(trend.p_decreasing)


@pytest.mark.parametrize("size", [0, 1, 3, 4, 5, 6, 7, 8, 9, 50])
def test_short_series_at_repeated_positions(device, rng, size):
    y, x = rng.normal(size=(size, 3)), np.arange(size) ** 2 // 3
    trends = fs.fit(device.put(y), x=device.put(x), axis=0, correlated=True)
    for column in range(3):
        exact = oracle.correlated_fit(y[:, column], x=x)
        oracle.assert_correlated(oracle.on_host(trends, device, column), exact)


def test_a_prediction_allows_for_the_correlation_too(rng):
    value, error = fs.fit(smoothed(rng, 0.9, (3000, 1600)), correlated=True).predict(800)
    assert np.sqrt(np.mean(error**2)) == pytest.approx(value.std(), rel=0.1)


@pytest.mark.parametrize("discard", [0, 0.1])
@pytest.mark.parametrize("uneven", [False, True])
def test_a_stream_matches_the_formula(device, discard, uneven):
    y, x = np.stack([hard("gaps", 200), hard("offset", 200)], 1), np.arange(200) ** 1.3
    running = fs.RunningTrend(
        60, quantile_discard=discard, correlated=True, series=2, device=device
    )
    for start, end in [(0, 3), (3, 30), (30, 60), (60, 61), (61, 200)]:
        running.extend(device.put(y[start:end]), x[start:end] if uneven else None)
        last = slice(max(end - 60, 0), end)
        for column in range(2):
            exact = oracle.correlated_fit(y[last, column], discard, x[last] if uneven else None)
            oracle.assert_correlated(oracle.on_host(running.trend(), device, column), exact)
