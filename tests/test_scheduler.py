import copy
import functools
import itertools
import logging
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastslope as fs
from fastslope._control.plateau import least_favourable
from fastslope._stats import line
from tests import oracle
from tests.samples import hostile


def events(device, losses, **options):
    return fs.PlateauScheduler(1.0, device=device, **options).extend(device.put(losses, float))


def steps(found):
    return [event.step for event in found]


def expected_steps(losses, patience, warmup=0, min_improvement=0.0):
    """The documented rule, on whole-series fits."""

    def stalled(window, discard):
        kept = window[np.isfinite(window) & (window <= oracle.quantile(window, 1 - discard))]
        least = min_improvement * abs(kept.mean()) / patience
        return fs.fit(window, quantile_discard=discard).probability_slope_below(-least) < 0.51

    found, end = [], warmup + patience
    while end <= len(losses) and len(found) < 4:
        if all(stalled(losses[end - patience : end], discard) for discard in (0, 0.1)):
            found.append(end)
            end += patience
        else:
            end += max(patience // 200, 1)
    return found


@pytest.mark.parametrize(
    "options",
    [
        {"patience": 30},
        {"patience": 450, "warmup": 77},
        {"patience": 100, "min_improvement": 0.1},
    ],
)
def test_follows_the_rule(device, rng, options):
    losses = 1 + 5 * np.exp(-np.arange(3500) / 200) + 0.05 * rng.standard_t(2, 3500)
    losses[::41] = np.nan
    found = events(device, losses, **options)
    assert steps(found) == expected_steps(losses, **options) != []
    first = found[0]
    oracle.assert_trend(
        first.trend, oracle.fit(losses[first.step - options["patience"] : first.step])
    )
    mirrored = events(device, -losses, mode="max", **options)
    assert steps(mirrored) == steps(found)
    assert mirrored[0].trend.slope == -first.trend.slope


@pytest.mark.parametrize("patience", [40, 190, 700])
@pytest.mark.parametrize("improvement", [0, 0.02])
@pytest.mark.parametrize("step", [1e-9, 0.05])
def test_follows_the_rule_where_spikes_leave_it_to_the_trimmed_fit(
    rng, patience, improvement, step
):
    t = np.arange(9 * patience) / patience
    losses = np.round((1 + 3 * np.exp(-t) + 0.02 * rng.normal(size=len(t))) / step) * step
    losses[rng.random(len(t)) < 0.04] = 1e3
    options = {"patience": patience, "min_improvement": improvement}
    found = steps(fs.PlateauScheduler(1.0, **options).extend(losses))
    assert found == expected_steps(losses, **options) != []


@given(st.lists(st.floats(-1, 1), min_size=11, max_size=12), st.floats(0, 9), st.integers(0, 2))
def test_no_fit_to_fewer_points_is_worse_than_the_bound(noise, fall, gone):
    points = [line.point(x, y - fall * x) for x, y in enumerate(noise)]
    whole, fewest = functools.reduce(line.merge, points), len(points) - gone
    worst = least_favourable(whole, fewest, whole.centre)
    for kept in itertools.combinations(points, fewest):
        part = functools.reduce(line.merge, kept)
        assert part.slope + part.correction <= worst.slope + 1e-12
        assert abs(line.mean(part)) <= line.mean(worst) + 1e-12
        assert part.spread >= worst.spread - 1e-12


@given(
    st.lists(st.one_of(st.lists(hostile, max_size=20), st.sampled_from(["reset", "pickle"]))),
    st.integers(3, 12),
)
def test_hostile_values_under_mixed_operations(device, operations, patience):
    scheduler = fs.PlateauScheduler(1.0, patience=patience, min_lr=0, device=device)
    window, seen = [], 0
    for operation in operations:
        if operation == "reset":
            scheduler.reset()
            window = []
        elif operation == "pickle":
            scheduler = pickle.loads(pickle.dumps(scheduler))
        else:
            expected = []
            for loss in operation:
                window, seen = [*window, loss][-patience:], seen + 1
                fits = (oracle.fit(window, discard) for discard in (0, 0.1))
                if len(window) == patience and all(fit.p_decreasing < 0.51 for fit in fits):
                    expected.append(seen)
                    window = []
            assert steps(scheduler.extend(device.put(operation, float))) == expected


@pytest.mark.slow
def test_memory_is_flat_over_1e8_steps(rng):
    scheduler, detector = fs.PlateauScheduler(1.0), fs.DivergenceDetector()
    noise, blocks = rng.normal(size=1_000_000), []
    for million in range(100):
        losses = noise - 0.01 * (np.arange(len(noise)) + million * len(noise))
        assert scheduler.extend(losses) == detector.extend(losses) == []
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[5] < 1000


@pytest.mark.parametrize("level", [-1, 1, 0, np.nan, np.inf, -np.inf])
def test_a_constant_drops_three_times_and_stops(device, level):
    found = events(device, [level] * 300, patience=50)
    assert [(event.kind, event.step) for event in found] == [
        ("drop", 50), ("drop", 100), ("drop", 150), ("stop", 200),
    ]  # fmt: skip
    assert [event.lr for event in found] == pytest.approx([0.1, 0.01, 0.001, 0.001])


def test_a_lucky_value(device, rng):
    losses = 5 - 0.002 * np.arange(1000) + 0.05 * rng.normal(size=1000)
    losses[100] = 3
    assert events(device, losses, patience=300) == []


def test_min_improvement(device):
    losses = 1 + 1 / np.arange(1, 301)
    assert events(device, losses, patience=100, min_improvement=0.02)
    assert not events(device, losses, patience=100)


@pytest.mark.parametrize("width", [1, 15])
def test_a_spike(device, rng, width):
    losses = 5 - 0.002 * np.arange(1000) + 0.05 * rng.normal(size=1000)
    losses[500 : 500 + width] *= np.geomspace(1000, 1.5, width)
    assert events(device, losses, patience=300) == []
    assert events(device, losses, patience=300, quantile_discard=0)


def test_drops_are_a_window_apart(device, rng):
    found = steps(events(device, rng.normal(size=3000), patience=100, min_lr=0))
    assert len(found) > 10
    assert np.diff([0, *found]).min() >= 100


@pytest.mark.parametrize("patience", [20, 410])
def test_saved_and_loaded_at_every_step(device, rng, patience):
    losses = rng.normal(size=7 * patience)
    options = {"patience": patience, "warmup": 9, "device": device}
    straight = fs.PlateauScheduler(1.0, **options).extend(device.put(losses))
    scheduler, found = fs.PlateauScheduler(1.0, **options), []
    for loss in losses[: straight[-1].step + 5]:
        found += filter(None, [scheduler.step(loss), *scheduler.poll()])
        state, scheduler = scheduler.state_dict(), fs.PlateauScheduler(7.0, **options)
        scheduler.load_state_dict(state)
    assert found == straight
    assert scheduler.done
    assert scheduler.extend(device.put(losses)) == []
    assert float(scheduler.lr) == found[-1].lr


def test_offset_and_scale_change_no_decision(device, rng):
    losses = np.exp(-np.arange(2000) / 100) + 0.01 * rng.normal(size=2000)
    found = steps(events(device, losses, patience=100))
    for changed in (losses - 1e6, losses * 1e-200, losses * 1e200):
        assert steps(events(device, changed, patience=100)) == found


def test_reading_setting_and_reset(device):
    scheduler = fs.PlateauScheduler(1.0, patience=10, device=device)
    scheduler.extend(device.put([9, 7, 5, 3, 3, 3, 3]))
    assert scheduler.steps_without_decrease == 4
    scheduler.lr = 0.5
    scheduler.reset()
    assert scheduler.steps_without_decrease == 0
    (event,) = scheduler.extend(device.put([1] * 12))
    assert (event.step, event.lr, float(scheduler.lr)) == (17, 0.05, 0.05)
    assert device.get(scheduler.rate) == [0.05]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_copies_are_independent(device, clone):
    scheduler = fs.PlateauScheduler(1.0, patience=5, device=device)
    scheduler.extend(device.put([1] * 3))
    assert steps(clone(scheduler).extend(device.put([1] * 3))) == [5]
    assert float(scheduler.lr) == 1


@pytest.mark.parametrize(
    "scalar",
    [
        int,
        np.float32,
        np.float16,
        np.array,
        lambda loss: pytest.importorskip("torch").tensor(loss, requires_grad=True),
        lambda loss: pytest.importorskip("jax.numpy").bfloat16(loss),
    ],
)
def test_scalars_and_logging(scalar, caplog):
    scheduler = fs.PlateauScheduler(1.0, patience=3)
    with caplog.at_level(logging.INFO, "fastslope"):
        *_, event = (scheduler.step(scalar(loss)) for loss in (1.0, 2.0, 3.0))
    assert (event.kind, event.trend.slope) == ("drop", 1)
    assert event.reason in caplog.text


def test_all_reduce_averages_the_ranks():
    scheduler = fs.PlateauScheduler(1.0, patience=3, all_reduce=lambda ours: ours + 1)
    assert scheduler.extend([1, 3, 5])[0].trend.slope == 1


@pytest.mark.parametrize(
    "bad",
    [
        {"lr": 0}, {"lr": np.nan}, {"patience": 2}, {"patience": 10.0}, {"patience": 10**12},
        {"factor": 1}, {"min_lr": 2}, {"probability": 1}, {"quantile_discard": 1},
        {"min_improvement": -1}, {"warmup": -1}, {"mode": "up"}, {"all_reduce": 3},
    ],
)  # fmt: skip
def test_bad_options(bad):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))} must"):
        fs.PlateauScheduler(**{"lr": 1.0, **bad})


@pytest.mark.parametrize("loss", ["1.0", None, 1j, [1.0], np.ones(2)])
def test_a_bad_loss_changes_nothing(loss):
    scheduler = fs.PlateauScheduler(1.0)
    with pytest.raises((TypeError, ValueError), match=r"^loss must"):
        scheduler.step(loss)
    assert scheduler.state_dict()["steps"] == 0
