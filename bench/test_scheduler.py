"""A step of the scheduler, from a Python loop."""

import pytest
import torch

import fastslope as fs
from bench.losses import NAMES, stream


def loop(make, losses):
    def run():
        step = make()
        for loss in losses:
            step(loss)

    return run


def torch_scheduler(patience):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience).step


def race_scheduler(race, label, losses, patience, target=None):
    # With no floor it never stops, so it goes on testing to the end.
    ours = loop(lambda: fs.PlateauScheduler(1.0, patience=patience, min_lr=0).step, losses)
    peers = {"ReduceLROnPlateau": loop(lambda: torch_scheduler(patience), losses)}
    race(f"PlateauScheduler.step, {label}", ours, peers, target=target, per=len(losses), rounds=5)


@pytest.mark.parametrize("patience", [2000, 100_000])
@pytest.mark.parametrize("name", NAMES)
def test_step(race, name, patience):
    losses = stream(name, max(40_000, 3 * patience)).tolist()
    race_scheduler(race, f"{name}, patience {patience:,}", losses, patience, 3)


@pytest.mark.parametrize("patience", [10, 50, 300, 1000])
@pytest.mark.parametrize("name", ["falling", "spiky steep", "spiky falling", "noisy"])
def test_short_patience(race, name, patience):
    """Where the noise hides the fall, there is a drop in almost every window."""
    race_scheduler(race, f"{name}, patience {patience}", stream(name, 20_000).tolist(), patience, 2)
