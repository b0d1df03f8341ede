"""The ways in which the CUDA kernels cut a series up, and how they are compiled and queued."""

import numpy as np
import pytest

import fastslope as fs
from fastslope._control.cuda.plateau import schedule_program
from fastslope._core.devices import device_named
from fastslope._stats.cuda import counts, fits, rolling, select, wavelet
from fastslope._stats.cuda.correlation import correlation_program
from fastslope._stats.cuda.statistics import BLOCK, PART, WARP, for_each, program
from tests import oracle
from tests.cuda import fake_cupy
from tests.cuda.nvrtc import assert_compiles
from tests.cuda.plugin import activity, launches
from tests.samples import FUNCTIONS, HARD, hard

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
# Each choice of a program's type and variant, though not each pair of them.
PROGRAMS = {
    "fit": lambda: [fits.fit_program(F32), fits.fit_program(F64, True)],
    "select": lambda: [program("select.cu", F32, WARP), program("select.cu", F64, BLOCK)],
    "counts": lambda: [counts.counts_program(F32), counts.counts_program(F64)],
    "rolling": lambda: [rolling.rolling_program(F32), rolling.rolling_program(F64, True)],
    "quantiles": lambda: [
        rolling.quantiles_program(F32, WARP),
        rolling.quantiles_program(F64, BLOCK),
    ],
    "wavelet": lambda: [wavelet.wavelet_program(F32), wavelet.wavelet_program(F64, True)],
    "correlation": lambda: [correlation_program(F32), correlation_program(F64, True)],
    "streams": lambda: [program("streams.cu", F32, WARP), program("streams.cu", F64, BLOCK)],
    "schedule": lambda: [schedule_program(WARP), schedule_program(BLOCK)],
}


@pytest.mark.parametrize("family", PROGRAMS)
def test_compiles(architecture, family):
    for each in PROGRAMS[family]():
        assert "ftz.f64.f32" not in assert_compiles(each, architecture)


@pytest.mark.emulated
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_run_on_the_arrays_device_and_its_stream(name, rng):
    y = rng.integers(0, 99, (40, 3))
    with fake_cupy.cuda.Device(1), fake_cupy.cuda.Stream() as stream:
        given = fake_cupy.asarray(y)
        with fake_cupy.cuda.Device(0), activity() as counts:
            found = FUNCTIONS[name](given, axis=0)
    assert (launches(), found.device.id) == ({(1, stream.ptr)}, 1)
    assert counts["wait"] == counts["upload"] == 0
    np.testing.assert_allclose(found.get(), FUNCTIONS[name](y, axis=0), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "trimmed"] + ["correlated"])
def test_functions_never_wait(cuda, rng, name):
    function = FUNCTIONS.get(name, lambda y: fs.fit(y, correlated=True).predict(5)[1])
    y = rng.normal(size=(2, 5000))
    given = cuda.put(y)
    function(given + 1)  # builds the kernels
    with cuda.never_waiting():
        found = function(given)
    np.testing.assert_allclose(cuda.get(found), function(y), rtol=1e-7, atol=1e-12)


def test_work_is_ordered_after_its_input_on_a_side_stream(cuda):
    with cuda.xp.cuda.Stream(non_blocking=True) as stream:
        y = cuda.xp.zeros(100)
        for level in (1, 2):  # the first round builds the kernels, and so may wait
            cuda.delay(stream)
            y += 1
            assert float(fs.fit(y).intercept) == level
    if cuda.kind == "emulated":
        assert launches() == {(0, stream.ptr)}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_that_are_shared_among_blocks(cuda, monkeypatch, dtype):
    monkeypatch.setattr(select, "SHORTEST_PART", 200)
    monkeypatch.setattr(counts, "SEARCHED", 100)
    monkeypatch.setattr(wavelet, "BATCH", 300)
    names = ["steep", "tied", "gaps", "1e17 leaves", "long gap"]
    ys = np.array([*(hard(name, 1201) for name in names), np.full(1201, np.nan)], dtype)
    fitted = fs.fit(cuda.put(ys), quantile_discard=0.1)
    rolled = fs.rolling_fit(cuda.put(ys), 70, quantile_discard=0.1)
    for row, y in enumerate(ys):
        oracle.assert_trend(oracle.on_host(fitted, cuda, row), oracle.fit(y, 0.1))
        for end in range(70, 1202, 87):
            exact = oracle.fit(y[end - 70 : end], 0.1)
            oracle.assert_trend(oracle.on_host(rolled, cuda, (row, end - 1)), exact)
        oracle.assert_counts(cuda, y.tolist())


