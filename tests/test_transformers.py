import math

import numpy as np
import pytest

import fastslope as fs
from tests.trainer_runs import build, torch

PlateauCallback = pytest.importorskip("fastslope.transformers").PlateauCallback


def test_sees_each_step_and_scales_the_trainers_own_schedule(tmp_path):
    callback = PlateauCallback(patience=8)
    trainer = build(tmp_path, callback, gradient_accumulation_steps=2, lr_scheduler_type="linear")
    trainer.train()
    losses = np.reshape(trainer.losses, (-1, 2)).sum(axis=1, dtype=np.float32)
    expected = fs.PlateauScheduler(1e-3, patience=8).extend(losses)
    assert [(e.kind, e.trend) for e in callback.events] == [(e.kind, e.trend) for e in expected]
    true_rates = [event.lr * (1 - event.step / 400) for event in expected]
    assert [event.lr for event in callback.events] == pytest.approx(true_rates)
    logged = [row["fastslope/drop"] for row in trainer.state.log_history if "fastslope/drop" in row]
    assert logged == pytest.approx(true_rates[:-1])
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


def test_no_decision_falls_within_the_warm_up(tmp_path):
    callback = PlateauCallback(patience=5, min_improvement=0.5)
    options = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 30, "logging_steps": 1}
    trainer = build(tmp_path, callback, **options)
    trainer.train()
    assert [event.step for event in callback.events] == [33, 38, 43, 48]
    logged = {
        row["step"]: row["learning_rate"] for row in trainer.state.log_history if "loss" in row
    }
    assert [logged[33], logged[34], logged[39]] == pytest.approx([1e-3, 1e-4, 1e-5])


@pytest.mark.parametrize("ruined_at", [12, 20])
def test_a_ruined_run_leaves_its_last_finite_checkpoint(tmp_path, ruined_at):
    options = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 1}
    trainer = build(tmp_path, PlateauCallback(), **options)
    trainer.model.lm_head.weight.register_hook(
        lambda grad: grad * math.nan if trainer.state.global_step + 1 == ruined_at else grad
    )
    trainer.train()
    assert trainer.state.global_step == ruined_at + 20
    assert [folder.name for folder in tmp_path.iterdir()] == ["checkpoint-10"]
