"""Trains a NumPy network on scikit-learn's digits, from any rate.

Autopilot finds a rate by raising it until the loss turns, trains, and anneals to the end of the
budget. With `--steps 0` it has no budget, and stops when the loss has levelled off.
"""

import argparse

import numpy as np
from digits_network import Digits
from matplotlib.figure import Figure

import fastslope as fs
from fastslope.logs import plot

BATCH = 32
PIXEL_NOISE = 0.2  # fresh for each batch, so that the network cannot learn the images by heart

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=100.0, help="the starting rate")
parser.add_argument("--steps", type=int, default=2000, help="the budget")
parser.add_argument("--plot", default="digits.png", help="where to save the picture")
arguments = parser.parse_args()

rng = np.random.default_rng(0)
model = Digits(np, rng)
optimizer = fs.SGD(model.weights, lr=arguments.lr, momentum=0.9, weight_decay=5e-4)
pilot = fs.Autopilot(optimizer, steps=arguments.steps or None)
losses, rates = [], []
print("compiling the kernels, if this is the first run", flush=True)
with np.errstate(all="ignore"):  # the search may overflow
    while not pilot.done:
        noise = PIXEL_NOISE * rng.standard_normal((BATCH, 64), np.float32)
        loss, grads = model.loss_and_grads(rng.choice(model.train, BATCH), noise)
        rates.append(optimizer.lr)
        optimizer.step(grads)
        losses.append(float(loss))
        if event := pilot.step(loss):
            print(event, flush=True)
        elif len(losses) % 500 == 0:
            recent = np.mean(losses[-200:])
            print(f"step {len(losses)}: loss {recent:.4f}, rate {optimizer.lr:.3g}", flush=True)

print(f"held-out accuracy {model.accuracy():.1%} after {len(losses):,} steps")
figure = Figure(figsize=(10, 6), layout="constrained")
above, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
plot(losses, pilot.events, ax=above)
below.semilogy(rates)
below.set(ylabel="rate")
figure.savefig(arguments.plot)
print(f"the loss and the rate are drawn in {arguments.plot}")
