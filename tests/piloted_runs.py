"""One small regression in each framework, with a schedule of the framework's own and checkpoints.

An epoch is 20 batches, and ends with a checkpoint, of which only the last is kept.
"""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

BATCHES, SIZE = 20, 16
X = np.random.default_rng(0).normal(size=(BATCHES * SIZE, 4)).astype("float32")
Y = np.sin(X[:, :1]) + X[:, 1:2] / 2
FIRST = [
    np.random.default_rng(1).normal(0, 0.4, shape).astype("float32") for shape in [(4, 16), (16, 1)]
]


@dataclass
class Run:
    folder: Path
    callback: object
    lr: float = 0.01
    epochs: int = 10
    accumulate: int = 1
    half: bool = False  # float16, with a scaler
    resume: bool = False
    spoilt: tuple = ()  # the batches whose inputs are NaN, counted from the run's start
    act: object = lambda batch: None  # runs before each batch
    options: dict = field(default_factory=dict)  # of the framework's
    # What the run leaves.
    rates: list = field(default_factory=list)  # of each group, at each update
    weights: list = None
    logged: int = 0  # rollbacks
    scale: float = None

    @property
    def loss(self):
        return float(np.mean((np.tanh(X @ self.weights[0]) @ self.weights[1] - Y) ** 2))

    def inputs(self, x, batch):
        self.act(batch)
        return x * math.nan if batch in self.spoilt else x


def killed_at(last):
    def act(batch):
        if batch == last:
            raise InterruptedError

    return act


def torch_parts(run):
    import torch

    weights = torch.nn.ParameterList(torch.tensor(array) for array in FIRST)
    groups = [{"params": [weights[0]]}, {"params": [weights[1]], "lr": run.lr / 3}]
    optimizer = torch.optim.Adam(groups, run.lr)
    optimizer.register_step_pre_hook(
        lambda optimizer, *_: run.rates.append([group["lr"] for group in optimizer.param_groups])
    )
    return (
        weights,
        optimizer,
        lambda x, y: ((x @ weights[0]).tanh() @ weights[1] - y).square().mean(),
    )


def lightning(run):
    import torch
    from lightning import pytorch

    weights, optimizer, loss = torch_parts(run)

    class Model(pytorch.LightningModule):
        def training_step(self, batch, index):
            return loss(
                run.inputs(
                    batch[0], self.current_epoch * self.trainer.num_training_batches + index
                ),
                batch[1],
            )

        def validation_step(self, batch):
            self.log("val_loss", loss(*batch))

        def configure_optimizers(self):
            ramp = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 30, 1))
            return [optimizer], [{"scheduler": ramp, "interval": "step"}]

    class Logger(pytorch.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            run.logged += "fastslope/rollback" in metrics

    model, scaler = Model(), torch.amp.GradScaler("cpu", 256.0) if run.half else None
    model.weights = weights
    trainer = pytorch.Trainer(
        callbacks=[pytorch.callbacks.ModelCheckpoint(run.folder), run.callback],
        max_epochs=run.epochs,
        accumulate_grad_batches=run.accumulate,
        accelerator="cpu",
        logger=Logger(),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **(
            {"plugins": pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)}
            if run.half
            else {}
        ),
        **run.options,
    )
    data = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    loaders = [torch.utils.data.DataLoader(data, size) for size in (SIZE, len(X))]
    checkpoint = max(run.folder.glob("*.ckpt"), key=os.path.getmtime) if run.resume else None
    trainer.fit(model, *loaders, ckpt_path=checkpoint, weights_only=True)
    run.weights, run.scale = [w.numpy(force=True) for w in weights], scaler and scaler.get_scale()
    return run


def transformers(run):
    import torch
    from transformers import PrinterCallback, Trainer, TrainingArguments

    weights, optimizer, loss = torch_parts(run)

    class Model(torch.nn.Module):
        def forward(self, x, labels):
            batch = trainer.state.global_step * run.accumulate
            return {"loss": loss(run.inputs(x, batch) if self.training else x, labels)}

    arguments = TrainingArguments(
        str(run.folder),
        num_train_epochs=run.epochs,
        warmup_steps=30,
        per_device_train_batch_size=SIZE,
        per_device_eval_batch_size=len(X),
        gradient_accumulation_steps=run.accumulate,
        save_strategy="epoch",
        eval_strategy="epoch",
        save_total_limit=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **run.options,
    )
    model, data = Model(), [{"x": x, "labels": y} for x, y in zip(X, Y.tolist(), strict=True)]
    model.weights = weights
    parts = {"optimizers": (optimizer, None), "callbacks": [run.callback]}
    trainer = run.trainer = Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, **parts
    )
    trainer.remove_callback(PrinterCallback)
    scaler = torch.amp.GradScaler("cpu", 256.0) if run.half else None
    trainer.accelerator.scaler = scaler  # which it makes by itself only on a GPU
    trainer.train(resume_from_checkpoint=run.resume)
    run.weights, run.scale = [w.numpy(force=True) for w in weights], scaler and scaler.get_scale()
    run.logged = sum("fastslope/rollback" in row for row in trainer.state.log_history)
    return run


def keras(run):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    from keras import Input, Sequential, callbacks, layers, optimizers

    dense = [layers.Dense(16, "tanh", use_bias=False), layers.Dense(1, use_bias=False)]
    model = Sequential([Input((4,)), *dense])
    model.set_weights(FIRST)
    accumulate = run.accumulate if run.accumulate > 1 else None
    optimizer = optimizers.Adam(run.lr, gradient_accumulation_steps=accumulate)
    model.compile(optimizers.LossScaleOptimizer(optimizer, 256.0) if run.half else optimizer, "mse")

    class Probe(callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.first = epoch * BATCHES

        def on_train_batch_begin(self, batch, logs):
            run.act(self.first + batch)
            if (batch + 1) % run.accumulate == 0:
                run.rates.append([float(self.model.optimizer.learning_rate.value)])

    x = np.tile(X, (run.epochs, 1))
    backup = run.folder / "backup"
    epochs_done = (
        run.resume and json.loads((backup / "training_metadata.json").read_text())["epoch"]
    )
    for batch in run.spoilt:  # a resumed fit reads its data from the start
        x[(batch - epochs_done * BATCHES) * SIZE] = math.nan
    others = [callbacks.LearningRateScheduler(lambda epoch: 1.0), Probe()]
    history = model.fit(
        x,
        np.tile(Y, (run.epochs, 1)),
        SIZE,
        run.epochs,
        0,
        [callbacks.BackupAndRestore(backup), run.callback, *others],
        validation_data=(X, Y),
        validation_batch_size=len(X),
        steps_per_epoch=BATCHES,
        shuffle=False,
    ).history
    run.weights, run.logged = model.get_weights(), history["rollbacks"][-1]
    run.scale = float(model.optimizer.dynamic_scale.value) if run.half else None
    return run
