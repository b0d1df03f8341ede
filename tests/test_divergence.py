import copy
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fastslope as fs
from tests.losses import NOISES, marked


def alarms(losses, **options):
    return fs.DivergenceDetector(**options).extend(losses)


def spread(values):
    return np.subtract(*np.quantile(values, [0.9, 0.1]))


@pytest.mark.parametrize("every", [1, 3, 10])
def test_healthy_runs_raise_no_alarm(logs, curves, every):
    found = {name: alarms(y[::every]) for name, y in marked(logs, curves, "never").items()}
    assert not any(found.values()), found


@pytest.mark.parametrize("noise", NOISES)
def test_a_million_steps_of_noise_raise_no_alarm(rng, noise):
    assert alarms(NOISES[noise](rng.normal(size=1_000_000))) == []


def test_the_real_blow_up_is_caught_within_15_points(logs, curves):
    for losses in marked(logs, curves, "must").values():
        bottom = losses.argmin()
        start = bottom + np.argmax(losses[bottom:] > 1.1 * losses[bottom])
        assert start <= alarms(losses)[0] < start + 15


@pytest.mark.parametrize("reach", [100, 200, 100_000])
def test_a_rise_of_five_spreads_on_a_real_run_is_caught_within_50_steps(logs, curves, reach):
    for name, losses in marked(logs, curves, "never").items():
        detector, done = fs.DivergenceDetector(), 0
        for start in np.linspace(20, len(losses) - 50, 12).astype(int):
            detector.extend(losses[done:start])
            done, rise = start, 5 * spread(losses[max(start - reach, 0) : start])
            assert copy.copy(detector).extend(losses[start : start + 50] + rise), (name, start)


@pytest.mark.parametrize("noise", NOISES)
def test_a_rise_of_five_spreads_in_noise_is_caught_within_50_steps(rng, noise):
    losses = NOISES[noise](rng.normal(size=1050))
    losses[1000:] += 5 * spread(losses)
    assert alarms(losses)[0] >= 1000


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("options", [{}, {"probability": 0.99}])
def test_a_non_finite_loss_is_an_alarm_at_once_and_leaves_no_trace(rng, bad, options):
    detector = fs.DivergenceDetector(**options)
    assert detector.step(bad) is True
    assert detector.extend([*np.linspace(2, 1, 300), bad, bad, 1.0]) == [300]


@pytest.mark.parametrize(
    "spike",
    [np.full(1, 1e9), np.full(10, 1e3), 1e3 * 0.9 ** np.arange(200), np.linspace(50, 0, 35)],
    ids=["one", "ten", "decaying", "falling"],
)
def test_a_spike_that_passes_is_no_alarm(rng, spike):
    losses = rng.normal(size=1000)
    losses[500 : 500 + len(spike)] += spike
    assert alarms(losses) == []


@pytest.mark.parametrize(
    ("losses", "within"),
    [
        (4.0 ** np.arange(100), 25),
        ([1.0] + [1000.0] * 99, 25),
        (1.02 ** np.arange(500), 200),
        (np.linspace(1, 3, 5000) + np.random.default_rng(0).normal(0, 0.05, 5000), 2500),
    ],
    ids=["explosion", "jump at once", "slow growth", "creep"],
)
def test_rises_with_no_quiet_past_are_caught(losses, within):
    assert alarms(losses)[0] < within


@pytest.mark.parametrize("start", [2, 3, 5, 7])
def test_a_noisy_jump_in_the_first_steps_is_caught(rng, start):
    assert alarms(rng.normal(2, 0.1, 100) + 4 * (np.arange(100) >= start))


def test_rounding_errors_after_convergence_are_no_alarm():
    assert alarms([*(1 + 0.5 ** np.arange(300)), *[1 + 1e-7] * 100]) == []


def test_the_alarm_lasts_until_the_loss_is_back_or_a_reset():
    detector = fs.DivergenceDetector()
    detector.extend([2.0] * 100 + [6.0] * 500)
    assert detector.step(6.0)
    twin = copy.copy(detector)
    assert [detector.step(2.0) for _ in range(3)] == [True, True, False]
    twin.reset()
    assert not twin.step(6.0)


@given(st.integers(0, 2**32), st.integers(-400, 400), st.integers(-(2**40), 2**40))
def test_offset_scale_and_sign_change_nothing(seed, exponent, offset):
    rng = np.random.default_rng(seed)
    losses = rng.integers(100, size=600) + 0.125 + np.repeat([300, 0, 900, 0, 200, 0], 100)
    assert alarms((losses + offset) * 2.0**exponent) == alarms(losses) != []


def test_the_plain_rule_is_the_trend_test(rng):
    losses, window = rng.normal(size=3000), 50
    detector = fs.DivergenceDetector(probability=0.99, window=window)
    expected = [False] * (window - 1)
    for part in np.lib.stride_tricks.sliding_window_view(losses, window):
        line = stats.linregress(np.arange(window), part)
        expected.append(line.slope / line.stderr > stats.norm.ppf(0.99))
    assert [detector.step(loss) for loss in losses] == expected
    assert any(expected)


@pytest.mark.parametrize("options", [{}, {"probability": 0.9}, {"window": 8, "patience": 60}])
def test_saving_at_every_step_changes_nothing(rng, options):
    losses = rng.normal(size=400) + np.repeat([5, 0, 0, 30, 0, 0, 0, 9], 50)
    whole, resumed = fs.DivergenceDetector(**options), fs.DivergenceDetector(**options)
    for loss in losses:
        state = pickle.loads(pickle.dumps(resumed)).state_dict()
        resumed = fs.DivergenceDetector(window=state["window"])
        resumed.load_state_dict(state)
        assert resumed.step(loss) == whole.step(loss)
        np.testing.assert_equal(resumed.state_dict(), whole.state_dict())


@pytest.mark.parametrize(
    "options", [{"window": 3}, {"patience": 2}, {"spreads": 0}, {"probability": 1.0}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fs.DivergenceDetector(**options)


def test_bad_losses_are_refused():
    detector = fs.DivergenceDetector()
    with pytest.raises(TypeError, match="loss must be a real number"):
        detector.step("1.0")
    with pytest.raises(ValueError, match="losses must have shape"):
        detector.extend(np.ones((2, 2)))
