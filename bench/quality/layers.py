"""Layers in JAX. A layer takes its weights by name from a `Weights`, which makes them at first."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np


class Weights:
    def __init__(self, arrays, rng=None):
        self.arrays, self._rng = arrays, rng

    def __call__(self, name, shape, deviation=0.0, mean=0.0):
        if name not in self.arrays:
            self.arrays[name] = self._rng.normal(mean, deviation, shape).astype(np.float32)
        return jnp.asarray(self.arrays[name])


def dense(w, name, x, width, gain=1.0):
    matrix = w(f"{name}.weight", (width, x.shape[-1]), gain * x.shape[-1] ** -0.5)
    rows = x.reshape(-1, x.shape[-1]) @ matrix.T + w(f"{name}.bias", (width,))
    return rows.reshape(*x.shape[:-1], width)


def perceptron(w, name, x, widths, activation=jax.nn.relu):
    for index, width in enumerate(widths[:-1]):
        x = activation(dense(w, f"{name}{index}", x, width))
    return dense(w, name, x, widths[-1])


def norm(w, name, x, axes=-1):
    centred = x - x.mean(axes, keepdims=True)
    scaled = centred * jax.lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-5)
    return scaled * w(f"{name}.weight", x.shape[-1:], mean=1.0) + w(f"{name}.bias", x.shape[-1:])


def convolution(w, name, x, width, size, stride):
    """As a product of matrices, which is several times as fast on small pictures."""
    end = x.shape[1] - size + 1
    corners = itertools.product(range(size), repeat=2)
    patches = [x[:, i : i + end : stride, j : j + end : stride] for i, j in corners]
    return dense(w, name, jnp.concatenate(patches, -1), width, gain=1.4)


def attention(w, name, x, heads, causal):
    batch, length, width = x.shape
    query, key, value = (
        dense(w, f"{name}.self.{part}", x, width).reshape(batch, length, heads, -1).swapaxes(1, 2)
        for part in ("query", "key", "value")
    )
    scores = query @ key.swapaxes(2, 3) * (width // heads) ** -0.5
    if causal:
        scores = jnp.where(np.tri(length, dtype=bool), scores, -1e30)
    mixed = (jax.nn.softmax(scores) @ value).swapaxes(1, 2).reshape(x.shape)
    return dense(w, f"{name}.output.dense", mixed, width)


def pre_norm_block(w, name, x):
    x += attention(w, name, norm(w, f"{name}.first", x), heads=2, causal=True)
    inner = norm(w, f"{name}.second", x)
    return x + perceptron(w, f"{name}.mlp", inner, (2 * x.shape[-1], x.shape[-1]), jax.nn.gelu)


def post_norm_block(w, name, x, inner, causal):
    """With the names that BERT's weights have."""
    x += attention(w, f"{name}.attention", x, heads=2, causal=causal)
    x = norm(w, f"{name}.attention.output.LayerNorm", x)
    hidden = jax.nn.gelu(dense(w, f"{name}.intermediate.dense", x, inner))
    x += dense(w, f"{name}.output.dense", hidden, x.shape[-1])
    return norm(w, f"{name}.output.LayerNorm", x)


def gru(w, x, width):
    """The states after each position of `x`, which has time as its first axis."""
    recurrent = w("gru.recurrent", (width, 3 * width), width**-0.5)

    def step(state, given):
        (a, b, c), (d, e, f) = jnp.split(given, 3, -1), jnp.split(state @ recurrent, 3, -1)
        state += jax.nn.sigmoid(a + d) * (jnp.tanh(c + jax.nn.sigmoid(b + e) * f) - state)
        return state, state

    return jax.lax.scan(step, jnp.zeros((x.shape[1], width)), dense(w, "gru", x, 3 * width))[1]


def lstm(w, x, width):
    """The last state."""
    recurrent = w("lstm.recurrent", (width, 4 * width), width**-0.5)

    def step(carried, given):
        state, cell = carried
        keep, write, read, new = jnp.split(given + state @ recurrent, 4, -1)
        cell = jax.nn.sigmoid(keep + 1) * cell + jax.nn.sigmoid(write) * jnp.tanh(new)
        return (jax.nn.sigmoid(read) * jnp.tanh(cell), cell), None

    zeros = jnp.zeros((x.shape[1], width))
    return jax.lax.scan(step, (zeros, zeros), dense(w, "lstm", x, 4 * width))[0][0]


def cross_entropy(logits, labels):
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1).mean()
