import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import fastslope as fs

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def test_jax_recovers_from_too_high_a_rate_and_stops():
    pytest.importorskip("optax")
    example = runpy.run_path(str(EXAMPLES / "train_jax.py"))
    weights, pilot = example["train"]()
    assert (pilot.events[0].kind, pilot.events[-1].kind) == ("rollback", "stop")
    # Closer than the least-squares fit of one batch would be.
    np.testing.assert_allclose(weights, example["TRUE_WEIGHTS"], atol=example["NOISE"] / 8)


def test_the_jax_pilot_resumes_from_a_file(tmp_path):
    pytest.importorskip("optax")
    example = runpy.run_path(str(EXAMPLES / "train_jax.py"))
    runs = [example["Run"](lr) for lr in (0.01, 5.0)]
    pilots = [fs.Autopilot(run, restarts=0, save=run.save, restore=run.restore) for run in runs]
    first, second = runs
    for step in range(150):
        first.weights, first.moments, loss = example["update"](*first.save(), first.lr, step)
        pilots[0].step(float(loss))
    fs.save(tmp_path / "pilot.zip", pilot=pilots[0])
    fs.load(tmp_path / "pilot.zip", pilot=pilots[1])
    assert pilots[0].step(np.nan) == pilots[1].step(np.nan)
    assert second.weights.any()
    assert len({repr(example["update"](*run.save(), run.lr, 0)) for run in runs}) == 1


def test_dask_processes_give_the_fit_of_the_whole(rng, monkeypatch):
    array = pytest.importorskip("dask.array")
    monkeypatch.syspath_prepend(EXAMPLES)
    from fit_dask import fit

    series = 1e6 + rng.normal(size=40_000) - 1e-6 * np.arange(40_000)
    series[[0, 1499, 1500]] = np.nan
    trend = fit(array.from_array(series, 1500), scheduler="processes", num_workers=2)
    whole = fs.fit(series)
    assert (trend.n, trend.nonfinite) == (39_997, 3)
    for name in ("slope", "intercept", "stderr", "p_decreasing"):
        assert getattr(trend, name) == pytest.approx(getattr(whole, name), rel=1e-6)


def test_two_mpi_ranks_train_as_one_does():
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")
    if not (mpiexec and find_spec("mpi4py")):
        pytest.skip("needs mpi4py and an MPI")
    command = [sys.executable, EXAMPLES / "train_mpi.py"]
    one, two = (
        subprocess.run(launch + command, capture_output=True, text=True, check=True, timeout=300)
        for launch in ([], [mpiexec, "-host", "127.0.0.1:2", "-n", "2"])
    )
    assert one.stdout == two.stdout and ": rollback: " in two.stdout
    assert float(two.stdout.split()[-1]) < 0.05


def test_the_fine_tune_survives_a_nan_batch(tmp_path):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLES / "fine_tune.py"))
    callback = example["AutopilotCallback"]()
    try:
        trainer = example["build"](tmp_path, 3e-4, [callback], steps=30)
    except OSError:
        pytest.skip("the pretrained model cannot be downloaded")
    example["spoil_batch"](trainer, 20)
    trainer.train()
    assert ("rollback", 21) in [(event.kind, event.step) for event in callback.events]
    assert callback.done and trainer.evaluate(trainer.eval_dataset[:128])["eval_loss"] < 2.1
