"""Optimizer, average, monitor and scheduler together on a GPU."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import fastslope as fs
from tests import oracle

DOCS = Path(__file__).parents[1] / "docs"


class Trainer:
    """Descends a noisy bowl. A step uses only buffers that exist, as a graph requires."""

    def __init__(self, xp, device):
        self.weights, self.grad = xp.ones(300, np.float32), xp.zeros(300, np.float32)
        self.loss = xp.zeros(1, np.float32)
        self.running = fs.RunningTrend(50, quantile_discard=0.1, device=device)
        self.scheduler = fs.PlateauScheduler(0.1, patience=30, device=device)
        self.optimizer = fs.AdamW(
            self.weights, self.scheduler.rate, clip_norm=5.0, average=fs.EMA(0.9)
        )

    def measure(self, noise):
        self.grad[...] = self.weights + noise
        self.loss[...] = (self.grad * self.grad).mean()

    def step(self):
        self.optimizer.step(self.grad, zero_grad=True)
        self.running.push(self.loss)
        return self.scheduler.step(self.loss)


def test_a_whole_step_replays_from_a_graph(cuda, rng):
    noises = rng.normal(size=(300, 300)).astype(np.float32)
    on_cpu, eager, replayed = Trainer(np, "cpu"), Trainer(cuda.xp, cuda), Trainer(cuda.xp, cuda)
    expected, graph = [], None
    for noise in noises:
        on_cpu.measure(noise)
        expected += filter(None, [on_cpu.step()])
        for trainer in (eager, replayed):
            trainer.measure(cuda.put(noise))
        eager.step()
        if graph is None:
            replayed.step()
            with cuda.captured() as graph:
                replayed.step()
        else:
            graph.replay()

    events = replayed.scheduler.poll()
    assert [event.kind for event in events] == ["drop", "drop", "drop", "stop"]
    assert events == eager.scheduler.poll()
    assert [event.step for event in events] == [event.step for event in expected]
    assert (replayed.optimizer.steps, replayed.optimizer.lr) == (300, events[-1].lr)
    assert not cuda.get(replayed.grad).any()
    for read in (lambda t: t.weights, lambda t: t.optimizer.average.value):
        np.testing.assert_array_equal(cuda.get(read(replayed)), cuda.get(read(eager)))
        np.testing.assert_allclose(cuda.get(read(replayed)), read(on_cpu), atol=2e-5)
    trends = [oracle.on_host(trainer.running.trend(), cuda) for trainer in (replayed, eager)]
    assert trends[0] == trends[1]


def test_a_piloted_nest_is_rolled_back_and_annealed(cuda, rng):
    weights = {"body": cuda.xp.ones(50), "head": {"bias": cuda.xp.ones(3)}}
    optimizer = fs.AdamW(weights, lr=30.0, groups={"*/bias": {"weight_decay": 0}})
    pilot = fs.Autopilot(optimizer, steps=1200)
    for step, noise in enumerate(cuda.put(rng.normal(size=(1200, 50)))):
        if step == 700:
            weights["body"][0] = np.nan
        body, bias = weights["body"], weights["head"]["bias"]
        grads = {"body": body + 0.1 * noise, "head": {"bias": bias - 2}}
        loss = (grads["body"] ** 2).sum() + ((bias - 2) ** 2).sum()
        optimizer.step(grads)
        pilot.step(loss)
    assert pilot.done
    assert any(event.kind == "rollback" and event.step > 700 for event in pilot.events)
    np.testing.assert_allclose(cuda.get(weights["body"]), 0, atol=0.05)
    np.testing.assert_allclose(cuda.get(weights["head"]["bias"]), 2, atol=0.05)


def test_the_digits_example(cuda, capsys, monkeypatch):
    pytest.importorskip("sklearn")
    monkeypatch.syspath_prepend(DOCS / "examples")
    assert runpy.run_path(DOCS / "examples" / "train_digits_cupy.py")["accuracy"] > 0.96
    assert "stop" in capsys.readouterr().out


def test_the_manual(cuda):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "gpu.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec("".join(blocks), names)
    assert names["scheduler"].done
    assert float(abs(names["weights"]).max()) < 0.01
