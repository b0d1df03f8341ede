"""Optimizers as arguments of a user's `njit` functions."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError

import fastslope as fs
from fastslope._optim.cpu import compiled
from tests.optimizer_oracle import assert_same_state


@numba.njit
def train(optimizer, grads):
    taken = 0
    for index in range(len(grads)):
        taken += optimizer.step(grads[index])
        optimizer.lr *= 0.9
    return taken


@numba.njit
def step(optimizer, grad):
    optimizer.step(grad)
    return optimizer.lr


@numba.njit
def set_rate(optimizer, rate):
    optimizer.lr = rate


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("through_python", [False, True])
def test_compiled_steps_are_pythons_and_share_their_state(rng, monkeypatch, order, through_python):
    monkeypatch.setattr(compiled, "_THROUGH_PYTHON_FROM", 0 if through_python else 100)
    start, grads = rng.normal(size=(3, 4)), rng.normal(size=(9, 3, 4))
    grads[2, 0, 0] = np.nan
    ours, plain = (
        fs.AdamW(start.copy(order), 0.1, clip_norm=1.0, skip_nonfinite=True, average=fs.EMA(0.9))
        for _ in range(2)
    )
    for _ in range(2):
        assert train(ours, grads) == 8
        train.py_func(plain, grads)
        for optimizer in (ours, plain):
            optimizer.step(grads[0])
            optimizer.configure(eps=0.1)
        assert_same_state(ours, plain)
    assert ours.skipped_steps == 2 and ours.lr == pytest.approx(0.1 * 0.9**18)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_rate_array_is_followed_until_a_number_is_set(dtype):
    weights, rate = np.zeros((3, 4)), np.ones(1, dtype)
    optimizer, ones = fs.SGD(weights, rate), np.ones((1, 3, 4))
    rate[0] = 2
    assert step(optimizer, ones[0]) == 2
    train(optimizer, ones)
    rate[0] = 100
    optimizer.step(ones[0])
    assert (weights == -5.8).all() and optimizer.lr == 1.8


def test_strided_and_scalar_gradients():
    table, scalar = np.zeros((3, 4)), np.zeros((), np.float32)
    step(fs.SGD(table, 1.0), np.arange(24.0).reshape(3, 8)[:, ::2])
    step(fs.SGD(scalar, 1.0), np.ones((), np.float32))
    assert table.ravel().tolist() == list(range(0, -24, -2)) and scalar == -1


def test_what_does_not_fit_is_refused():
    weights, average = np.zeros((3, 4)), fs.Polyak()
    optimizer = fs.SGD(weights)
    for target, grad, error, message in [
        (optimizer, np.ones((4, 3)), ValueError, "shape of the weights"),
        (optimizer, weights, ValueError, "overlaps"),
        (optimizer, np.ones((3, 4), np.float32), TypingError, "2-d array of float64"),
        (
            fs.SGD([weights]),
            weights,
            (TypeError, TypingError),
            "one float32 or float64 NumPy array",
        ),
        (fs.SVRG(weights), weights, (TypeError, TypingError), "overrides step"),
    ]:
        with pytest.raises(error, match=message):
            step(target, grad)
    with average.swapped(weights), pytest.raises(RuntimeError, match="swapped"):
        step(optimizer, np.ones((3, 4)))
    with pytest.raises(ValueError, match="lr must be"):
        set_rate(optimizer, -1)
    assert optimizer.steps == 0 and not weights.any()
