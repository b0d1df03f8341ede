"""Streams of losses for the monitors."""

import numpy as np

NAMES = ["noisy", "noisy falling", "falling", "rising", "tied", "spiky falling"]


def stream(name, size):
    noise, t = np.random.default_rng(1).normal(size=size), np.arange(size)
    return {
        "noisy": 2 + 0.1 * noise,
        "noisy falling": 2 - t / size + 0.01 * noise,
        "falling": 2 - t / size,
        "rising": 2 + t / size,
        "tied": 2 + np.round(noise),
        # Each spike fools the plain fit, so the trimmed one has to decide.
        "spiky falling": 2 - t / size + 0.01 * noise + 1e3 * (np.abs(noise) > 3),
        "spiky steep": 2 - t + 0.01 * noise + 1e6 * (np.abs(noise) > 3),
    }[name]
