import math

import numpy as np
import pytest

import fastslope as fs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
PlateauCallback = pytest.importorskip("fastslope.transformers").PlateauCallback


class Recording(transformers.Trainer):
    """Adds to the model's own loss, as many trainers do."""

    penalty = staticmethod(lambda step: 1.0)

    def compute_loss(self, model, *arguments, **options):
        result = super().compute_loss(model, *arguments, **options)
        if model.training:
            result = result + self.penalty(self.state.global_step)
            vars(self).setdefault("losses", []).append(result.item())
        return result


def build(folder, callback, **options):
    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (400, 8))]
    defaults = {"max_steps": 400, "save_strategy": "no", "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(
        str(folder),
        learning_rate=1e-3,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **{**defaults, **options},
    )
    model = transformers.GPT2LMHeadModel(config)
    return Recording(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=[callback]
    )


def test_sees_each_step_and_scales_the_trainers_own_schedule(tmp_path):
    callback = PlateauCallback(patience=8)
    trainer = build(tmp_path, callback, gradient_accumulation_steps=2, lr_scheduler_type="linear")
    trainer.train()
    losses = np.reshape(trainer.losses, (-1, 2)).sum(axis=1, dtype=np.float32)
    expected = fs.PlateauScheduler(1e-3, patience=8).extend(losses)
    assert callback.done and callback.events == expected
    assert trainer.state.global_step == expected[-1].step
    linear = 1e-3 * (1 - trainer.state.global_step / 400)
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(linear / 1000)


@pytest.mark.parametrize("restore", [False, True])
def test_resumes(tmp_path, restore):
    options = {
        "save_strategy": "steps",
        "save_steps": 20,
        "restore_callback_states_from_checkpoint": restore,
    }
    runs = []
    for checkpoint in (None, str(tmp_path / "checkpoint-20")):
        trainer = build(tmp_path, PlateauCallback(patience=8), **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        runs.append((trainer.pop_callback(PlateauCallback).events, trainer.model.state_dict()))
    assert runs[0][0] == runs[1][0] and runs[0][0][0].step < 20 < runs[0][0][-1].step
    torch.testing.assert_close(runs[0][1], runs[1][1], rtol=0, atol=0)


def test_sees_the_nan_that_the_logs_hide(tmp_path):
    callback = PlateauCallback()
    trainer = build(tmp_path, callback, logging_steps=4)
    trainer.penalty = lambda step: math.nan if step >= 5 else 0.0
    trainer.train()
    assert all(math.isfinite(entry.get("loss", 0)) for entry in trainer.state.log_history)
    assert trainer.state.global_step == 25 and "NaN" in callback.events[-1].reason


def test_monitor(tmp_path):
    callback = PlateauCallback(monitor="eval_loss", patience=3, min_improvement=0.5)
    trainer = build(tmp_path, callback, eval_strategy="steps", eval_steps=2)
    trainer.evaluate()
    trainer.train()
    assert (trainer.state.global_step, callback.done) == (24, True)
