"""Trains a small network on scikit-learn's digits in pure CuPy, until the loss stops falling.

The loss, the decisions and the learning rate stay on the GPU. The host looks once an epoch.
It needs the `examples` extra, and `cuda12` or `cuda13`.
"""

import cupy as cp
import numpy as np
from digits_network import Digits

import fastslope as fs

BATCH = 64

rng = np.random.default_rng(0)
model = Digits(cp, rng)
scheduler = fs.PlateauScheduler(0.01, patience=300, min_improvement=0.05, device="cuda")
average = fs.EMA(0.99)
optimizer = fs.AdamW(model.weights, scheduler.lr, weight_decay=0.1, clip_norm=1.0, average=average)
while not scheduler.done:
    for batch in cp.asarray(rng.permutation(model.train).reshape(-1, BATCH)):
        loss, grads = model.loss_and_grads(batch)
        optimizer.step(grads)
        scheduler.step(loss)
    for event in scheduler.poll():
        print(event)

with average.swapped(model.weights):
    accuracy = model.accuracy()
print(f"held-out accuracy {accuracy:.1%} after {optimizer.steps:,} steps")
