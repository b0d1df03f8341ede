import contextlib
import math

import numpy as np
import pytest

import fastslope as fs
from tests.lightning_runs import LOSSES, Scripted, fit, lightning, torch

AutopilotCallback = pytest.importorskip("fastslope.lightning").AutopilotCallback
PlateauCallback = pytest.importorskip("fastslope.lightning").PlateauCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def test_schedules_stops_and_resumes(tmp_path):
    expected = fs.PlateauScheduler(0.5, patience=15).extend(LOSSES)
    fit(Scripted(), [PlateauCallback(patience=15)], epochs=4).save_checkpoint(tmp_path / "early")
    for checkpoint in (None, tmp_path / "early"):
        callback = PlateauCallback(patience=15)
        trainer = fit(Scripted(), [callback], checkpoint=checkpoint)
        assert (callback.events, trainer.global_step) == (expected, expected[-1].step)
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.5e-3)
    trainer.save_checkpoint(tmp_path / "stopped")
    again = fit(Scripted(), [PlateauCallback(patience=15)], checkpoint=tmp_path / "stopped")
    assert again.global_step == trainer.global_step


def test_accumulated_batches_make_one_loss():
    means = [part.mean() for epoch in LOSSES.reshape(-1, 10) for part in np.split(epoch, [4, 8])]
    callback = PlateauCallback(patience=10)
    fit(Scripted(), [callback], accumulate_grad_batches=4)
    expected = fs.PlateauScheduler(0.5, patience=10).extend(means)
    assert [e.step for e in callback.events] == [e.step for e in expected]
    assert callback.events[0].trend.intercept == pytest.approx(expected[0].trend.intercept)


def test_only_a_lasting_nan_stops_the_run():
    losses = np.r_[3, math.nan, np.linspace(2, 1, 28), np.full(370, math.nan)]
    callback = PlateauCallback()
    for _ in range(2):  # a new fit starts the callback afresh
        assert fit(Scripted(losses), [callback]).global_step == 50
        assert [event.reason for event in callback.events] == [
            "the last 20 losses are NaN or infinite"
        ]


def test_monitor():
    callback = PlateauCallback(monitor="val_loss", patience=3)
    assert fit(Scripted(), [callback]).global_step == 120
    with pytest.raises(ValueError, match=r"'acc'.*val_loss"):
        fit(Scripted(), [PlateauCallback(monitor="acc")])
    with pytest.raises(ValueError, match="factor"):
        PlateauCallback(factor=2)


def test_autopilot_steers_two_optimizers_that_are_stepped_by_hand():
    class Model(Scripted):
        def __init__(self):
            super().__init__()
            self.other, self.automatic_optimization = torch.nn.Parameter(torch.zeros(())), False

        def training_step(self, batch):
            loss = (self.weight - 1) ** 2 + (self.other - 2) ** 2
            self.zero_grad()
            self.manual_backward(loss * (math.nan if self.global_step == 200 else 1))
            for optimizer in self.optimizers():
                optimizer.step()
            return loss

        def configure_optimizers(self):
            first, second = torch.optim.SGD([self.weight], 0.1), torch.optim.SGD([self.other], 0.05)
            return [first, second], [torch.optim.lr_scheduler.ReduceLROnPlateau(second)]

    model, callback = Model(), AutopilotCallback(restarts=0)
    first, second = fit(model, [callback], max_steps=400).optimizers
    assert (callback.events[-1].step, callback.done) == (200, True)
    assert "rollback" in [event.kind for event in callback.events]
    assert [model.weight.item(), model.other.item()] == pytest.approx([1, 2], abs=0.01)
    assert first.param_groups[0]["lr"] == pytest.approx(2 * second.param_groups[0]["lr"])


def test_the_torch_adapters_in_configure_optimizers():
    import fastslope.torch as ft

    class Model(Scripted):
        def configure_optimizers(self):
            optimizer = ft.AdamW(self.parameters(), 0.5)
            plateau = {
                "scheduler": ft.PlateauScheduler(optimizer, patience=3),
                "monitor": "val_loss",
            }
            return {"optimizer": optimizer, "lr_scheduler": plateau}

    model = Model()
    optimizer = fit(model, [], epochs=4).optimizers[0]
    assert (optimizer.param_groups[0]["lr"], optimizer.state[model.weight]["step"]) == (0.05, 40)


@pytest.mark.parametrize("interval, length", [("step", 40), ("epoch", 4)])
def test_no_decision_falls_within_a_warm_up(interval, length):
    class Model(Scripted):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=length)
            return [optimizer], [{"scheduler": warm_up, "interval": interval}]

    callback = PlateauCallback(patience=5)
    fit(Model(np.ones(400)), [callback])
    assert [event.step for event in callback.events] == [43, 48, 53, 58]


@pytest.mark.parametrize("every", [{}, {"every_n_train_steps": 5}, {"save_on_exception": True}])
def test_weights_that_the_last_update_ruined_displace_no_checkpoint(tmp_path, every):
    class Model(Scripted):
        def on_after_backward(self):
            if self.global_step == 19:
                self.weight.grad.fill_(math.nan)
            if self.global_step == 33 and "save_on_exception" in every:
                raise InterruptedError

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_last=True, **every)
    with contextlib.suppress(InterruptedError):
        fit(Model(), [PlateauCallback(), saver], enable_checkpointing=True)
    weights = [torch.load(file)["state_dict"]["weight"] for file in tmp_path.iterdir()]
    assert weights == [0, 0] and (saver.save_top_k, saver.save_last) == (1, True)
