"""A whole training loop in one compiled function: logistic regression, an example at a time."""

import time

import numba
import numpy as np

import fastslope as fs


@numba.njit
def loss_and_grad(weights, features, label, grad):
    margin = 0.0
    for i in range(len(weights)):
        margin += label * weights[i] * features[i]
    for i in range(len(weights)):
        grad[i] = -label * features[i] / (1 + np.exp(margin))
    return np.logaddexp(0.0, -margin)


def train(weights, features, labels, optimizer, scheduler, recent):
    grad, step = np.empty_like(weights), 0
    while not scheduler.done:
        row = step % len(labels)
        loss = loss_and_grad(weights, features[row], labels[row], grad)
        optimizer.step(grad)
        scheduler.step(loss)
        recent.push(loss)
        step += 1
    return step


train_compiled = numba.njit(train)


def problem():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(50_000, 20))
    return features, np.sign(features @ rng.normal(size=20) + rng.logistic(size=50_000))


def run(loop, features, labels):
    weights = np.zeros(features.shape[1])
    scheduler = fs.PlateauScheduler(0.05, patience=10_000)
    optimizer = fs.SGD(weights, lr=scheduler.rate)
    recent = fs.RunningQuantile(0.5, 10_000)
    steps = loop(weights, features, labels, optimizer, scheduler, recent)
    return steps, recent.value, scheduler.poll()


if __name__ == "__main__":
    data = problem()
    for name, loop in [("Python", train), ("compiled", train_compiled)]:
        run(loop, *data)  # the first run compiles
        start = time.perf_counter()
        steps, median, events = run(loop, *data)
        taken = time.perf_counter() - start
        print(f"{name}: {steps:,} steps to a median loss of {median:.6f}, in {taken:.3f} s")
    print(*events, sep="\n")  # a compiled step leaves its event for poll()
