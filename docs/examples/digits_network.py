"""The data and the two-layer network of the digits examples. `xp` is NumPy or CuPy."""

import numpy as np
from sklearn.datasets import load_digits

HIDDEN, HELD_OUT = 64, 325


class Digits:
    def __init__(self, xp, rng):
        pixels, self.labels = load_digits(return_X_y=True)
        self.test, self.train = np.split(rng.permutation(len(pixels)), [HELD_OUT])
        self.images = xp.asarray(pixels / 16, np.float32)
        self.targets = xp.asarray(np.eye(10)[self.labels], np.float32)
        shapes = [(64, HIDDEN), (HIDDEN,), (HIDDEN, 10), (10,)]
        self.weights = [xp.asarray(rng.normal(0, 0.1, shape), np.float32) for shape in shapes]
        self.xp = xp

    def forward(self, images):
        w1, b1, w2, b2 = self.weights
        hidden = self.xp.maximum(images @ w1 + b1, 0)
        return hidden, hidden @ w2 + b2

    def loss_and_grads(self, batch, noise=0.0):
        xp, images, targets = self.xp, self.images[batch] + noise, self.targets[batch]
        hidden, logits = self.forward(images)
        logits = logits - logits.max(axis=1, keepdims=True)
        log_p = logits - xp.log(xp.exp(logits).sum(axis=1, keepdims=True))
        d_out = (xp.exp(log_p) - targets) / len(images)
        d_hidden = d_out @ self.weights[2].T * (hidden > 0)
        grads = [images.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_out, d_out.sum(axis=0)]
        return -(log_p * targets).sum() / len(images), grads

    def accuracy(self):
        """On the held-out images."""
        _, logits = self.forward(self.images[self.xp.asarray(self.test)])
        return np.mean(logits.argmax(axis=1).tolist() == self.labels[self.test])
