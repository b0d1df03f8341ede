"""What each method is for."""

import numpy as np
import pytest

import fastslope as fs
from tests.optimizer_oracle import BFLOAT16, assert_close


def test_adam_without_momentum_is_corrected_rmsprop(rng):
    a, b = np.ones((2, 10))
    adam = fs.Adam(a, 0.01, betas=(0.0, 0.99))
    rmsprop = fs.RMSProp(b, 0.01, bias_correction=True)
    for grad in rng.normal(size=(300, 10)):
        adam.step(grad)
        rmsprop.step(grad)
    assert_close(a, b, np.float64)


def test_adagrad_slows_as_the_root_of_time():
    weights = np.zeros(1)
    optimizer = fs.AdaGrad(weights, lr=1.0)
    for t in range(1, 1000):
        before = weights[0]
        optimizer.step(np.array([7.0]))
        assert before - weights[0] == pytest.approx(t**-0.5)


def test_svrg_converges_linearly_where_sgd_stalls(rng):
    x = rng.normal(size=(200, 5))
    y = rng.random(200) < 1 / (1 + np.exp(-x.sum(1)))

    def gradient(w, rows=slice(None)):
        return x[rows].T @ (1 / (1 + np.exp(-x[rows] @ w)) - y[rows]) / len(y[rows]) + 0.05 * w

    reduced, plain = np.zeros((2, 5))
    svrg, sgd, errors = fs.SVRG(reduced, lr=0.1), fs.SGD(plain, lr=0.1), []
    for _ in range(24):
        svrg.anchor(gradient(reduced))
        for rows in rng.integers(200, size=(200, 1)):
            svrg.step(gradient(reduced, rows), gradient(svrg.anchor_weights, rows))
            sgd.step(gradient(plain, rows))
        errors.append(np.linalg.norm(gradient(reduced)))
    assert (np.diff(np.log10(errors[::4])) < -1).all()
    assert errors[-1] < 1e-9 and np.linalg.norm(gradient(plain)) > 1e-2


def test_polyak_averaging_ends_closer_than_the_last_iterate(rng):
    weights = np.full(20, 5.0)
    optimizer = fs.SGD(weights, lr=0.2, average=fs.Polyak(warmup=100))
    for noise in rng.normal(size=(3000, 20)):
        optimizer.step(weights + noise)
    assert np.linalg.norm(optimizer.average.value) < np.linalg.norm(weights) / 10


def digits_loss(dtype, state_dtype):
    """The final training loss of a two-layer network, averaged over three seeds."""
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    x, targets, losses = (x / 16).astype(np.float32), np.eye(10, dtype=np.float32)[y], []

    def forward(inputs):
        first, second = (w.astype(np.float32) for w in weights)
        hidden = np.tanh(inputs @ first)
        odds = np.exp(hidden @ second)
        return hidden, second, odds / odds.sum(1, keepdims=True)

    for seed in range(3):
        rng = np.random.default_rng(seed)
        weights = [(rng.normal(size=shape) / 8).astype(dtype) for shape in ((64, 64), (64, 10))]
        optimizer = fs.AdamW(weights, state_dtype=state_dtype, seed=seed)
        for step, rows in enumerate(rng.integers(len(x), size=(1500, 32))):
            hidden, second, probabilities = forward(x[rows])
            error = (probabilities - targets[rows]) / 32
            grads = x[rows].T @ (error @ second.T * (1 - hidden**2)), hidden.T @ error
            optimizer.lr = 1e-3 * (1 - step / 1500)
            optimizer.step([grad.astype(dtype) for grad in grads])
        losses.append(-np.log(forward(x)[2][np.arange(len(y)), y]).mean())
    return np.mean(losses)


def test_half_precision_trains_to_within_one_percent_of_float32():
    full = digits_loss(np.float32, None)
    assert full < 0.2
    for dtypes in ((np.float32, "bfloat16"), (BFLOAT16, "bfloat16"), (np.float16, None)):
        assert digits_loss(*dtypes) == pytest.approx(full, rel=0.01), dtypes
