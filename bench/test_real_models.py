"""Optimizers as training scripts set them up: two groups with clipping, and embedding tables."""

import itertools

import numpy as np
import pytest
import torch
from torch.optim import swa_utils

import fastslope as fs
import fastslope.torch as ft
from bench.optimizer_peers import CLIP, DECAY, LR, gpt2_shapes

# A transformer's shapes, and the targets without and with an EMA.
TRANSFORMERS = {
    "3e6": (gpt2_shapes(192, layers=6, words=1600, places=256), 2, 2.5),
    "1e8": (gpt2_shapes(768, layers=12, words=18_000), 1.3, 1.5),
}
ROWS, WIDTH, TOUCHED = 10**6, 64, 4096


def model_with_gradients(shapes, dtype):
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, max(map(np.prod, shapes)), generator=generator).mul_(0.02).to(dtype)
    model = torch.nn.ParameterList(noise[0, : np.prod(s)].view(s).clone() for s in shapes)
    for parameter in model:
        parameter.grad = noise[1, : parameter.numel()].view(parameter.shape).clone()
    return model


def two_groups(model):
    matrices, others = ([p for p in model if (p.ndim > 1) == kind] for kind in (True, False))
    return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]


@pytest.mark.parametrize("averaged", [False, True])
@pytest.mark.parametrize(
    ("dtype", "moments"),
    [("float32", "float32"), ("bfloat16", "float32"), ("bfloat16", "bfloat16")],
)
@pytest.mark.parametrize("size", TRANSFORMERS)
def test_two_groups_with_clipping(race, size, dtype, moments, averaged):
    shapes, *targets = TRANSFORMERS[size]
    mine, theirs = (model_with_gradients(shapes, getattr(torch, dtype)) for _ in range(2))
    average = fs.EMA(DECAY) if averaged else None
    ours = ft.AdamW(two_groups(mine), LR, clip_norm=CLIP, average=average, state_dtype=moments)
    fused, listed = torch.optim.AdamW(two_groups(theirs), LR, fused=True), list(theirs)
    ema = swa_utils.get_ema_multi_avg_fn(DECAY)
    copy = swa_utils.AveragedModel(theirs, multi_avg_fn=ema) if averaged else None

    def peer():
        torch.nn.utils.clip_grad_norm_(listed, CLIP, foreach=True)
        fused.step()
        if averaged:
            copy.update_parameters(theirs)

    for _ in range(2):
        ours.step()
        peer()
    assert (mine[2] - theirs[2]).abs().mean() < LR / 5
    work = "AdamW, two groups, clipping" + ", EMA" * averaged
    peers = {"clip_grad_norm_ + fused" + " + AveragedModel" * averaged: peer}
    label = f"{work}, {len(shapes)} tensors of {size} {dtype} weights, {moments} moments"
    race(label, ours.step, peers, target=targets[averaged], rounds=9 if size == "3e6" else 5)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("held_as", ["SparseRows", "torch"])
@pytest.mark.parametrize("rule", ["Adagrad", "SparseAdam"])
def test_skewed_rows(race, rule, held_as):
    """Each step has another batch, whose rows follow Zipf's law and lie all over the table."""
    rng = np.random.default_rng(0)
    places = rng.permutation(ROWS)
    batches = places[(ROWS ** rng.random((64, TOUCHED))).astype(int) - 1]
    values = rng.standard_normal((TOUCHED, WIDTH), np.float32)

    def with_torch(module):
        table = torch.nn.Parameter(torch.ones(ROWS, WIDTH))
        optimizer = getattr(module, rule)([table], LR)
        pairs = ((torch.tensor(rows[None]), torch.tensor(values)) for rows in batches)
        grads = itertools.cycle([torch.sparse_coo_tensor(*pair, table.shape) for pair in pairs])

        def step():
            table.grad = next(grads)
            optimizer.step()

        return table.detach().numpy(), step

    def with_arrays():
        table = np.ones((ROWS, WIDTH), np.float32)
        optimizer = {"Adagrad": fs.AdaGrad, "SparseAdam": fs.Adam}[rule](table, LR)
        grads = itertools.cycle([fs.SparseRows(rows, values) for rows in batches])
        return table, lambda: optimizer.step(next(grads))

    mine, ours = with_torch(ft) if held_as == "torch" else with_arrays()
    theirs, peer = with_torch(torch.optim)
    for _ in batches:
        ours()
        peer()
    assert np.abs(mine - theirs)[batches[0]].mean() < LR / 100
    label = f"{rule} on {TOUCHED:,} skewed rows of 1e6 by {WIDTH}, through {held_as}"
    race(label, ours, {f"torch {rule}": peer}, target=4)
