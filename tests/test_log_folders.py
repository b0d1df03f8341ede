"""Run folders as trainers leave them, and several runs side by side."""

import json

import numpy as np
import pytest

from fastslope.cli import main
from fastslope.logs import LogError, compare, plot, read_log, report
from tests.log_files import WRITERS, lines

for module in ("polars", "jiter", "google.protobuf", "google_crc32c", "tensorboard", "matplotlib"):
    pytest.importorskip(module)

STEPS = np.arange(10, 4010, 10)
TIME = np.linspace(0, 1, len(STEPS))


def curve(floor=1.0, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.05, len(STEPS))
    return (floor + 3 * np.exp(-15 * TIME) + noise).astype("f4").astype(float)


def write(path, format, losses, part=slice(None)):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = WRITERS.get(format) or lines(format)
    path.write_bytes(writer(STEPS[part].tolist(), losses[part].tolist()))


def assert_whole(log, losses):
    assert (log.losses.tolist(), log.steps.tolist()) == (losses.tolist(), STEPS.tolist())
    assert log.restarts == ()


def test_the_event_files_of_a_resumed_run_are_joined(tmp_path):
    write(tmp_path / "events.out.tfevents.999.b", "events", curve(9), slice(130))
    write(tmp_path / "events.out.tfevents.1000.a", "events", curve(), slice(100, 250))
    write(tmp_path / "events.out.tfevents.1001.a", "events", curve(), slice(250, 251))
    write(tmp_path / "events.out.tfevents.1002.a", "events", curve(), slice(251, None))
    (tmp_path / "events.out.tfevents.1003.a").touch()
    assert_whole(read_log(tmp_path), np.r_[curve(9)[:100], curve()[100:]])
    (only,) = compare(sorted(tmp_path.iterdir())[:3]).reports.values()
    assert only.log.losses.tolist() == curve()[100:].tolist()


def test_event_files_that_start_over_are_restarts(tmp_path):
    for name in "12":
        write(tmp_path / f"events.out.tfevents.{name}", "events", curve())
    assert read_log(tmp_path).restarts == (len(STEPS),)


def test_a_trainers_checkpoints_and_events_are_one_run(tmp_path):
    for end in (90, 200, 400):
        state = tmp_path / f"checkpoint-{end}0" / "trainer_state.json"
        write(state, "trainer_state.json", curve(), slice(end))
        (state.parent / "merges.txt").write_text("#version: 0.2\na b\n1 2\nlo ss\n")
        (state.parent / "config.json").write_text('{\n "depths": [2, 2, 6],\n "loss": "ce"\n}')
    write(tmp_path / "runs/May31_23-00_a/events.out.tfevents.1", "events", curve(), slice(230))
    write(tmp_path / "runs/Jun01_09-00_b/events.out.tfevents.2", "events", curve(), slice(200, 400))
    (tmp_path / "train_results.json").write_text('{\n "epoch": 3.0,\n "train_loss": 1.2\n}')
    assert_whole(read_log(tmp_path), curve())


def test_a_version_that_carries_on_the_last_is_the_same_run(tmp_path):
    write(tmp_path / "version_9/metrics.csv", "Lightning CSV", curve(), slice(200))
    write(tmp_path / "version_10/metrics.csv", "Lightning CSV", curve(), slice(200, None))
    assert_whole(read_log(tmp_path), curve())
    write(tmp_path / "version_11/metrics.csv", "Lightning CSV", curve())
    assert list(compare(tmp_path).reports) == ["version_9", "version_11"]
    with pytest.raises(LogError, match="several runs"):
        read_log(tmp_path)


def test_the_training_loss_is_found_among_other_metrics(tmp_path):
    metric = "1700000000123 {loss} {step}"
    write(tmp_path / "mlflow/metrics/train_loss", metric, curve())
    write(tmp_path / "mlflow/metrics/val_loss", metric, curve(2))
    write(tmp_path / "mlflow/metrics/accuracy", metric, curve(3))
    (tmp_path / "mlflow/loss.png").write_bytes(b"\x89PNG")
    write(tmp_path / "keras/train/events.out.tfevents.1", "events", curve())
    write(tmp_path / "keras/validation/events.out.tfevents.1", "events", curve(2))
    for folder in ("mlflow", "keras"):
        assert_whole(read_log(tmp_path / folder), curve())
    assert_whole(read_log(tmp_path / "mlflow", "accuracy"), curve(3))


def test_what_a_folder_leaves_out_is_named(tmp_path):
    with pytest.raises(LogError, match="no log of a loss"):
        read_log(tmp_path)
    (tmp_path / "b.csv").write_text("step,loss\n1,2\n2,oops\n")
    with pytest.raises(LogError, match=r"'b.csv': line 3"):
        read_log(tmp_path)
    write(tmp_path / "a.csv", "CSV", curve())
    write(tmp_path / "c.log", "name=value", curve(2), slice(50))
    notes = " ".join(read_log(tmp_path).notes)
    assert "Read 'a.csv'" in notes and "'b.csv': line 3" in notes and "'c.log'" in notes


@pytest.fixture
def sweep(tmp_path):
    runs = {"a": curve(1), "b": curve(1, seed=1), "c $x^$": curve(1.2), "_d": curve(0.5)}
    runs["_d"][300:] = np.nan
    for name, losses in runs.items():
        write(tmp_path / "sweep" / name / "metrics.csv", "CSV", losses)
    return tmp_path / "sweep"


def test_runs_are_ranked_by_their_final_levels(sweep, capsys):
    assert main(["report", str(sweep), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    runs = {run["name"]: run for run in facts["runs"]}
    other = {"a": "b", "b": "a"}[facts["best"]]
    assert (runs[other]["gap_is_real"], runs["c $x^$"]["gap_is_real"]) == (False, True)
    assert (runs["_d"]["verdict"], runs["_d"]["level"], runs["_d"]["gap"]) == (
        "diverged",
        None,
        None,
    )
    assert runs["c $x^$"]["level"] == pytest.approx(1.2, abs=0.03)
    assert runs["a"]["level_stderr"] == report(sweep / "a").level_stderr


def test_several_logs_give_one_table_and_one_plot(sweep, capsys):
    logs = [str(sweep / "a" / "metrics.csv"), str(sweep / "c $x^$"), str(sweep / "_d")]
    assert main(["report", *logs, "--plot", str(sweep / "runs.png")]) == 0
    headline, _, _, *rows = capsys.readouterr().out.splitlines()
    assert headline == "'a' ends lowest, by more than the noise."
    assert "lowest" in rows[0] and ", real" in rows[1] and "diverged" in rows[2]
    legend = plot(compare(logs), file=sweep / "runs.png").get_legend()
    assert [text.get_text().split(":")[0] for text in legend.get_texts()] == ["a", "c $x^$", "_d"]


def test_bad_sources_of_a_comparison():
    with pytest.raises(ValueError, match="no run"):
        compare([])
    with pytest.raises(TypeError, match="paths or a dict"):
        compare([[1.0, 2.0]])
