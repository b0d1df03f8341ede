"""A push and a read at every step, from a Python loop and from a compiled one."""

from functools import partial

import numba
import numpy as np
import pytest
from river import stats

import fastslope as fs
from bench.by_hand import RawSums
from bench.losses import stream
from docs.examples import train_compiled as trainer

STEPS = 20_000
WINDOWS = [None, 10, 100, 10_000, 1_000_000]


def filled(running, name="noisy"):
    """The stream with a full window, and the values to come."""
    y = stream(name, (running.window or 0) + STEPS)
    running.extend(y[:-STEPS])
    return running, y[-STEPS:]


def raw_sums(values):
    running = RawSums()
    for value in values:
        running.push(value)
        p = running.p_decreasing()
    return p


def probabilities(running, values):
    for value in values:
        running.push(value)
        p = running.p_decreasing
    return p


def trends(running, values):
    for value in values:
        running.push(value)
        trend = running.trend()
    return trend.p_decreasing


def quantiles(running, values):
    for value in values:
        running.push(value)
        found = running.value
    return found


def race_trend(race, label, loop, running, values, target=None):
    ours, peer = partial(loop, running, values), partial(raw_sums, np.array(values).tolist())
    if running.window is None and not running.quantile_discard:
        assert ours() == pytest.approx(peer(), abs=1e-6)
    label = f"{label}, window {running.window}"
    race(label, ours, {"raw sums": peer}, target=target, per=STEPS, rounds=5)


@pytest.mark.parametrize("window", WINDOWS)
def test_probability(race, window):
    running, y = filled(fs.RunningTrend(window))
    target = 2 if window is None else 1.3
    race_trend(race, "push and p_decreasing", probabilities, running, y.tolist(), target)


@pytest.mark.parametrize("window", [None, 100, 10_000])
def test_trend(race, window):
    running, y = filled(fs.RunningTrend(window))
    race_trend(race, "push and trend()", trends, running, y.tolist(), 1)


@pytest.mark.parametrize("window", [None, 100, 10_000])
def test_compiled(race, window):
    running, y = filled(fs.RunningTrend(window))
    race_trend(race, "compiled push and p_decreasing", numba.njit(probabilities), running, y, 5)


@pytest.mark.parametrize("window", [100, 10_000])
@pytest.mark.parametrize("name", ["noisy", "tied"])
def test_trimmed(race, name, window):
    running, y = filled(fs.RunningTrend(window, quantile_discard=0.1), name)
    race_trend(race, f"trimmed push and p_decreasing, {name}", probabilities, running, y.tolist())


def test_correlated(race):
    running, y = filled(fs.RunningTrend(500, correlated=True))
    race_trend(race, "correlated push and p_decreasing", probabilities, running, y.tolist())


@pytest.mark.parametrize(("window", "target"), [(100, 1), (10_000, 2)])
@pytest.mark.parametrize("q", [0.5, 0.9])
def test_quantile(race, q, window, target):
    running, y = filled(fs.RunningQuantile(q, window))
    theirs, values = stats.RollingQuantile(q, window), y.tolist()

    def river():
        for value in values:
            theirs.update(value)
            found = theirs.get()
        return found

    ours = partial(quantiles, running, values)
    assert ours() == pytest.approx(river(), abs=0.01)  # it interpolates
    label = f"RunningQuantile({q}) push and value, window {window:,}"
    race(label, ours, {"river": river}, target=target, per=STEPS, rounds=5)


def test_compiled_trainer(race):
    data = trainer.problem()
    ours, plain = (partial(trainer.run, f, *data) for f in (trainer.train_compiled, trainer.train))
    assert ours()[:2] == plain()[:2]
    race("a compiled training step", ours, {"the same in Python": plain}, per=ours()[0], rounds=3)
