"""Runs for Autopilot's tests."""

import types

import numpy as np

import fastslope as fs


def kinds(pilot):
    return [event.kind for event in pilot.events]


class Trainer:
    """Another library's trainer, whose only state is the number of updates made to its weights."""

    def __init__(self, lr=1.0, **options):
        self.optimizer, self.age = types.SimpleNamespace(lr=lr), 0
        self.pilot = fs.Autopilot(self.optimizer, save=self.save, restore=self.restore, **options)

    def save(self):
        return self.age

    def restore(self, age):
        self.age = age

    def run(self, losses):
        for loss in losses:
            if self.pilot.done:
                break
            self.age += 1
            self.pilot.step(loss)
        return self


class Regression:
    """Noisy least squares with Adam and an average. Step t always draws the same batch."""

    def __init__(self, lr, **options):
        rng = np.random.default_rng(0)
        self.inputs = rng.normal(size=(1009, 8))
        self.targets = self.inputs @ rng.normal(size=8) + rng.normal(0, 0.5, 1009)
        self.weights = np.zeros(8)
        self.optimizer = fs.Adam(self.weights, lr=lr, average=fs.EMA(0.9))
        self.pilot = fs.Autopilot(self.optimizer, **options)

    def step(self, t, poison=1.0):
        rows = np.random.default_rng(t).integers(1009, size=16)
        errors = self.inputs[rows] @ self.weights - self.targets[rows]
        self.optimizer.step(errors @ self.inputs[rows] / 16 * poison)
        return self.pilot.step(errors @ errors / 32)

    def finish(self):
        for t in range(20_000):
            self.step(t)
            if self.pilot.done:
                return self
        raise AssertionError("the run did not stop")

    def excess(self):
        """The full loss over the least possible."""
        least = np.linalg.lstsq(self.inputs, self.targets)[1].item()
        return np.sum((self.inputs @ self.weights - self.targets) ** 2) / least

    def fingerprint(self):
        state = {**self.optimizer.state_dict(), "lr": None}
        with np.printoptions(floatmode="unique"):
            return repr(state)
