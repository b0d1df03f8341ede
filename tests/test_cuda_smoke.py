"""One small case for each kernel, against the oracle: the first thing to run on a new device."""

import re
from pathlib import Path

import numpy as np
import pytest

import fastslope as fs
from fastslope._stats.cuda import fits, select
from fastslope._stats.cuda.statistics import PART
from tests import oracle
from tests.cuda import fake_cupy
from tests.cuda.plugin import Place
from tests.samples import hard

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def fit(cuda):
    y = hard("gaps", 300)
    trend = fs.fit(cuda.put(y), quantile_discard=0.1)
    oracle.assert_trend(oracle.on_host(trend, cuda), oracle.fit(y, 0.1))
    below = cuda.get(trend.probability_slope_below(0))
    assert below == pytest.approx(cuda.get(trend.p_decreasing))


@case
def long_fit(cuda):
    y = np.arange(max(fits.GROUP * PART, select.SHORTEST_PART) + 10, dtype=np.float32)
    trend = oracle.on_host(fs.fit(cuda.put(y), quantile_discard=0.5), cuda)
    assert (trend.n, trend.slope) == (len(y) // 2 + 1, pytest.approx(1))


@case
def correlated_fit(cuda):
    y = hard("gaps", PART + 300)
    found, expected = fs.fit(cuda.put(y), correlated=True), fs.fit(y, correlated=True)
    below = cuda.get(found.probability_slope_below(0))
    assert below == pytest.approx(expected.p_decreasing)


@case
def counts(cuda):
    oracle.assert_counts(cuda, hard("small", 1200))
    kinked = np.maximum(20_000.0 - np.arange(40_000), 0)
    assert cuda.get(fs.count_steps_without_increase(cuda.put(kinked))) == len(kinked)


@case
def rolling_fits(cuda):
    for window, discard in [(20, 0), (20, 0.1), (1200, 0)]:
        y = hard("gaps", window + 300)
        trends = fs.rolling_fit(cuda.put(y), window, quantile_discard=discard)
        oracle.assert_trend(oracle.on_host(trends, cuda, -1), oracle.fit(y[-window:], discard))


@case
def rolling_slopes(cuda):
    y = hard("steep", 500)
    oracle.assert_slope(cuda.get(fs.rolling_slope(cuda.put(y), 50))[-1], oracle.fit(y[-50:]))


@case
def rolling_quantiles(cuda):
    y = hard("gaps", 1500)
    for window in (20, 1000, 1200):
        last = cuda.get(fs.rolling_quantile(cuda.put(y), window, 0.3))[-1]
        assert last == oracle.quantile(y[-window:], 0.3)


@case
def streams(cuda):
    y = hard("noise", 50)
    for window in (None, 20):
        running = fs.RunningTrend(window, device=cuda)
        running.extend(cuda.put(y[:-1]))
        running.push(cuda.put(y[-1]))
        oracle.assert_trend(oracle.on_host(running.trend(), cuda), oracle.fit(y[-(window or 50) :]))


@case
def scheduler(cuda):
    scheduler = fs.PlateauScheduler(1.0, patience=5, device=cuda)
    for step in range(12):
        scheduler.step(cuda.put(2.0))
        if step == 1:
            scheduler.reset()
    assert [(event.step, event.kind) for event in scheduler.poll()] == [(7, "drop"), (12, "drop")]


@case
def update(cuda):
    for side in (100, 1100):
        weights, grad = cuda.xp.ones((2, side * side), np.float32)
        fs.SGD(weights, lr=side / 2, clip_norm=1.0, average=fs.EMA(0.5)).step(grad)
        np.testing.assert_allclose(cuda.get(weights), 0.5, rtol=1e-6)


@case
def sparse_update(cuda):
    weights = cuda.xp.zeros((4, 3), np.float32)
    rows = fs.SparseRows(cuda.put([2, 0, 2]), cuda.xp.ones((3, 3), np.float32))
    fs.SGD(weights, lr=1.0).step(rows)
    assert cuda.get(weights).tolist() == [[-1] * 3, [0] * 3, [-2] * 3, [0] * 3]


@pytest.mark.parametrize("name", CASES)
def test_kernels_give_the_right_answer(cuda, name):
    CASES[name](cuda)


@pytest.mark.emulated
def test_the_cases_launch_every_kernel():
    for run in CASES.values():
        run(Place("emulated"))
    sources = "".join(p.read_text("utf-8") for p in Path(__file__).parents[1].glob("kernels/*.cu*"))
    launched = {detail[0] for what, detail in fake_cupy.history if what == "launch"}
    assert launched == set(re.findall(r"^KERNEL (\w+)", sources, re.MULTILINE))
