import itertools
import pickle

import numpy as np
import pytest

import fastslope as fs
from fastslope._core import swaps
from tests import optimizer_oracle as oracle
from tests.interrupts import interrupted_at
from tests.optimizer_oracle import BFLOAT16, HALVES, assert_close, assert_same_state

CASES = [
    (fs.EMA, {"decay": 0.98}),
    (fs.EMA, {"decay": 0.98, "bias_correction": False}),
    (fs.EMA, {"decay": 0.0}),
    (fs.Polyak, {}),
    (fs.Polyak, {"warmup": 7}),
    (fs.SWA, {"start": 3, "every": 2}),
    (fs.SWA, {"every": 2, "decay": 0.95}),
    (fs.SWA, {"start": 1, "every": 3, "window": 5}),
    (fs.SWA, {"window": 5, "decay": 0.5}),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_matches_the_definition_at_every_step_alone_or_fused(device, rng, kind, options, dtype):
    weights, alone, fused = device.put(np.ones(35), dtype), kind(**options), kind(**options)
    optimizer, seen = fs.SGD(weights, lr=0.1, average=fused), []
    for grad in rng.normal(size=(140, 35)):
        optimizer.step(device.put(grad, dtype))
        alone.update(weights)
        seen.append(device.get(weights))
        if alone.count:
            assert_close(device.get(alone.value), oracle.average(seen, **options), dtype)
    assert alone.updates == 140 and alone.count >= 5 and alone.value.dtype == dtype
    assert_same_state(alone, fused)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_fused_average_is_of_the_rounded_weights(device, dtype):
    weights, alone, fused = device.put(np.ones(50), dtype), fs.EMA(0.9), fs.EMA(0.9)
    optimizer = fs.SGD(weights, lr=1e-3, average=fused)
    for _ in range(5):
        optimizer.step(device.put(np.ones(50), dtype))
        alone.update(weights)
    assert_same_state(alone, fused)


def test_half_precision_does_not_stall(device):
    average, twos = fs.EMA(0.9999, bias_correction=False), device.put([2, 2], BFLOAT16)
    average.update(device.put([1, 1], BFLOAT16))
    for _ in range(10_000):
        average.update(twos)
    assert device.get(average.value) == pytest.approx(2 - 0.9999**10_000, rel=1e-6)


def test_a_constant_averages_to_itself(device):
    average = fs.EMA(0.99999)
    for _ in range(10):
        average.update(device.put([5], np.float32))
        assert device.get(average.value) == 5


def test_a_change_below_the_rounding_of_a_plain_average_counts():
    """A plain float32 average would add 1e-8 to 1 at each update, and never move."""
    average, higher = fs.EMA(0.99999, bias_correction=False), np.float32([1.001])
    average.update(np.float32([1]))
    for _ in range(100_000):
        average.update(higher)
    assert average.value[0] == pytest.approx(1.001 - 0.001 / np.e, abs=1e-6)


@pytest.mark.slow
def test_polyak_over_1e8_updates():
    average, weight, total = fs.Polyak(), np.zeros(1, np.float32), 0.0
    for block in range(100):
        values = np.linspace(1 + block / 100, 1 + (block + 1) / 100, 10**6, dtype=np.float32)
        total += values.sum(dtype=np.float64)
        for weight[0] in values.tolist():
            average.update(weight)
    assert average.value[0] == pytest.approx(total / 1e8, rel=1e-6)


def test_an_integer_array_is_refused_by_name(device):
    average = fs.EMA(0.9)
    with pytest.raises(TypeError, match=r"weights\['batches'\] must be .* got int64"):
        average.update({"w": device.put([1.0]), "batches": device.put([1], np.int64)})
    assert average.updates == 0


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
def test_swapped_puts_the_weights_back_after_an_error(device, dtype):
    weights = {"a": device.put([[0, 4]], dtype), "b": device.put(np.arange(6), dtype)[::2]}
    average = fs.Polyak()
    average.update({name: device.put(np.full(a.shape, 2), dtype) for name, a in weights.items()})
    average.update(weights)
    with pytest.raises(ZeroDivisionError), average.swapped(weights):
        inside = [device.get(array).tolist() for array in weights.values()]
        raise ZeroDivisionError
    assert inside == [[[1, 3]], [1, 2, 3]]
    assert [device.get(array).tolist() for array in weights.values()] == [[[0, 4]], [0, 2, 4]]


def test_nothing_moves_while_swapped():
    weights, average = np.ones(2), fs.EMA(0.5)
    optimizer = fs.SGD(weights, average=average)
    optimizer.step(np.ones(2))
    with average.swapped(weights):
        for refused in (
            lambda: optimizer.step(np.ones(2)),
            lambda: average.update(weights),
            average.swapped(weights).__enter__,
        ):
            with pytest.raises(RuntimeError, match="swapped"):
                refused()
    assert optimizer.step(np.ones(2))


def test_before_the_first_snapshot_there_is_no_value_to_swap():
    weights, average = np.ones(2), fs.SWA(start=5)
    average.update(weights * 3)
    with pytest.raises(RuntimeError, match="no value yet"):
        _ = average.value
    with average.swapped(weights):
        assert weights.tolist() == [1, 1]


def test_a_fused_average_has_one_owner():
    weights, average = np.ones(2), fs.Polyak()
    average.update(weights * 3)
    fs.SGD(weights, average=average).step(np.zeros(2))
    assert average.value.tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="count twice"):
        average.update(weights)
    with pytest.raises(ValueError, match="another optimizer"):
        fs.SGD(np.ones(2), average=average)


