import numpy as np
import pytest

lightning = pytest.importorskip("lightning")
torch = pytest.importorskip("torch")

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
        callbacks=callbacks, max_epochs=epochs, accelerator="cpu", **{**quiet, **options}
    )
    loader = torch.utils.data.DataLoader
    trainer.fit(model, loader(range(10)), loader(range(1)), ckpt_path=checkpoint)
    return trainer
