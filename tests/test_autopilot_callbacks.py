"""`AutopilotCallback` does the same in each framework."""

import os
import pickle
import types

import numpy as np
import pytest

import fastslope as fs
from tests import piloted_runs
from tests.piloted_runs import Run, killed_at

pytestmark = pytest.mark.filterwarnings("ignore")
UNTRAINED = Run(None, None, weights=piloted_runs.FIRST).loss


@pytest.fixture(params=["lightning", "transformers", "keras"])
def fit(request, tmp_path):
    """`fit(pilot=its options, **a Run's)`."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    callback = pytest.importorskip(f"fastslope.{request.param}").AutopilotCallback

    def fit(pilot=None, **options):
        options = {"folder": tmp_path, "callback": callback(**pilot or {}), **options}
        return getattr(piloted_runs, request.param)(Run(**options))

    fit.callback, fit.framework = callback, request.param
    return fit


def kinds(run):
    return [event.kind for event in run.callback.events]


def test_it_finds_a_rate_and_anneals_to_the_trainers_last_step(fit):
    run = fit(lr=10.0, epochs=20, accumulate=2)
    events, rates = run.callback.events, np.array(run.rates)
    assert (events[-1].kind, events[-1].step, len(rates)) == ("stop", 200, 200)
    assert run.logged == kinds(run).count("rollback") > 1
    assert run.loss < UNTRAINED / 10
    # The rate that was announced is the one that was used, whatever the framework's schedule says.
    chosen = [event for event in events if event.kind == "rollback"][-1]
    peak = float(chosen.reason.split()[-1])
    assert rates[chosen.step :, 0].max() == pytest.approx(peak, rel=1e-2)
    assert rates[chosen.step, 0] == pytest.approx(chosen.lr, rel=1e-6)
    assert rates[-1, 0] < peak / 20
    np.testing.assert_allclose(rates[:, -1], rates[:, 0] / 3 ** (rates.shape[1] - 1))


def test_a_run_killed_in_its_search_and_again_later_resumes_as_the_same_run(fit, tmp_path):
    whole = fit(folder=tmp_path / "whole", spoilt=[145])
    for batch in (25, 143):
        with pytest.raises(InterruptedError):
            fit(act=killed_at(batch), resume=batch > 25)
    resumed = fit(resume=True, spoilt=[145])
    assert resumed.rates == whole.rates[140:]
    assert list(map(str, resumed.callback.events)) == list(map(str, whole.callback.events))
    np.testing.assert_equal(resumed.weights, whole.weights)


def test_a_nan_batch_is_rolled_back_unless_the_scaler_has_skipped_it(fit, tmp_path):
    plain = fit({"restarts": 0}, spoilt=[70])
    assert [event.step for event in plain.callback.events if event.kind == "rollback"] == [71]
    half = fit({"restarts": 0}, spoilt=[70], half=True, folder=tmp_path / "half")
    assert "rollback" not in kinds(half) and half.scale == 128
    assert max(plain.loss, half.loss) < UNTRAINED / 2


def test_a_rollback_brings_back_the_scale(fit):
    run = fit({"restarts": 0}, spoilt=range(70, 75), half=True)
    assert "rollback" in kinds(run) and run.scale == 256


def test_the_best_validated_weights_are_back_at_the_end(fit):
    callback, losses = fit.callback(monitor="validation", restarts=0), []
    validate = callback._validate

    def worse_at_the_end(metrics):
        name = "eval_loss" if fit.framework == "transformers" else "val_loss"
        losses.append(float(metrics[name]))
        validate({name: losses[-1] + (len(losses) > 3)})

    callback._validate = worse_at_the_end
    run = fit(callback=callback, epochs=6)
    assert callback.done and len(losses) == 6 and losses[-1] < losses[2]
    assert run.loss == pytest.approx(losses[2], rel=1e-5)


def test_finish_anneals_and_ends_the_fit(fit):
    callback = fit.callback(restarts=0)
    run = fit(callback=callback, act=lambda batch: batch == 50 and callback.finish(15))
    assert len(run.rates) == 65 and run.rates[-1][0] < 0.01 / 10
    assert pickle.loads(pickle.dumps(callback.state_dict()))["pilot"] is None
    with pytest.raises(RuntimeError, match="in progress"):
        callback.finish()


def test_a_larger_budget_starts_anew_from_the_checkpoint(fit, caplog):
    with pytest.raises(InterruptedError):
        fit({"restarts": 0}, epochs=4, act=killed_at(65))
    run = fit({"restarts": 0}, epochs=8, resume=True)
    assert "starts anew" in caplog.text and run.callback.done
    assert len(run.rates) == 100 and max(run.rates)[0] == pytest.approx(0.01)


@pytest.mark.parametrize("state", ["diverging", "searching"])
def test_doubtful_weights_displace_no_checkpoint(fit, tmp_path, state, monkeypatch):
    def saved():
        files = (path for path in tmp_path.rglob("*") if path.suffix in (".ckpt", ".h5", ".pt"))
        return {path: path.read_bytes() for path in files}

    slow_to_act = fs.DivergenceDetector(patience=500)
    with pytest.raises(InterruptedError):
        fit({"restarts": 0, "detector": slow_to_act}, act=killed_at(65))
    good = saved()
    if state == "diverging":
        monkeypatch.setattr(piloted_runs, "Y", piloted_runs.Y + 100)
    with pytest.raises(InterruptedError):
        fit(resume=True, epochs=10 if state == "diverging" else 12, act=killed_at(81))
    assert good and saved() == good


def test_bad_options_are_refused_at_once(fit):
    for options, error in [
        ({"steps": 0}, ValueError),
        ({"lr": 0.1}, TypeError),
        ({"x": 1}, TypeError),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            fit.callback(**options)


def test_the_trainer_logs_the_rate_in_use_and_keeps_snapshots_out_of_its_json(tmp_path):
    callback = pytest.importorskip("fastslope.transformers").AutopilotCallback()
    options = {"logging_steps": 1, "restore_callback_states_from_checkpoint": True}
    run = Run(tmp_path, callback, act=killed_at(50), options=options)
    with pytest.raises(InterruptedError):
        piloted_runs.transformers(run)
    logged = [row["learning_rate"] for row in run.trainer.state.log_history if "loss" in row]
    assert logged == [rates[0] for rates in run.rates]
    assert "Autopilot" not in (tmp_path / "checkpoint-40" / "trainer_state.json").read_text()
    assert (tmp_path / "checkpoint-40" / "autopilot.state").exists()


def test_setups_that_cannot_be_rolled_back_are_refused_at_the_start(tmp_path, monkeypatch):
    pytorch = pytest.importorskip("lightning.pytorch")
    callback = pytest.importorskip("fastslope.lightning").AutopilotCallback()
    trainer = types.SimpleNamespace(strategy=pytorch.strategies.FSDPStrategy())
    with pytest.raises(ValueError, match="FSDPStrategy"):
        callback.setup(trainer, None, "fit")

    transformers = pytest.importorskip("transformers")
    from fastslope.transformers import AutopilotCallback

    class Deep(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            run.trainer.is_deepspeed_enabled = True

    run = Run(tmp_path, AutopilotCallback())
    monkeypatch.setattr(
        "transformers.trainer.DEFAULT_CALLBACKS", [transformers.DefaultFlowCallback, Deep]
    )
    with pytest.raises(ValueError, match="DeepSpeed"):
        piloted_runs.transformers(run)
    assert run.rates == []
