"""The torch adapters, through the calls that a training loop makes."""

from itertools import pairwise

import pytest

torch = pytest.importorskip("torch")
ours = pytest.importorskip("fastslope.torch")


def resnet50_shapes():
    def convolution(inputs, outputs, size):
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            shapes += convolution(inputs, 4 * width, 1) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def layers(*widths):
    return [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]


NETWORKS = {
    "ResNet-50": (resnet50_shapes(), 1),
    "a 784-128-10 network": (layers(784, 128, 10), 2),
    "a 64-64-64-10 network": (layers(64, 64, 64, 10), 2),
}


@pytest.mark.parametrize("network", NETWORKS)
def test_adamw(race, network):
    shapes, target = NETWORKS[network]

    def parameters():
        torch.manual_seed(0)
        made = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
        for parameter in made:
            parameter.grad = torch.randn_like(parameter)
        return made

    mine, theirs = parameters(), parameters()
    optimizer, fused = ours.AdamW(mine), torch.optim.AdamW(theirs, fused=True)
    for _ in range(3):
        optimizer.step()
        fused.step()
    torch.testing.assert_close(mine, theirs)
    size = sum(parameter.numel() for parameter in mine)
    label = f"torch.AdamW.step, {network}, {size:,} weights"
    race(label, optimizer.step, {"torch fused": fused.step}, target=target)


def test_scheduler(race):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    losses = (1 + 0.1 * torch.randn(10_000)).tolist()
    mine = ours.PlateauScheduler(optimizer, min_lr=0, factor=0.99)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2000, factor=0.99)

    def feed(scheduler):
        return lambda: list(map(scheduler.step, losses))

    assert any(feed(mine)())
    peers = {"ReduceLROnPlateau": feed(theirs)}
    race("torch.PlateauScheduler.step", feed(mine), peers, per=len(losses))
