"""What Autopilot adds to a training step."""

import itertools

import numpy as np
import pytest
import torch

import fastslope as fs

STEPS = 4096


def improving(steps):
    """Noisy losses that fall for ever, so that nothing stops and every snapshot is taken."""
    noise = np.random.default_rng(0).normal(0, 0.05, steps)
    for start in itertools.count(0, steps):
        yield (noise - 1e-4 * np.arange(start, start + steps)).tolist()


def past_its_opening(pilot, losses):
    """A settled run takes snapshots most often."""
    for loss in itertools.chain.from_iterable(itertools.islice(losses, 1 + 6000 // STEPS)):
        pilot.step(loss)
    return pilot


def feeding(step, losses):
    def feed():
        for loss in next(losses):
            step(loss)

    return feed


@pytest.fixture
def plateau():
    optimizer = torch.optim.Adam([torch.zeros(1000, requires_grad=True)])
    return feeding(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step, improving(STEPS))


def test_step(race, plateau):
    losses = improving(STEPS)
    pilot = past_its_opening(fs.Autopilot(fs.Adam(np.zeros(1000, np.float32)), restarts=0), losses)
    ours, peers = feeding(pilot.step, losses), {"ReduceLROnPlateau": plateau}
    race("Autopilot.step, 1,000 weights", ours, peers, target=1, per=STEPS)
    assert pilot.events == []


def test_whole_run(race, plateau):
    """With its search, its ramps and its events."""
    optimizer, steps = fs.Adam(np.zeros(1000, np.float32)), 5 * STEPS
    losses = next(improving(steps))

    def ours():
        optimizer.lr = 1e-3
        step = fs.Autopilot(optimizer, steps=steps).step
        for loss in losses:
            step(loss)

    peers = {"ReduceLROnPlateau": lambda: [plateau() for _ in range(5)]}
    race("Autopilot.step, over a budget of 20,480", ours, peers, target=1, per=steps)


def test_detector_step(race, plateau):
    detector = fs.DivergenceDetector()
    ours = feeding(detector.step, improving(STEPS))
    race("DivergenceDetector.step", ours, {"ReduceLROnPlateau": plateau}, per=STEPS)
    assert detector.extend([1.0] * 50) == [11]


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
def test_snapshots(race, kind):
    """A ratio of 0.952 is 5% more time. A turn of 256 steps holds one snapshot."""
    size = 10_000_000
    weights, grad = np.zeros(size, np.float32), np.full(size, 1e-3, np.float32)
    optimizer = fs.SGD(weights, lr=0.1, momentum=0.9) if kind == "SGD" else fs.Adam(weights)
    blocks = improving(STEPS)
    pilot = past_its_opening(fs.Autopilot(optimizer, restarts=0), blocks)
    losses = itertools.chain.from_iterable(blocks)

    def alone():
        for _ in range(256):
            optimizer.step(grad)

    def piloted():
        for loss in itertools.islice(losses, 256):
            optimizer.step(grad)
            pilot.step(loss)

    race(
        f"{kind} under Autopilot, 1e7 weights",
        piloted,
        {"alone": alone},
        target=0.952,
        per=256,
        rounds=5,
    )
    steps = optimizer.steps
    assert pilot.step(np.nan).kind == "rollback"
    assert optimizer.steps >= steps - 2 * 256
