"""Trains a small network on scikit-learn's digits in pure CuPy, until the loss stops falling.

The loss, the decisions and the learning rate stay on the GPU. The host looks once an epoch.

    pip install ".[cuda13,examples]"
    python docs/examples/train_digits_cupy.py
"""

import cupy as cp
import numpy as np
from sklearn.datasets import load_digits

import fastslope as fs

HIDDEN, BATCH, HELD_OUT = 64, 64, 325


def forward(weights, images):
    hidden = cp.maximum(images @ weights["w1"] + weights["b1"], 0)
    return hidden, hidden @ weights["w2"] + weights["b2"]


def loss_and_grads(weights, images, targets):
    hidden, logits = forward(weights, images)
    logits = logits - logits.max(axis=1, keepdims=True)
    log_p = logits - cp.log(cp.exp(logits).sum(axis=1, keepdims=True))
    d_logits = (cp.exp(log_p) - targets) / len(images)
    d_hidden = d_logits @ weights["w2"].T * (hidden > 0)
    grads = {
        "w1": images.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }
    return -(log_p * targets).sum() / len(images), grads


def main():
    rng = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    test, train = np.split(rng.permutation(len(labels)), [HELD_OUT])
    images = cp.asarray(pixels / 16, cp.float32)
    targets = cp.asarray(np.eye(10)[labels], cp.float32)
    weights = {
        "w1": cp.asarray(rng.normal(0, 64**-0.5, (64, HIDDEN)), cp.float32),
        "b1": cp.zeros(HIDDEN, cp.float32),
        "w2": cp.asarray(rng.normal(0, HIDDEN**-0.5, (HIDDEN, 10)), cp.float32),
        "b2": cp.zeros(10, cp.float32),
    }

    scheduler = fs.PlateauScheduler(0.01, patience=150, min_improvement=0.05, device="cuda")
    average = fs.EMA(0.99)
    optimizer = fs.AdamW(weights, scheduler.lr, weight_decay=0.1, clip_norm=1.0, average=average)
    while not scheduler.done:
        for batch in cp.asarray(rng.permutation(train).reshape(-1, BATCH)):
            loss, grads = loss_and_grads(weights, images[batch], targets[batch])
            optimizer.step(grads)
            scheduler.step(loss)
        for event in scheduler.poll():
            print(event)

    with average.swapped(weights):
        guesses = forward(weights, images[cp.asarray(test)])[1].argmax(axis=1).get()
    accuracy = np.mean(guesses == labels[test])
    print(f"held-out accuracy {accuracy:.1%} after {optimizer.steps:,} steps")
    return accuracy


if __name__ == "__main__":
    main()
