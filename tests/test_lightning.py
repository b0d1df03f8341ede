import math

import numpy as np
import pytest

import fastslope as fs

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")
PlateauCallback = pytest.importorskip("fastslope.lightning").PlateauCallback

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
LOSSES = np.random.default_rng(0).normal(2, 0.1, 400)


class Scripted(lightning.LightningModule):
    """Its losses are given, so the core scheduler can say what must happen."""

    def __init__(self, losses=LOSSES):
        super().__init__()
        self.weight, self.losses = torch.nn.Parameter(torch.zeros((), dtype=torch.float64)), losses

    def training_step(self, batch):
        return 0 * self.weight + self.losses[10 * self.current_epoch + int(batch)]

    def validation_step(self, batch):
        self.log("val_loss", 1.0, batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5)
        warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, 1))
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


def fit(model, callbacks, epochs=40, checkpoint=None, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(
        callbacks=callbacks, max_epochs=epochs, accelerator="cpu", **quiet, **options
    )
    loader = torch.utils.data.DataLoader
    trainer.fit(model, loader(range(10)), loader(range(1)), ckpt_path=checkpoint)
    return trainer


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
