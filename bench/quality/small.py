"""Small learning problems on data that comes with scikit-learn and with Python."""

import itertools
import re
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np
from sklearn import datasets

from bench.quality.dense import loss_and_grad


@dataclass
class Problem:
    inputs: np.ndarray
    targets: np.ndarray
    hidden: tuple
    softmax: bool = False
    tanh: bool = False
    decay: float = 0.0
    batch: int = 32

    def __post_init__(self):
        self.sizes = np.array([self.inputs.shape[1], *self.hidden, self.targets.shape[1]])
        data = [np.ascontiguousarray(array, np.float32) for array in (self.inputs, self.targets)]
        self.model = (self.sizes, self.tanh, self.softmax, self.decay, *data)

    def initial_weights(self, seed):
        rng = np.random.default_rng([seed, 0])
        parts = []
        for fan_in, fan_out in itertools.pairwise(self.sizes):
            parts += [rng.normal(0, fan_in**-0.5, fan_in * fan_out), np.zeros(fan_out)]
        return np.concatenate(parts).astype(np.float32)

    def batches(self, weights, seed):
        """Endless (loss, gradient) pairs of random batches, at the weights as they then are."""
        rng = np.random.default_rng([seed, 1])
        grad = np.empty_like(weights)
        while True:
            for rows in rng.integers(len(self.inputs), size=(500, self.batch)):
                yield loss_and_grad(weights, grad, *self.model, rows), grad

    def full_loss(self, weights):
        rows = np.arange(len(self.inputs))
        loss = loss_and_grad(weights.copy(), np.empty_like(weights), *self.model, rows)
        return loss if np.isfinite(loss) else np.inf


def standard(columns):
    return (columns - columns.mean(0)) / columns.std(0)


def one_hot(labels):
    return np.eye(labels.max() + 1, dtype=np.float32)[labels]


def digits_linear():
    images, labels = datasets.load_digits(return_X_y=True)
    return Problem(images / 16, one_hot(labels), (), softmax=True, decay=1e-3)


def digits_classifier():
    images, labels = datasets.load_digits(return_X_y=True)
    return Problem(images / 16, one_hot(labels), (32,), softmax=True, decay=1e-3)


def diabetes_regression():
    features, progress = datasets.load_diabetes(return_X_y=True)
    return Problem(standard(features), standard(progress[:, None]), (16,), tanh=True, decay=1e-2)


def digits_autoencoder():
    images = datasets.load_digits().data / 16
    centred = images - images.mean(0)
    return Problem(centred, centred, (16,), decay=1e-5, batch=16)


def characters():
    """The next letter of Python's reference manual, from the three before it."""
    text = re.sub("[^a-z]+", "`", " ".join(topics[name] for name in sorted(topics)).lower())
    letters = one_hot(np.frombuffer(text[:40_000].encode(), np.uint8) - ord("`"))
    context = np.hstack([letters[:-3], letters[1:-2], letters[2:-1]])
    return Problem(context, letters[3:], (32,), softmax=True)


def photo_regression():
    """A pixel's colour from its position."""
    photo = datasets.load_sample_image("china.jpg")[::4, ::4]
    positions = np.indices(photo.shape[:2]).reshape(2, -1).T
    return Problem(standard(positions), standard(photo.reshape(-1, 3)), (24, 24))


def cancer_classifier():
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    return Problem(standard(features), one_hot(labels), (16, 16), softmax=True, decay=3e-3)


def patch_autoencoder():
    """Squares of 6 by 6 grey pixels, through four units."""
    photo = datasets.load_sample_image("flower.jpg")[:426, :636].mean(2)
    patches = standard(photo.reshape(71, 6, 106, 6).swapaxes(1, 2).reshape(-1, 36))
    return Problem(patches, patches, (16, 4, 16), decay=1e-4)


def digits_completion():
    """The lower half of a digit from its upper half."""
    images = datasets.load_digits().data / 16
    return Problem(images[:, :32], images[:, 32:], (24, 24), decay=3e-5, batch=16)


def colour_classifier():
    """Which of eight bands of a photograph a pair of neighbouring pixels is from."""
    photo = datasets.load_sample_image("china.jpg")[:424:4, ::4]
    pairs = photo.reshape(-1, 6)
    bands = one_hot(np.arange(len(pairs)) * 8 // len(pairs))
    return Problem(standard(pairs), bands, (16, 16, 16), softmax=True)


PROBLEMS = (
    digits_linear,
    digits_classifier,
    diabetes_regression,
    digits_autoencoder,
    characters,
    photo_regression,
    cancer_classifier,
    patch_autoencoder,
    digits_completion,
    colour_classifier,
)
