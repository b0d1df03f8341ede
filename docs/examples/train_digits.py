"""Trains a NumPy network on scikit-learn's digits, from a rate that is far too high.

Autopilot rolls the run back until the rate is usable, lowers it on each plateau, and stops.

    python docs/examples/train_digits.py [--lr 100] [--plot digits.png]
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import fastslope as fs
from fastslope.logs import plot

HIDDEN, BATCH, HELD_OUT = 64, 32, 360
PIXEL_NOISE = 0.2  # fresh for each batch, so that the network cannot learn the images by heart


def forward(weights, images):
    w1, b1, w2, b2 = weights
    hidden = np.maximum(images @ w1 + b1, 0)
    return hidden, hidden @ w2 + b2


def loss_and_grads(weights, images, targets):
    hidden, logits = forward(weights, images)
    logits -= logits.max(axis=1, keepdims=True)
    log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    d_logits = (np.exp(log_p) - targets) / len(images)
    d_hidden = d_logits @ weights[2].T * (hidden > 0)
    grads = [images.T @ d_hidden, d_hidden.sum(axis=0), hidden.T @ d_logits, d_logits.sum(axis=0)]
    return -np.vdot(log_p, targets) / len(images), grads


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--lr", type=float, default=100.0, help="the starting rate")
    parser.add_argument("--plot", default="digits.png", help="where to save the picture")
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    images, targets = (pixels / 16).astype(np.float32), np.eye(10, dtype=np.float32)[labels]
    test, train = np.split(rng.permutation(len(labels)), [HELD_OUT])
    shapes = [(64, HIDDEN), (HIDDEN,), (HIDDEN, 10), (10,)]
    weights = [rng.normal(0, 0.1, shape).astype(np.float32) for shape in shapes]

    optimizer = fs.SGD(weights, lr=arguments.lr, momentum=0.9, weight_decay=5e-4)
    pilot = fs.Autopilot(optimizer)
    losses = []
    with np.errstate(all="ignore"):  # the first attempts overflow
        while not pilot.done:
            batch = train[rng.integers(len(train), size=BATCH)]
            noise = PIXEL_NOISE * rng.standard_normal((BATCH, 64), np.float32)
            loss, grads = loss_and_grads(weights, images[batch] + noise, targets[batch])
            optimizer.step(grads)
            losses.append(float(loss))
            if event := pilot.step(loss):
                print(event, flush=True)
            elif len(losses) % 2000 == 0:
                recent = np.mean(losses[-500:])
                print(f"step {len(losses)}: loss {recent:.4f}, rate {optimizer.lr:.3g}", flush=True)

    accuracy = np.mean(forward(weights, images[test])[1].argmax(axis=1) == labels[test])
    print(f"held-out accuracy {accuracy:.1%} after {len(losses):,} steps")
    plot(losses, pilot.events, file=arguments.plot)
    print(f"the loss is drawn in {arguments.plot}")


if __name__ == "__main__":
    main()
