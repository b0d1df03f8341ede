"""Streams and the scheduler as arguments of `njit` functions."""

import copy
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numba
import numpy as np
import pytest

import fastslope as fs
from tests import oracle
from tests.samples import hard


@numba.njit
def fields(running, y):
    found = np.empty((len(y), 4))
    for i in range(len(y)):
        running.push(y[i])
        found[i] = running.slope, running.stderr, running.p_decreasing, running.p_increasing
    return found


@numba.njit
def quantiles(running, y):
    found = np.empty(len(y))
    for i in range(len(y)):
        running.push(y[i])
        found[i] = running.value
    return found


@numba.njit
def push_at(running, y, x):
    for i in range(len(y)):
        running.push(y[i], x=x[i])


@numba.njit
def reset(running):
    running.reset()
    return running


@numba.njit
def schedule(scheduler, losses):
    decisions = []
    for step, loss in enumerate(losses, 1):
        if scheduler.step(loss):
            decisions.append((step, scheduler.lr, scheduler.done))
    return decisions


TRENDS = [{}, {"window": 40}, {"quantile_discard": 0.1}, {"window": 40, "correlated": True}]


@pytest.mark.parametrize("options", TRENDS)
def test_a_trend_gives_the_bits_that_it_gives_in_python(options):
    y, mixed, plain = hard("gaps", 900), fs.RunningTrend(**options), fs.RunningTrend(**options)
    for _ in range(2):
        found = [fields(mixed, y[:300]), fields.py_func(mixed, y[300:400]), fields(mixed, y[400:])]
        np.testing.assert_array_equal(np.concatenate(found), fields.py_func(plain, y))
        np.testing.assert_equal(mixed.state_dict(), plain.state_dict())
        assert reset(mixed) is mixed
        plain = fs.RunningTrend(**options)


@pytest.mark.parametrize("window", [None, 30])
def test_a_quantile_survives_growth_loads_and_copies(window):
    y, running = hard("gaps", 600), fs.RunningQuantile(0.3, window)
    expected = [oracle.quantile(y[:end][-(window or end) :], 0.3) for end in range(1, 601)]
    np.testing.assert_array_equal(quantiles(running, y[:100]), expected[:100])
    state, twin = running.state_dict(), copy.copy(running)
    for _ in range(2):
        np.testing.assert_array_equal(quantiles(running, y[100:]), expected[100:])
        running.load_state_dict(state)
    np.testing.assert_array_equal(quantiles(twin, y[100:]), expected[100:])
    assert np.isnan(reset(twin).value)


@pytest.mark.parametrize("options", TRENDS[:3])
def test_positions_are_taken_and_checked(options):
    y, x, running = hard("offset", 300), np.arange(300) ** 1.5, fs.RunningTrend(**options)
    push_at(running, y, x)
    with pytest.raises(ValueError, match=r"^x must be of one kind"):
        fields(running, y)
    with pytest.raises(ValueError, match=r"^x must be finite"):
        push_at(running, y, x * np.nan)
    last = slice(-options.get("window", 300), None)
    oracle.assert_trend(running.trend(), oracle.fit(y[last], running.quantile_discard, x[last]))
    assert fields(reset(running), np.array([1.0, 3.0]))[-1, 0] == 2


def test_the_scheduler_decides_as_in_python_and_keeps_its_events(rng):
    losses, options = rng.normal(size=900), {"patience": 20, "min_lr": 1e-15, "warmup": 7}
    scheduler = fs.PlateauScheduler(1.0, **options)
    expected = fs.PlateauScheduler(1.0, **options).extend(losses)
    assert schedule(scheduler, losses) == [(e.step, e.lr, e.kind == "stop") for e in expected]
    assert (scheduler.poll(), scheduler.poll(), scheduler.done) == (expected, [], True)


def test_a_step_in_python_returns_its_own_event_and_leaves_the_earlier_ones():
    scheduler = fs.PlateauScheduler(1.0, patience=3)
    schedule(scheduler, np.ones(5))
    assert (scheduler.step(1.0).step, [event.step for event in scheduler.poll()]) == (6, [3])


def test_the_rate_can_be_set():
    @numba.njit
    def scale(scheduler, factor):
        scheduler.lr *= factor

    scheduler = fs.PlateauScheduler(1.0)
    scale(scheduler, 0.5)
    with pytest.raises(ValueError, match=r"^lr must"):
        scale(scheduler, -1.0)
    assert scheduler.lr == 0.5


def test_a_generator_keeps_its_stream_alive_and_follows_a_load():
    @numba.njit
    def slopes(running):
        for step in range(1000):
            running.push(2.0 * step)
            yield running.slope

    running = fs.RunningTrend(3)
    generator, alive = slopes(running), weakref.ref(running)
    next(generator)
    running.load_state_dict(running.state_dict())
    del running
    gc.collect()
    assert list(generator) == [2.0] * 999
    del generator
    assert alive() is None


class Clipped(fs.RunningTrend):
    def push(self, y):
        super().push(min(y, 1.0))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Clipped, "overrides push"),
        (lambda: fs.RunningTrend(series=2), "one series"),
        (lambda: fs.PlateauScheduler(1.0, all_reduce=float), "all_reduce"),
    ],
)
def test_what_cannot_be_compiled_is_refused(make, cause):
    with pytest.raises(TypeError, match=cause):
        reset(make())


CACHED = """
import sys, numba, numpy as np, fastslope as fs
assert not [name for name in sys.modules if name.endswith("cpu.compiled")]
@numba.njit(cache=True)
def watch(running, scheduler):
    for step in range(300):
        running.push(3.0 * step)
        scheduler.step(1.0)
    return running.slope
scheduler = fs.PlateauScheduler(1.0, patience=100)
slope = watch(fs.RunningTrend(eval(sys.argv[1])), scheduler)
print(round(slope, 9), len(scheduler.poll()), len(watch.stats.cache_hits))
"""


def test_a_cached_function_is_right_in_a_new_process(tmp_path):
    (script := tmp_path / "script.py").write_text(CACHED, encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    printed = [
        subprocess.check_output([sys.executable, script, window], env=environment, text=True)
        for window in ("None", "20")
    ]
    assert printed == ["3.0 3 0\n", "3.0 3 1\n"]
