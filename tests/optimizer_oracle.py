"""The optimizers and averages as their equations read, in float64 NumPy."""

import ml_dtypes
import numpy as np

import fastslope as fs
from fastslope import ops

BFLOAT16 = ml_dtypes.bfloat16
HALVES = [np.float16, BFLOAT16]


class Lion(fs.Optimizer):
    decoupled = True

    def rule(w, g, m, *, lr=1e-4, betas=(0.9, 0.99)):
        b1, b2 = betas
        return w - lr * ops.sign(b1 * m + (1 - b1) * g), b2 * m + (1 - b2) * g


def sgd(state, g, t, momentum=0.0, nesterov=False):
    state["m"] = momentum * state["m"] + g
    return g + momentum * state["m"] if nesterov else state["m"]


def adagrad(state, g, t, eps=1e-10):
    state["r"] = state["r"] + g**2
    return g / (np.sqrt(state["r"]) + eps)


def rmsprop(state, g, t, rho=0.99, eps=1e-8, bias_correction=False):
    state["r"] = rho * state["r"] + (1 - rho) * g**2
    return g / (np.sqrt(state["r"] / (1 - rho**t * bias_correction)) + eps)


def adam(state, g, t, betas=(0.9, 0.999), eps=1e-8):
    b1, b2 = betas
    state["m"] = b1 * state["m"] + (1 - b1) * g
    state["r"] = b2 * state["r"] + (1 - b2) * g**2
    return state["m"] / (1 - b1**t) / (np.sqrt(state["r"] / (1 - b2**t)) + eps)


def lion(state, g, t):
    direction = np.sign(0.9 * state["m"] + 0.1 * g)
    state["m"] = 0.99 * state["m"] + 0.01 * g
    return direction


DIRECTIONS = {
    fs.SGD: sgd,
    fs.AdaGrad: adagrad,
    fs.RMSProp: rmsprop,
    fs.Adam: adam,
    fs.AdamW: adam,
    Lion: lion,
}


def iterates(kind, w, grads, lr, weight_decay=0.0, clip_norm=None, grad_scale=1.0, **options):
    """The weights after each step."""
    w, state, result = w.astype(np.float64), {"m": 0.0, "r": 0.0}, []
    for t, g in enumerate(grads, 1):
        g = g.astype(np.float64) * grad_scale
        if clip_norm is not None:
            g = g * min(1, clip_norm / (np.linalg.norm(g) + 1e-6))
        if kind in (fs.AdamW, Lion):
            w = w * (1 - lr * weight_decay)
        else:
            g = g + weight_decay * w
        w = w - lr * DIRECTIONS[kind](state, g, t, **options)
        result.append(w)
    return np.array(result)


def average(values, decay=None, bias_correction=True, warmup=0, start=0, every=1, window=None):
    taken = np.array(values, np.float64)[warmup + start + every - 1 :: every][-(window or 0) :]
    weights = (1.0 if decay is None else decay) ** np.arange(len(taken))[::-1]
    if not bias_correction:
        weights[1:] *= 1 - decay
    return np.tensordot(weights, taken, 1) / weights.sum()


def assert_close(actual, expected, dtype):
    """Relative to the largest value: a weight that passes near zero keeps its earlier error."""
    tolerance = 1e-11 if dtype == np.float64 else 2e-5
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_state(a, b):
    np.testing.assert_equal(a.state_dict(), b if isinstance(b, dict) else b.state_dict())