def test_other_weights_are_refused():
    average = fs.Polyak()
    average.update(np.ones(2))
    for refused in (average.update, lambda w: average.swapped(w).__enter__()):
        with pytest.raises(ValueError, match="shape"):
            refused(np.ones(3))
    with pytest.raises(ValueError, match="shape"):
        fs.SGD(np.ones(3), average=average)
    average.update(np.zeros(2))
    assert average.value.tolist() == [0.5, 0.5]


def test_a_window_forgets_a_nan():
    average = fs.SWA(window=2)
    for value in (np.nan, 1.0, 2.0):
        average.update(np.array([value]))
    assert average.value == 1.5


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        (fs.EMA, {"decay": 1.0}),
        (fs.Polyak, {"warmup": -1}),
        (fs.SWA, {"every": 0}),
        (fs.SWA, {"window": 10**12}),
        (fs.SWA, {"decay": 1.5}),
    ],
)
def test_a_bad_option_is_named(kind, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        kind(**option)


@pytest.mark.parametrize("fused", [True, False])
def test_state_and_rollbacks_see_through_a_swap(device, fused):
    weights, average = device.put([1.0, 1.0]), fs.Polyak()
    optimizer = fs.SGD(weights, lr=1, average=average if fused else None)
    pilot = fs.Autopilot(optimizer, monitor="validation", restarts=0)
    for _ in range(3):
        optimizer.step(device.put([1.0, 1.0]))
        if not fused:
            average.update(weights)
    with average.swapped(weights):
        assert device.get(weights).tolist() == [-1, -1]
        assert optimizer.state_dict()["weights"][0].tolist() == [-2, -2]
        pilot.validate(1.0)
        with pytest.raises(RuntimeError, match="hold an average"):
            pickle.dumps(optimizer)
    optimizer.step(device.put([np.nan, np.nan]))
    with average.swapped(weights):
        assert pilot.validate(np.nan).kind == "rollback"
    assert device.get(weights).tolist() == [-2, -2]


@pytest.mark.parametrize("kind", [lambda: fs.EMA(0.9), fs.Polyak, lambda: fs.SWA(window=3)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_infinity_stays_one(device, kind, dtype):
    average = kind()
    for _ in range(130):
        average.update(device.put([0, -np.inf, np.inf], dtype))
    average.update(device.put([0, -np.inf, 1], dtype))
    assert device.get(average.value).tolist() == [0, -np.inf, np.inf]


@pytest.mark.parametrize("corrected", [True, False])
def test_the_decay_may_change_at_every_step(device, rng, corrected):
    average, total, mass = fs.EMA(0.5, bias_correction=corrected), 0.0, 0.0
    for step, value in enumerate(rng.normal(size=(150, 3)).astype(np.float32)):
        average.decay = decay = (1 + step) / (10 + step)
        decay *= corrected or step > 0
        total, mass = decay * total + (1 - decay) * value.astype(float), decay * mass + 1 - decay
        average.update(device.put(value))
        assert_close(device.get(average.value), total / mass, np.float32)
        if step == 100:
            average = pickle.loads(pickle.dumps(average))
    with pytest.raises(ValueError, match="decay"):
        average.decay = 1


def test_any_optimizer_of_swapped_weights_refuses_to_step():
    flat, views = fs.flatten({"a": np.ones(2), "b": np.ones(2)})
    optimizer, other, average = fs.SGD(flat, 1.0), fs.SGD(np.ones(4)), fs.Polyak()
    for _ in range(3):
        optimizer.step(np.ones(4))
        average.update(views)
    with average.swapped(views):
        with pytest.raises(RuntimeError, match="swapped"):
            optimizer.step(np.ones(4))
        assert other.step(np.ones(4))
        assert optimizer.state_dict()["weights"][0].tolist() == [-2] * 4
        with swaps.true_weights():
            flat += 10
        assert flat.tolist() == [-1] * 4
    assert flat.tolist() == [8] * 4


def test_averages_swap_within_each_other():
    weights, outer, inner = np.zeros(1), fs.Polyak(), fs.Polyak()
    outer.update(weights + 1)
    inner.update(weights + 2)
    with outer.swapped(weights):
        with inner.swapped(weights):
            assert fs.SGD(weights).state_dict()["weights"][0] == 0 and weights == 2
        assert weights == 1
    assert weights == 0


def test_ctrl_c_at_any_line_leaves_no_average_in_the_weights():
    weights = [np.ones(2), np.ones(3)]
    optimizer = fs.SGD(weights, 1.0, average=fs.Polyak())
    for _ in range(3):
        optimizer.step([np.ones(2), np.ones(3)])

    def evaluate():
        with optimizer.average.swapped():
            assert np.concatenate(weights).tolist() == [-1] * 5

    evaluate()
    for line in itertools.count():
        interrupted = interrupted_at(line, evaluate)
        assert np.concatenate(weights).tolist() == [-2] * 5 and not swaps.active
        if not interrupted:
            break
    assert line > 100
