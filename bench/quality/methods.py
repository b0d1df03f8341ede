"""The ways of training a problem. Each returns its final loss and the steps that it took."""

import contextlib
import itertools
import math
from collections import deque
from typing import NamedTuple

import dlib
import prodigyopt
import schedulefree
import torch

import fastslope as fs

WARMUP = 0.05  # of the steps
EPOCH = 100  # steps whose mean loss ReduceLROnPlateau sees
WEIGHT_DECAY = 0.01
OPTIMIZERS = {
    "SGD": lambda weights, lr: fs.SGD(weights, lr=lr, momentum=0.9),
    "Adam": lambda weights, lr: fs.Adam(weights, lr=lr),
    "AdamW": lambda weights, lr: fs.AdamW(weights, lr=lr, weight_decay=WEIGHT_DECAY),
}


class Setting(NamedTuple):
    problem: object
    optimizer: str
    lr: float
    steps: int  # of the reference
    seed: int = 0


class Result(NamedTuple):
    loss: float
    steps: int


def train(setting, weights, update, most=None):
    """Calls `update(step, loss, grad)`, with steps counted from 1, until it returns true."""
    batches = itertools.islice(
        setting.problem.batches(weights, setting.seed), most or setting.steps
    )
    for step, (loss, grad) in enumerate(batches, 1):
        if update(step, loss, grad):
            break
    return step


def scheduled(setting, rate):
    """`rate(step, loss)` gives the rate of each step, or None to stop."""
    weights = setting.problem.initial_weights(setting.seed)
    optimizer = OPTIMIZERS[setting.optimizer](weights, setting.lr)

    def update(step, loss, grad):
        if not math.isfinite(loss) or (lr := rate(step, loss)) is None:
            return True
        optimizer.lr = lr
        optimizer.step(grad)
        return False

    steps = train(setting, weights, update)
    return Result(setting.problem.full_loss(weights), steps)


def warm_up(setting, step):
    return min(step / (WARMUP * setting.steps), 1)


def linear_share(setting, step):
    return min(warm_up(setting, step), (setting.steps + 1 - step) / (1 - WARMUP) / setting.steps)


def linear(setting):
    return scheduled(setting, lambda step, _: setting.lr * linear_share(setting, step))


def cosine(setting):
    def rate(step, _):
        return setting.lr * (1 + math.cos(math.pi * (step - 1) / setting.steps)) / 2

    return scheduled(setting, rate)


def piloted(setting, budget=None, finish_at=None):
    weights = setting.problem.initial_weights(setting.seed)
    optimizer = OPTIMIZERS[setting.optimizer](weights, setting.lr)
    pilot = fs.Autopilot(optimizer, steps=budget)

    def update(step, loss, grad):
        optimizer.step(grad)
        pilot.step(loss)
        if step == finish_at:
            pilot.finish(2 * setting.steps - step)
        return pilot.done

    steps = train(setting, weights, update, 2 * setting.steps)
    return Result(setting.problem.full_loss(weights), steps)


def with_budget(setting):
    return piloted(setting, budget=setting.steps)


def told_to_finish(setting):
    return piloted(setting, finish_at=3 * setting.steps // 2)


def dlib_rule(setting):
    """The defaults of dlib's trainer, tested every 50 steps, with no file to roll back to."""
    window, lr = deque(maxlen=2000), setting.lr
    counts = (dlib.count_steps_without_decrease, dlib.count_steps_without_decrease_robust)

    def rate(step, loss):
        nonlocal lr
        window.append(loss)
        if step % 50 == 0 and all(count(list(window)) >= window.maxlen for count in counts):
            lr *= 0.1
            for _ in range(600):
                window.popleft()
        return lr

    return scheduled(setting, rate)


def reduce_on_plateau(setting):
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=setting.lr)
    scheduler, losses = torch.optim.lr_scheduler.ReduceLROnPlateau(stand_in), []

    def rate(step, loss):
        losses.append(loss)
        if step % EPOCH == 0:
            scheduler.step(sum(losses[-EPOCH:]) / EPOCH)
        return stand_in.param_groups[0]["lr"]

    return scheduled(setting, rate)


def with_torch(setting, make, share=None):
    weights = setting.problem.initial_weights(setting.seed)
    parameter = torch.from_numpy(weights)
    optimizer = make([parameter])
    group = optimizer.param_groups[0]
    lr = group["lr"]
    getattr(optimizer, "train", lambda: None)()

    def update(step, loss, grad):
        if share:
            group["lr"] = lr * share(setting, step)
        parameter.grad = torch.tensor(grad)
        optimizer.step()
        return not math.isfinite(loss)

    steps = train(setting, weights, update)
    getattr(optimizer, "eval", lambda: None)()
    return Result(setting.problem.full_loss(weights), steps)


def prodigy(setting):
    """It takes no rate. It has the reference's schedule, and the options advised for a warm-up."""
    options = {"weight_decay": WEIGHT_DECAY, "safeguard_warmup": True, "use_bias_correction": True}
    with contextlib.redirect_stdout(None):  # it prints its options
        return with_torch(setting, lambda p: prodigyopt.Prodigy(p, **options), linear_share)


def schedule_free(setting):
    """Its momentum does not lengthen SGD's steps, so there it gets ten times the rate."""
    options = {"lr": setting.lr, "warmup_steps": int(WARMUP * setting.steps)}
    if setting.optimizer == "SGD":
        options["lr"] *= 10
        return with_torch(setting, lambda p: schedulefree.SGDScheduleFree(p, **options))
    options["weight_decay"] = WEIGHT_DECAY
    return with_torch(setting, lambda p: schedulefree.AdamWScheduleFree(p, **options))
