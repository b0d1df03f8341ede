"""The statistics against a copy and against CuPy's array operations, and a step's host time."""

import functools
import math
import statistics
from statistics import NormalDist

import numpy as np
import pytest
from scipy import special

import fastslope as fs
from bench.conftest import ROWS, Row, seconds


@functools.cache
def curves(rows, length):
    noise = np.random.default_rng(0).normal(size=(rows, length))
    return noise + 20 * np.exp(-8 * np.arange(length) / length)


@pytest.fixture
def y(cuda, size):
    return cuda.put(curves(*size((4096, 10_000), (3, 400))))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 100_000_000), (10_000, 10_000)])
@pytest.mark.parametrize("function", [fs.fit, fs.count_steps_without_decrease])
def test_against_a_copy(cuda, gpu_race, copy_of, size, function, shape, dtype):
    on_host = curves(*size(shape, (2, 1500))).astype(dtype, copy=False)
    y = cuda.xp.asarray(on_host)
    found, expected = function(y), function(on_host[-1])
    if function is fs.fit:
        found, expected = found.stderr, expected.stderr
    assert float(found[-1]) == pytest.approx(expected, rel=1e-9)
    label = f"{function.__name__} bandwidth, {shape[0]:,} x {shape[1]:,} {dtype}"
    gpu_race(label, lambda: function(y), copy_of(y.nbytes), target=0.6)


@pytest.mark.parametrize("window", [100, 1024])
def test_rolling_quantile(cuda, gpu_race, copy_of, size, y, window):
    window = size(window, window // 4)
    last = float(fs.rolling_quantile(y, window, 0)[-1, -1])
    assert last == float(y[-1, -window:].min())
    label = f"rolling_quantile of {window:,}, 4,096 x 10,000"
    gpu_race(label, lambda: fs.rolling_quantile(y, window, 0.9), copy_of(2 * y.nbytes))


def count_with_arrays(xp, y):
    d = y[:, ::-1] - y[:, -1:]
    n = xp.arange(1.0, y.shape[1] + 1)
    sd, std, sdd = (xp.cumsum(term, axis=1) for term in (d, (n - 1) * d, d * d))
    c, z2 = std - (n - 1) / 2 * sd, NormalDist().inv_cdf(0.51) ** 2
    falls = (c > 0) & (c * c * (n - 2 + z2) >= z2 * (n**3 - n) / 12 * (sdd - sd * sd / n))
    return xp.where(falls | (n < 3), 0, n).max(axis=1)


def rolling_with_arrays(xp, erfc, y, window, slope_only=False):
    """From differences of cumulative sums: the quickest way, though not a safe one."""
    i, zero = xp.arange(float(y.shape[1])), xp.zeros((len(y), 1))

    def windowed(term):
        total = xp.concatenate([zero, xp.cumsum(term, axis=1)], axis=1)
        return total[:, window:] - total[:, :-window]

    sy, spread, middle = windowed(y), (window**3 - window) / 12, (window - 1) / 2
    slope = (windowed(i * y) - (i[window - 1 :] - middle) * sy) / spread
    if slope_only:
        return slope
    sigma = xp.sqrt((windowed(y * y) - sy * sy / window - slope * slope * spread) / (window - 2))
    stderr = sigma / math.sqrt(spread)
    falling = 0.5 * erfc(slope / stderr * math.sqrt(0.5))
    return slope, sy / window - slope * middle, sigma, stderr, 1 - falling, falling


def test_counts(cuda, gpu_race, y):
    def ours():
        return fs.count_steps_without_decrease(y)

    def theirs():
        return count_with_arrays(cuda.xp, y)

    np.testing.assert_array_equal(cuda.get(ours()), cuda.get(theirs()))
    gpu_race("counts, 4,096 x 10,000", ours, {"CuPy arrays": theirs}, target=10)


@pytest.mark.parametrize("slope_only", [False, True])
def test_rolling(cuda, gpu_race, y, slope_only):
    if cuda.kind == "gpu":
        from cupyx.scipy.special import erfc
    else:

        def erfc(x):
            return cuda.put(special.erfc(cuda.get(x)))

    window, function = 200, fs.rolling_slope if slope_only else fs.rolling_fit

    def theirs():
        return rolling_with_arrays(cuda.xp, erfc, y, window, slope_only)

    found = function(y, window) if slope_only else function(y, window).p_decreasing
    expected = theirs() if slope_only else theirs()[-1]
    assert float(abs(found[:, window - 1 :] - expected).max()) < 1e-7
    label = f"{function.__name__}, 4,096 x 10,000"
    gpu_race(label, lambda: function(y, window), {"CuPy arrays": theirs}, target=10)


def test_host_time_of_a_scheduler_step(cuda, size):
    scheduler = fs.PlateauScheduler(1.0, min_lr=0, device=cuda)
    loss, calls = cuda.put(1.0, np.float32), size(400, 2)  # too few to fill the launch queue
    scheduler.step(loss)
    with cuda.never_waiting():
        scheduler.step(loss)
    times = []
    for _ in range(25):
        cuda.xp.cuda.Device().synchronize()
        times.append(seconds(lambda: scheduler.step(loss), calls))
    assert scheduler.state_dict()["steps"] == 2 + 25 * calls
    label = f"{size('', 'emulated, ')}scheduler step, host time"
    ROWS.append(Row(label, statistics.median(times), {"limit": 1e-5}, size(1, None)))
