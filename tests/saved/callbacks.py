"""Each framework trains with a `PlateauCallback`, and leaves a checkpoint or resumes from it.

The losses are constant, so a window of 15 gives drops at steps 15, 30 and 45, and a stop at 60.
The checkpoint is of step 20.
"""

import os

import numpy as np


def lightning(folder, resume):
    import torch
    from lightning import LightningModule, Trainer

    from fastslope.lightning import PlateauCallback

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return 0 * self.weight + 1

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5)
            warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
            return [optimizer], [{"scheduler": warm_up, "interval": "step"}]

    callback, checkpoint = PlateauCallback(patience=15), folder / "lightning.ckpt"
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"accelerator": "cpu", **dict.fromkeys(quiet, False)}
    trainer = Trainer(callbacks=[callback], max_epochs=9 if resume else 2, **options)
    batches = torch.utils.data.DataLoader(range(10))
    trainer.fit(Model(), batches, ckpt_path=checkpoint if resume else None)
    trainer.save_checkpoint(checkpoint)
    del callback.log, callback.log_dict  # the model's methods, which Lightning has attached
    return callback, trainer.optimizers[0].param_groups[0]["lr"]


def transformers(folder, resume):
    import torch
    from transformers import Trainer, TrainingArguments

    from fastslope.transformers import PlateauCallback

    class Model(torch.nn.Linear):
        def forward(self, labels):
            return {"loss": 0 * self.weight.sum() + 1}

    arguments = TrainingArguments(
        str(folder),
        learning_rate=0.5,
        lr_scheduler_type="constant",
        max_steps=90 if resume else 20,
        save_steps=20,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    callback, data = PlateauCallback(patience=15), [{"labels": 0}] * 80
    trainer = Trainer(Model(1, 1), arguments, train_dataset=data, callbacks=[callback])
    trainer.train(resume_from_checkpoint=resume)
    for unneeded in [*folder.glob("*/training_args.bin"), *folder.glob("*/rng_state.pth")]:
        unneeded.unlink()
    return callback, trainer.optimizer.param_groups[0]["lr"]


def keras(folder, resume):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    from keras import Input, Sequential, layers, optimizers

    from fastslope.keras import PlateauCallback

    model = Sequential([Input((1,)), layers.Dense(1, use_bias=False)])
    model.compile(optimizers.SGD(0.5), "mae")
    model.optimizer.build(model.trainable_variables)
    if resume:
        model.load_weights(folder / "model.weights.h5")
    callback = PlateauCallback(patience=15, state_file=os.path.relpath(folder / "plateau.state"))
    model.fit(np.zeros((10, 1)), np.ones(10), 1, 9 if resume else 2, 0, [callback])
    model.save_weights(folder / "model.weights.h5")
    callback.set_model(None)
    return callback, float(model.optimizer.learning_rate.value)