def assert_near(found, expected):
    """Whole arrays of trends against the CPU's, which the oracle tests, as the oracle would."""
    np.testing.assert_array_equal(found[:2], expected[:2])
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    slope, stderr = np.nan_to_num(expected[2]), np.nan_to_num(expected[5])
    assert not np.any(abs(found[2] - slope) > 2e-6 * stderr + 8 * np.spacing(abs(slope)))
    assert not np.any(abs(found[5] - stderr) > 2e-6 * stderr + 1e-18 * abs(slope))


def fields(trend, cuda):
    names = ("n", "nonfinite", "slope", "intercept", "sigma", "stderr")
    return np.array([cuda.get(getattr(trend, name)) for name in names])


def test_fits_of_many_parts(cuda):
    ys = np.array([hard(name, fits.GROUP * PART + 9) for name in ("steep", "long gap", "tiny")])
    assert_near(fields(fs.fit(cuda.put(ys)), cuda), fields(fs.fit(ys), cuda))


@pytest.mark.parametrize("pushed", [PART + 1, 2 * PART + 5, 2 * PART + 6, 3 * PART + 5, 4 * PART])
def test_a_ring_of_several_parts_at_each_turn(cuda, pushed):
    y, window = hard("gaps", pushed), 2 * PART + 5
    running = fs.RunningTrend(window, device=cuda)
    running.extend(cuda.put(y))
    found, expected = fields(running.trend(), cuda), fields(fs.fit(y[-window:]), cuda)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize("discard", [0, 0.3])
def test_correlated_fits_of_several_parts(cuda, rng, discard):
    ys = np.cumsum(rng.normal(size=(3, 4 * PART + 9)), axis=1)  # so that each jump counts
    ys[0, : PART + 3] = ys[1, PART - 40 : 3 * PART + 7] = ys[2, ::3] = np.nan
    found = fs.fit(cuda.put(ys), quantile_discard=discard, correlated=True)
    expected = fs.fit(ys, quantile_discard=discard, correlated=True)
    np.testing.assert_allclose(cuda.get(found.stderr), expected.stderr, rtol=1e-10)


# Each run, each number of lanes, and both sides of each change in what is covered.
@pytest.mark.parametrize("window", [*range(3, 9), 15, 16, 31, 63, 127, 255, 896, 897, 1569, 2700])
def test_every_window_of_each_tiling(cuda, window):
    names = ["steep", "kinked", "1e17 leaves", "twelve decades", "gaps", "long gap", "line"]
    ys = np.array([hard(name, window + 500) for name in names])
    expected = fields(fs.rolling_fit(ys, window), cuda)
    found = fields(fs.rolling_fit(cuda.put(ys), window), cuda)
    assert_near(found, expected)
    found[2] = cuda.get(fs.rolling_slope(cuda.put(ys), window))
    assert_near(found, expected)


@pytest.mark.parametrize("name", HARD)
def test_long_windows_are_accurate(cuda, name):
    y, window = hard(name, 1900), 1400
    trends = fs.rolling_fit(cuda.put(y), window)
    slopes = cuda.get(fs.rolling_slope(cuda.put(y), window))
    for end in (window + 127, len(y)):
        exact = oracle.fit(y[end - window : end])
        oracle.assert_trend(oracle.on_host(trends, cuda, end - 1), exact)
        oracle.assert_slope(slopes[end - 1], exact)


