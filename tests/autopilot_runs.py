"""Runs for Autopilot's tests."""

import itertools
import math
import types

import numpy as np

import fastslope as fs


def kinds(pilot):
    return [event.kind for event in pilot.events]


def falling(steps):
    return np.linspace(3, 2, steps).tolist()


def chosen(pilot):
    """The step at which the search ended, and the rate that it named."""
    event = next(event for event in pilot.events if "to train at" in event.reason)
    return types.SimpleNamespace(step=event.step, lr=float(event.reason.split()[-1]))


class Trainer:
    """Another library's trainer, whose only state is the number of updates made to its weights.

    Its losses are given, whatever the rate, so by default there is no search.
    """

    def __init__(self, lr=1.0, restarts=0, **options):
        self.optimizer, self.age, self.rates = types.SimpleNamespace(lr=lr), 0, []
        callbacks = {"save": self.save, "restore": self.restore}
        self.pilot = fs.Autopilot(self.optimizer, restarts=restarts, **callbacks, **options)

    def save(self):
        return self.age

    def restore(self, age):
        self.age = age

    def run(self, losses):
        for loss in losses:
            if self.pilot.done:
                break
            self.age += 1
            self.rates.append(self.optimizer.lr)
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


class Network:
    """A caricature. Its loss falls with the sum of its rates, and its noise is that of a batch.

    Rates above 1 lift the loss, and throw it above `cliff`. After `endurance` steps at more than
    `lethal` it dies quietly: its loss is `dead` for good.
    """

    def __init__(
        self, lr, *, fall=2.0, cliff=30.0, lethal=math.inf, endurance=0, dead=3.0, **options
    ):
        self.lr, self.state = lr, (0.0, 0)
        self._traits = fall, cliff, lethal, endurance, dead
        self.pilot = fs.Autopilot(self, save=lambda: self.state, restore=self._restore, **options)

    def _restore(self, state):
        self.state = state

    def loss(self):
        (fall, cliff, _, endurance, dead), (distance, strain) = self._traits, self.state
        if self.lr > cliff:
            return 3 + 100 * distance
        if strain > endurance:
            return dead
        return 3 - fall + fall / math.sqrt(1 + distance / 3) + 0.05 * self.lr**2

    def finish(self, seed=0, noise=0.05, scale=1.0, offset=0.0):
        rng = np.random.default_rng(seed)
        while not self.pilot.done:
            loss, (distance, strain) = self.loss() + noise * rng.normal(), self.state
            self.state = distance + self.lr, strain + (self.lr > self._traits[2])
            self.pilot.step(loss * scale + offset)
        return self


class Classifier:
    """Softmax regression on 1,800 noisy rows, shuffled into batches of 32."""

    def __init__(self, lr=0.1, skip_nonfinite=False, **options):
        self.rng = rng = np.random.default_rng(0)
        self.inputs = rng.normal(size=(1800, 12))
        logits = 2 * self.inputs @ rng.normal(size=(12, 5)) + rng.gumbel(size=(1800, 5))
        self.labels, self.weights = logits.argmax(1), np.zeros((12, 5))
        self.optimizer = fs.Adam(self.weights, lr=lr, skip_nonfinite=skip_nonfinite)
        self.pilot = fs.Autopilot(self.optimizer, **options)

    def loss_and_grad(self, rows):
        inputs, wanted = self.inputs[rows], np.eye(5)[self.labels[rows]]
        logits = inputs @ self.weights
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        return -(logits * wanted).sum() / len(rows), inputs.T @ (np.exp(logits) - wanted) / len(
            rows
        )

    def finish(self, spoil=lambda step, rows: 1.0):
        """Returns the loss of all rows. `spoil` gives a factor for each loss and gradient."""
        epochs = (self.rng.permutation(1800)[:1792].reshape(-1, 32) for _ in range(500))
        for step, rows in enumerate(itertools.chain.from_iterable(epochs), 1):
            factor, (loss, grad) = spoil(step, rows), self.loss_and_grad(rows)
            self.optimizer.step(grad * factor)
            self.pilot.step(loss * factor)
            if self.pilot.done:
                return self.loss_and_grad(np.arange(1800))[0]
        raise AssertionError("the run did not stop")
