"""Runs on the back end in KERAS_BACKEND; by default JAX, whose state is the hardest to reach."""

import math
import os
from importlib.util import find_spec

import numpy as np
import pytest

import fastslope as fs

backend = os.environ.setdefault("KERAS_BACKEND", "jax" if find_spec("jax") else "torch")
pytest.importorskip(backend)
keras = pytest.importorskip("keras")
PlateauCallback = pytest.importorskip("fastslope.keras").PlateauCallback

# With inputs of zero, each batch's loss is its target.
LOSSES = np.random.default_rng(0).integers(100, 200, 10).astype("float32")


def build(learning_rate=0.5):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(learning_rate), "mae")
    return model


def fit(model, callbacks, losses=LOSSES, epochs=40, **options):
    return model.fit(
        np.zeros((len(losses), 1)), losses, 1, epochs, 0, callbacks, shuffle=False, **options
    ).history


def test_sees_each_batchs_own_loss_and_leaves_the_logs_alone():
    model, callback, logged = build(), PlateauCallback(patience=15), []
    later = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: logged.append(logs["loss"])
    )
    history = fit(model, [callback, later])
    expected = fs.PlateauScheduler(0.5, patience=15).extend(np.tile(LOSSES, 40))
    assert callback.done and callback.events == expected
    assert int(model.optimizer.iterations.value) == expected[-1].step
    assert float(model.optimizer.learning_rate.value) == pytest.approx(0.5e-3)
    assert history["loss"][:2] == pytest.approx([LOSSES.mean()] * 2)
    assert logged[:10] == pytest.approx(LOSSES.cumsum() / np.arange(1, 11))


def test_one_infinite_batch_does_not_spoil_the_rest_of_the_epoch():
    callback = PlateauCallback()
    fit(build(), [callback], np.r_[math.inf, np.ones(30), np.full(40, math.inf)])
    assert [(event.kind, event.step) for event in callback.events] == [("stop", 51)]


@pytest.mark.parametrize("monitor", [None, "loss"])
def test_resumes_with_backup_and_restore(tmp_path, monitor):
    options = {"monitor": monitor, "patience": 3 if monitor else 15}

    def interrupt(epoch, logs):
        if epoch == 3:
            raise InterruptedError

    def callbacks():
        ours = PlateauCallback(state_file=tmp_path / "plateau", **options)
        return [keras.callbacks.BackupAndRestore(tmp_path / "backup"), ours]

    whole = PlateauCallback(**options)
    fit(build(), [whole])
    for _ in range(2):  # the second run starts afresh, though the first has left its file
        with pytest.raises(InterruptedError):
            fit(build(), [*callbacks(), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)])
        model, resumed = build(), callbacks()
        fit(model, resumed[::-1])
        assert resumed[1].events == whole.events
        assert float(model.optimizer.learning_rate.value) == pytest.approx(0.5e-3)


def test_monitor_and_mistakes():
    validation = {"validation_data": (np.zeros((1, 1)), np.ones(1)), "validation_freq": 2}
    history = fit(build(), [PlateauCallback(monitor="val_loss", patience=3)], **validation)
    assert len(history["loss"]) == 24
    with pytest.raises(ValueError, match="'acc'"):
        fit(build(), [PlateauCallback(monitor="acc")])
    with pytest.warns(UserWarning, match="never saw 'val_loss'"):
        fit(build(), [PlateauCallback(monitor="val_loss")], epochs=1)
    with pytest.raises(ValueError, match="not a schedule"):
        fit(build(keras.optimizers.schedules.CosineDecay(0.1, 10)), [PlateauCallback()])


def test_a_ruined_model_overwrites_no_checkpoint(tmp_path):
    model, file = build(), tmp_path / "model.weights.h5"

    def ruin(epoch, logs):
        if epoch == 2:
            model.set_weights([np.full((1, 1), math.nan)])

    saver = keras.callbacks.ModelCheckpoint(file, save_weights_only=True)
    ours = PlateauCallback()
    fit(model, [saver, keras.callbacks.LambdaCallback(on_epoch_begin=ruin), ours])
    assert ours.done and np.isnan(model.get_weights()).all()
    model.load_weights(file)
    assert np.isfinite(model.get_weights()).all() and "save_weights" not in vars(model)


def test_a_callback_that_undoes_a_drop_is_an_error():
    constant = keras.callbacks.LearningRateScheduler(lambda epoch: 0.5)
    with pytest.raises(RuntimeError, match=r"put it back to 0\.5"):
        fit(build(), [PlateauCallback(patience=15), constant], np.ones(10))