@pytest.mark.parametrize("window", [3, 20, 200, 1400])
def test_only_tiles_with_gaps_leave_the_quick_slopes(cuda, window):
    y = hard("1e17 leaves", 3000)
    y[-1] = np.nan
    device, dealt, given = device_named("cuda"), rolling.tiling(len(y), window), cuda.put(y)
    cores = rolling._cores(device, given, None, dealt, True)
    out, pending = cuda.xp.empty(len(y)), cuda.xp.zeros(1 + dealt.tiles, np.uint64)
    arguments = (given, *dealt, cores, 1.0, out, pending)
    for_each(rolling.rolling_program(F64), device, "finite_slopes", dealt.tiles * WARP, *arguments)
    assert cuda.get(pending)[:2].tolist() == [1, dealt.tiles - 1]


def test_few_warps_work_through_many_pending_tiles(cuda, monkeypatch):
    monkeypatch.setattr(rolling, "PENDING_WARPS", 1)
    y = hard("gaps", 5000)
    np.testing.assert_allclose(cuda.get(fs.rolling_slope(cuda.put(y), 30)), fs.rolling_slope(y, 30))


def test_a_far_value_leaves_a_few_close_ones(cuda):
    window = 200_001
    y = np.full(window + 8, np.nan)
    y[0], y[window - 4 : window] = 5.0, [1.0, 2.5, 1.5, 0.7]
    last = oracle.on_host(fs.rolling_fit(cuda.put(y), window), cuda, window + 3)
    assert last.stderr == pytest.approx(oracle.fit([1.0, 2.5, 1.5, 0.7]).stderr, rel=1e-9)


@pytest.mark.parametrize("window", [1, 128, 129, 1024, 1025])
def test_every_quantile_of_each_tiling(cuda, monkeypatch, window):
    monkeypatch.setattr(wavelet, "BATCH", 300)
    ys = np.array([hard(name, window + 1100) for name in ("gaps", "tied", "long gap")])
    found = cuda.get(fs.rolling_quantile(cuda.put(ys), window, 0.8))
    np.testing.assert_array_equal(found, fs.rolling_quantile(ys, window, 0.8))


def test_counts_of_many_tiles(cuda, rng):
    """The longest stall ends in the first tile, inside a later one, or at the row's start."""
    size = (2 * WARP + 3) * WARP * counts.RUN + 17
    steps, noise = np.arange(size), rng.normal(size=size)
    ys = noise + np.array([-steps, 1e-3 * np.maximum(size // 3 - steps, 0), 1e-4 * steps])
    ys[1, -2500:] = np.nan
    for count in (fs.count_steps_without_decrease, fs.count_steps_without_increase):
        assert cuda.get(count(cuda.put(ys))).tolist() == count(ys).tolist()


@pytest.mark.parametrize("name", HARD)
def test_counts_of_hard_tiles(cuda, name):
    y = hard(name, 3500)
    for count in (fs.count_steps_without_decrease, fs.count_steps_without_decrease_robust):
        assert cuda.get(count(cuda.put(y), 0.9)) == count(y, 0.9)


def test_a_short_stall_inside_a_tile_is_not_ruled_out(cuda):
    y = np.linspace(1, 0, 4000)
    y[1500], y[1499] = -2e3, 1e4
    assert cuda.get(fs.count_steps_without_decrease(cuda.put(y))) == oracle.count(y) == 2500


def test_both_zeros_tie_at_the_cutoff(cuda):
    y = [-0.0, 0.0, -1.0, -0.0, 5.0, 0.0, -0.0]
    last = oracle.on_host(fs.rolling_fit(cuda.put(y), 7, quantile_discard=0.7), cuda, -1)
    oracle.assert_trend(last, oracle.fit(y, 0.7))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_subnormal_float32_is_not_flushed(cuda, rng, name):
    y = (1e-41 * rng.normal(size=50)).astype(np.float32)
    found = cuda.get(FUNCTIONS[name](cuda.put(y)))
    np.testing.assert_allclose(found, FUNCTIONS[name](y.astype(float)), rtol=1e-9)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6_000_000,), (4096, 700), (200_000, 12)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_large_inputs_give_the_cpus_answers(rng, name, shape):
    import cupy

    y = rng.normal(size=shape)
    y.flat[::1001] = np.nan
    found = FUNCTIONS[name](cupy.asarray(y)).get()
    np.testing.assert_allclose(found, FUNCTIONS[name](y), rtol=1e-7, atol=1e-10)
