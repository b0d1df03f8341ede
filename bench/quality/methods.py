"""The ways of running a problem. Each returns its final full-data loss and the steps it took."""

import itertools
import math
from collections import deque
from typing import NamedTuple

import dlib
import numba
import numpy as np
import schedulefree
import torch

import fastslope as fs

REFERENCE_STEPS = 10_000
BUDGET = 2 * REFERENCE_STEPS
EPOCH = 100  # steps whose mean loss ReduceLROnPlateau sees
OPTIMIZERS = {
    "SGD": lambda weights, lr: fs.SGD(weights, lr=lr, momentum=0.9),
    "Adam": lambda weights, lr: fs.Adam(weights, lr=lr),
}


class Result(NamedTuple):
    loss: float
    steps: int
    stopped: bool = False  # by its own decision


FAILED = Result(math.inf, BUDGET)


def training(problem, kind, lr, seed, steps=BUDGET):
    """An optimizer, and the numbered losses of the steps that it takes."""
    optimizer = OPTIMIZERS[kind](problem.initial_weights(seed), lr)

    def losses():
        for loss, grad in itertools.islice(problem.batches(optimizer.weights, seed), steps):
            optimizer.step(grad)
            yield loss

    return optimizer, enumerate(losses(), 1)


def cosine(problem, kind, lr, seed):
    optimizer, losses = training(problem, kind, lr, seed, REFERENCE_STEPS)
    for step, loss in losses:
        if not math.isfinite(loss):
            return FAILED
        optimizer.lr = lr * (1 + math.cos(math.pi * step / REFERENCE_STEPS)) / 2
    return Result(problem.full_loss(optimizer.weights), step)


def autopilot(problem, kind, lr, seed):
    optimizer, losses = training(problem, kind, lr, seed)
    pilot = fs.Autopilot(optimizer)
    for step, loss in losses:  # noqa: B007
        pilot.step(loss)
        if pilot.done:
            break
    return Result(problem.full_loss(optimizer.weights), step, pilot.done)


def dlib_rule(problem, kind, lr, seed):
    """The defaults of dlib's trainer, tested every 50 steps, with no file to roll back to."""
    optimizer, losses = training(problem, kind, lr, seed)
    window = deque(maxlen=2000)
    counts = (dlib.count_steps_without_decrease, dlib.count_steps_without_decrease_robust)
    for step, loss in losses:
        if not math.isfinite(loss):
            return FAILED
        window.append(loss)
        if step % 50 == 0 and all(count(list(window)) >= window.maxlen for count in counts):
            optimizer.lr *= 0.1
            if optimizer.lr < 1e-5:
                break
            for _ in range(600):
                window.popleft()
    return Result(problem.full_loss(optimizer.weights), step, optimizer.lr < 1e-5)


def reduce_on_plateau(problem, kind, lr, seed, patience=10):
    """It has no stop, so the run ends when the rate is too small to matter."""
    optimizer, losses = training(problem, kind, lr, seed)
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=lr)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(stand_in, patience=patience)
    total = 0.0
    for step, loss in losses:
        total += loss
        if step % EPOCH == 0:
            if not math.isfinite(total):
                return FAILED
            scheduler.step(total / EPOCH)
            optimizer.lr, total = stand_in.param_groups[0]["lr"], 0.0
            if optimizer.lr < 1e-6:
                break
    return Result(problem.full_loss(optimizer.weights), step)


@numba.njit(cache=True, error_model="numpy")
def schedule_free_step(y, z, squares, grad, lr, step, adam):
    """Stands in for the package, which is slow on arrays this small."""
    single = np.float32
    correction, share = single(1 / (1 - 0.999**step)), single(1 / step)
    for i in range(len(y)):
        move = single(lr) * grad[i]
        if adam:
            square = single(0.999) * squares[i] + single(0.001) * grad[i] * grad[i]
            squares[i] = max(square, single(1e-30))
            move /= np.sqrt(squares[i] * correction) + single(1e-8)
        y[i] += share * (z[i] - y[i]) + move * (single(0.9) * (single(1) - share) - single(1))
        z[i] -= move


def schedule_free(problem, kind, lr, seed, steps=BUDGET):
    """Its momentum does not lengthen SGD's steps, so there it gets ten times the rate."""
    y = problem.initial_weights(seed)
    z, squares, adam = y.copy(), np.zeros_like(y), kind == "Adam"
    for step, (loss, grad) in zip(range(1, steps + 1), problem.batches(y, seed), strict=False):
        if not math.isfinite(loss):
            return FAILED
        schedule_free_step(y, z, squares, grad, lr if adam else 10 * lr, step, adam)
    return Result(problem.full_loss(y + (1 - 1 / 0.9) * (z - y)), steps)


def check_schedule_free(problem):
    """The package itself gives the same loss."""
    for kind, make, lr in (
        ("SGD", schedulefree.SGDScheduleFree, 0.1),
        ("Adam", schedulefree.AdamWScheduleFree, 0.01),
    ):
        weights = problem.initial_weights(0)
        parameter = torch.from_numpy(weights)
        optimizer = make([parameter], lr=lr)
        optimizer.train()
        for _, grad in itertools.islice(problem.batches(weights, 0), 200):
            parameter.grad = torch.from_numpy(grad)
            optimizer.step()
        optimizer.eval()
        ours = schedule_free(problem, kind, 0.01, 0, steps=200).loss
        assert math.isclose(ours, problem.full_loss(weights), rel_tol=1e-4), kind
