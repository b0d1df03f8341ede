"""Optimizers and averages in float32, against torch, DeepSpeed's CPUAdam and jitted optax."""

import functools

import numba
import numpy as np
import pytest
import torch

import fastslope as fs
from bench import optimizer_peers as peers
from bench.optimizer_peers import CLIP, DECAY, LR

SIZES = {"1e3": 10**3, "1e5": 10**5, "1e6": 10**6, "3e7": 3 * 10**7}
HEAVY, LIGHT, WHOLE = (5, 2, 1.3, 1.05), (5, 2, 1.1, 1), (5, 2, 2, 1.3)


def whole_step(weights, lr, **options):
    return fs.AdamW(weights, lr, clip_norm=CLIP, average=fs.EMA(DECAY), **options)


# Ours, the peers' rule, the targets, and how many float32 arrays are read and written.
WORK = {
    "SGD": (fs.SGD, "SGD", LIGHT, 1),
    "SGD with momentum": (functools.partial(fs.SGD, momentum=0.9), "momentum", LIGHT, 2),
    "AdaGrad": (fs.AdaGrad, "AdaGrad", LIGHT, 2),
    "RMSProp": (fs.RMSProp, "RMSProp", HEAVY, 2),
    "AdamW": (fs.AdamW, "AdamW", HEAVY, 3),
    "clip + AdamW + EMA": (whole_step, "AdamW", WHOLE, 4),
}
AVERAGES = {"EMA": functools.partial(fs.EMA, DECAY), "Polyak": fs.Polyak, "SWA": fs.SWA}


def arrays(shapes, seed):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def contestants(rule, weights, grads, whole=False):
    mode = "torch foreach" if rule == "RMSProp" else "torch fused"
    field = {
        mode: peers.with_torch(peers.TORCH[rule], weights, grads, whole),
        "optax": peers.with_optax(rule, weights, grads, whole),
    }
    if rule == "AdamW":
        field["DeepSpeed"] = peers.with_torch(peers.deepspeed_adamw, weights, grads, whole)
    return field


def checked(step, weights, field):
    """The peers' steps, once three of each have led to our weights."""
    for _ in range(3):
        step()
    for name, contestant in field.items():
        for _ in range(3):
            contestant.step()
        for ours, theirs in zip(weights, contestant.result(), strict=True):
            assert np.abs(ours - np.asarray(theirs)).mean() < LR / 100, name
    return {name: contestant.step for name, contestant in field.items()}


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("work", WORK)
def test_step(race, work, size):
    make, rule, targets, _ = WORK[work]
    weights, grads = arrays([SIZES[size]], 0), arrays([SIZES[size]], 1)
    field = contestants(rule, weights, grads, make is whole_step)
    step = functools.partial(make(weights[0], LR).step, grads[0])
    target = targets[list(SIZES).index(size)]
    race(f"{work}, {size} weights", step, checked(step, weights, field), target=target)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", AVERAGES)
def test_average(race, kind, size):
    (weights,), average = arrays([SIZES[size]], 0), AVERAGES[kind]()
    average.update(weights)
    assert np.array_equal(average.value, weights)
    field = {**peers.average_with_torch(kind, weights), "optax": peers.average_with_optax(weights)}
    # One call in 64 also folds the average into float64, so a turn must span that many.
    calls = 64 if size == "3e7" else 1

    def repeated(function):
        return function if calls == 1 else lambda: [function() for _ in range(calls)]

    race(
        f"{kind} alone, {size} weights",
        repeated(functools.partial(average.update, weights)),
        {name: repeated(step) for name, step in field.items()},
        target=LIGHT[list(SIZES).index(size)],
        per=calls,
        rounds=9 if calls == 1 else 3,
    )


@pytest.mark.parametrize("run", [1, 2, 3])
def test_bfloat16_moments(race, run):
    weights, grads = arrays([SIZES["3e7"]], 0), arrays([SIZES["3e7"]], 1)
    field = contestants("AdamW", weights, grads)
    step = functools.partial(fs.AdamW(weights[0], LR, state_dtype="bfloat16").step, grads[0])
    label = f"AdamW, bfloat16 moments, 3e7 weights, run {run}"
    race(label, step, checked(step, weights, field), target=1.35)


@pytest.mark.parametrize("held_as", ["arrays", "tensors"])
@pytest.mark.parametrize("model", ["ResNet-50", "GPT-2 small"])
def test_list(race, model, held_as):
    shapes = peers.resnet50_shapes() if model == "ResNet-50" else peers.gpt2_shapes()
    weights, grads = arrays(shapes, 0), arrays(shapes, 1)
    assert sum(w.size for w in weights) == {"ResNet-50": 25_557_032}.get(model, 124_439_808)
    field = {"torch fused": peers.with_torch(peers.TORCH["AdamW"], weights, grads)}
    if held_as == "tensors":
        weights, grads = ([torch.tensor(a) for a in group] for group in (weights, grads))
    step = functools.partial(fs.AdamW(weights, LR).step, grads)
    steps = checked(step, [np.asarray(w) for w in weights], field)
    race(f"AdamW, {model} as {len(shapes)} {held_as}", step, steps, target=1)


@numba.njit(parallel=True)
def touch(count, g, a, b, c, d):
    """Reads `g`, and reads and writes the first `count` of the others."""
    if count == 1:
        for i in numba.prange(len(g)):
            a[i] += g[i]
    elif count == 2:
        for i in numba.prange(len(g)):
            a[i], b[i] = a[i] + g[i], b[i] + g[i]
    elif count == 3:
        for i in numba.prange(len(g)):
            a[i], b[i], c[i] = a[i] + g[i], b[i] + g[i], c[i] + g[i]
    else:
        for i in numba.prange(len(g)):
            a[i], b[i], c[i], d[i] = a[i] + g[i], b[i] + g[i], c[i] + g[i], d[i] + g[i]


@numba.njit(parallel=True)
def read(bits):
    total = np.uint32(0)
    for i in numba.prange(len(bits)):
        total += bits[i]
    return total


@pytest.mark.parametrize("work", [*WORK, "EMA alone", "AdamW, bfloat16 moments"])
def test_share_of_the_memory_limit(race, work):
    weights, grad, *touched = arrays([SIZES["3e7"]] * 6, 0)
    if work in WORK:
        ours, count = WORK[work][0](weights, LR).step, WORK[work][3]
    elif work == "EMA alone":
        ours, count = fs.EMA(DECAY).update, 1
    else:
        ours, count = fs.AdamW(weights, LR, state_dtype="bfloat16").step, 2

    def same_bytes():
        if work.startswith("clip"):
            read(grad.view(np.uint32))
        touch(count, grad, *touched)

    label = f"{work}, 3e7 weights, share of the memory limit"
    race(label, functools.partial(ours, grad), {"touching the same bytes": same_bytes}, target=0.9)
