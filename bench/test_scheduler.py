"""A step of the monitors, from a Python loop."""

import numpy as np
import pytest
import torch

import fastslope as fs


def stream(name, size):
    noise, t = np.random.default_rng(1).normal(size=size), np.arange(size)
    return {
        "noisy": 2 + 0.1 * noise,
        "noisy falling": 2 - t / size + 0.01 * noise,
        "falling": 2 - t / size,
        "rising": 2 + t / size,
        "tied": 2 + np.round(noise),
        # Each spike fools the plain fit, so the trimmed one has to decide.
        "spiky falling": 2 - t / size + 0.01 * noise + 1e3 * (np.abs(noise) > 3),
    }[name]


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
@pytest.mark.parametrize(
    "name", ["noisy", "noisy falling", "falling", "rising", "tied", "spiky falling"]
)
def test_step(race, name, patience):
    losses = stream(name, max(40_000, 3 * patience)).tolist()
    race_scheduler(race, f"{name}, patience {patience:,}", losses, patience, 3)


@pytest.mark.parametrize("patience", [10, 300])
def test_short_patience(race, patience):
    losses = stream("falling", 20_000).tolist()
    race_scheduler(race, f"falling, patience {patience}", losses, patience)


@pytest.mark.parametrize("kind", ["NumPy", "torch"])
def test_scalars(race, kind):
    losses = stream("noisy falling", 20_000).astype(np.float32)
    losses = list(losses if kind == "NumPy" else torch.tensor(losses))
    race_scheduler(race, f"{kind} scalars", losses, 2000)


@pytest.mark.parametrize("window", [100, 10_000])
@pytest.mark.parametrize("name", ["noisy", "tied"])
def test_reading_at_every_step(race, name, window):
    y = stream(name, window + 1000)
    fresh = y[window:].tolist()
    trend, quantile = fs.RunningTrend(window, quantile_discard=0.1), fs.RunningQuantile(0.9, window)
    trend.extend(y)
    quantile.extend(y)
    x, rank = np.arange(window), int((window - 1) * 0.9 + 0.5)

    def trends():
        for value in fresh:
            trend.push(value)
            trend.trend()

    def quantiles():
        for value in fresh:
            quantile.push(value)
            _ = quantile.value

    def numpy_quantiles():
        return [np.partition(y[i : i + window], rank)[rank] for i in range(1000)]

    def numpy_trends():
        for i, cutoff in enumerate(numpy_quantiles()):
            kept = y[i : i + window] <= cutoff
            dx, dy = (each[kept] - each[kept].mean() for each in (x, y[i : i + window]))
            _ = dx @ dy, dx @ dx, dy @ dy

    label = f"push and read, {name}, window {window:,}"
    if name == "noisy":
        race(f"RunningQuantile {label}", quantiles, {"NumPy": numpy_quantiles}, per=1000, rounds=5)
    else:
        race(f"trimmed RunningTrend {label}", trends, {"NumPy": numpy_trends}, per=1000, rounds=5)
