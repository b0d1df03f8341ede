"""Verdicts and comparisons of logs that were smoothed. bench/verdicts.py has the whole grid."""

import numpy as np
import pytest

from fastslope.logs import compare, report
from tests import smoothing
from tests.smoothing import logged

TRENDS = ("improving", "rising", "diverged")
SMOOTHERS = {
    "from the first value": (smoothing.from_first, 0.99, {}),
    "then thinned": (smoothing.from_first, 0.999, {"every": 50}),
    "then rounded": (smoothing.from_first, 0.99, {"digits": 3}),
    "from zero": (smoothing.from_zero, 0.99, {}),
    "debiased": (smoothing.debiased, 0.98, {}),
    "moving median": (smoothing.moving_median, 100, {"lead": 100}),
    "cumulative": (smoothing.cumulative, 1, {}),
    "cumulative in each epoch": (smoothing.cumulative, 10, {}),
}


@pytest.mark.parametrize("size", [30, 100, 300])
@pytest.mark.parametrize("name", SMOOTHERS)
def test_smoothed_noise_is_neither_a_trend_nor_a_real_gap(name, size, rng):
    smoother, setting, options = SMOOTHERS[name]

    def run():
        return logged(smoother, setting, lambda n: rng.normal(2, 0.1, n), size, **options)

    pairs = [compare({"a": run(), "b": run()}).as_dict()["runs"] for _ in range(50)]
    assert sum(one["verdict"] in TRENDS for pair in pairs for one in pair) <= 7
    assert sum(bool(one["gap_is_real"]) for pair in pairs for one in pair) <= 4


@pytest.mark.parametrize("size", [50, 300])
@pytest.mark.parametrize("name", ["from the first value", "debiased", "cumulative"])
def test_a_smoothed_fall_is_still_improving(name, size, rng):
    smoother, setting, _ = SMOOTHERS[name]
    curve = 1 + 3 * np.exp(-2 * np.linspace(0, 1, size))
    for _ in range(10):
        assert report(smoother(rng.normal(curve, 0.1), setting)).verdict == "improving"


@pytest.mark.parametrize("name", ["from the first value", "debiased", "cumulative"])
def test_a_gap_between_smoothed_runs_is_still_real(name, rng):
    smoother, setting, _ = SMOOTHERS[name]
    for _ in range(10):
        runs = {level: smoother(rng.normal(level, 0.1, 1000), setting) for level in (2.2, 2)}
        assert compare(runs).as_dict()["runs"][0]["gap_is_real"]


def test_a_smooth_fall_with_a_spike_behind_it_is_improving(rng):
    losses = np.linspace(3, 1, 100) + np.cumsum(rng.normal(0, 0.002, 100))
    losses[40:46] += 4
    assert report(losses).verdict == "improving"


def test_a_smoothed_run_that_learned_early_is_flat(rng):
    curve = 2 + 2 * np.exp(-np.arange(1000) / 5)
    for smoother, setting in [(smoothing.from_first, 0.9), (smoothing.moving_mean, 20)]:
        assert report(smoother(rng.normal(curve, 0.1), setting)).verdict == "flat"


def test_a_fall_that_was_undone_is_not_said_to_have_never_learned(rng):
    curve = np.interp(np.linspace(0, 1, 400), [0, 0.45, 0.7], [3, 2.2, 3])
    for _ in range(20):
        assert report(smoothing.from_first(rng.normal(curve, 0.1), 0.9)).verdict != "never learned"


def test_a_modest_jump_in_raw_losses_is_not_put_down_to_smoothing(rng):
    time = np.linspace(0, 1, 50)
    runs = rng.normal(np.where(time < 0.7, 3 - time, 3.2), 0.02, (40, 50))
    assert sum(report(losses).verdict == "diverged" for losses in runs) >= 36
