import csv
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import fastslope as fs
from fastslope.cli import main
from fastslope.logs import Log, plot, report
from tests.smoothing import from_first

TIME = np.linspace(0, 1, 2000)
SHAPES = {
    "fall": (3 - TIME, "improving"),
    "fall with a spike": (3 - TIME + 500 * (np.arange(2000) == 1950), "improving"),
    "fall after a spell of trouble": (3 - TIME + 5 * ((TIME > 0.4) & (TIME < 0.5)), "improving"),
    "level": (2 + 0 * TIME, "never learned"),
    "fall within five steps": (2 + np.exp(-1000 * TIME), "flat"),
    "late fall": (np.minimum(2, 3.6 - 2 * TIME), "improving"),
    "fall to a floor": (np.maximum(3 - 3 * TIME, 2), "flat"),
    "climb": (2 + TIME, "rising"),
    "fall and climb": (2 + 4 * (TIME - 0.6) ** 2, "rising"),
    "jump": (np.where(TIME < 0.7, 3 - TIME, 8), "diverged"),
    "late jump": (np.where(TIME < 0.98, 3 - TIME, 8), "diverged"),
    "explosion": (2 + np.exp(60 * (TIME - 0.8)), "diverged"),
    "NaN": (np.where(TIME < 0.99, 3 - TIME, np.nan), "diverged"),
    "NaN on most rows": (np.where(np.arange(2000) % 7, np.nan, 3 - TIME), "improving"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_verdicts_at_any_scale(shape, rng):
    curve, verdict = SHAPES[shape]
    losses = curve + rng.normal(0, 0.05, len(curve))
    for series in (losses, losses * 1e-9, losses - 10):
        assert report(series).verdict == verdict


@pytest.mark.parametrize("fall", [0, 3])
@pytest.mark.parametrize(("weight", "size"), [(0, 100), (0.6, 300), (0.9, 1000), (0.98, 3000)])
def test_noise_seldom_reads_as_a_trend_however_smoothed(weight, size, fall, rng):
    curve = 2 + fall * np.exp(-100 * np.linspace(0, 1, size))
    runs = [curve + from_first(rng.normal(0, 0.1, size), weight) for _ in range(300)]
    verdicts = Counter(report(losses).verdict for losses in runs)
    assert verdicts["flat"] + verdicts["never learned"] * (not fall and weight < 0.9) >= 285
    assert fall or weight or verdicts["never learned"] >= 270


@pytest.mark.parametrize("epochs", [20, 25, 40, 60])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_short_fall_that_is_slowing_down_is_improving(epochs, noise, rng):
    time = np.arange(1, epochs + 1) / epochs
    for curve in (1 / time, time**-0.5, np.exp(-6 * time)):
        assert report(curve * rng.normal(1, noise, epochs)).verdict == "improving"


def test_a_flat_verdict_bounds_the_fall_that_noise_could_hide(rng):
    results = [report(3 - 0.04 * TIME + rng.normal(0, 0.3, 2000), window=500) for _ in range(100)]
    bounds = [result.hidden_fall for result in results if result.verdict != "improving"]
    assert len(bounds) > 90 and np.quantile(bounds, 0.05) > 0.01 and np.median(bounds) < 0.25
    assert re.search(r"could be hiding +a fall of 0\.\d+ \([\d.]+%\) over 500", repr(results[0]))


@pytest.mark.parametrize("weight", [0, 0.9])
def test_the_final_levels_error_covers_the_truth(weight, rng):
    results = [report(3 - TIME + from_first(rng.normal(0, 0.3, 2000), weight)) for _ in range(200)]
    scores = np.array([(result.level - 2) / result.level_stderr for result in results])
    assert 0.7 < scores.std() < 1.5 and abs(scores.mean()) < 0.3


def test_a_resumed_run_is_not_said_to_have_never_learned(rng):
    losses, steps = rng.normal(2, 0.1, 500), np.arange(500.0)
    assert report(Log(losses, steps, step_column="step")).verdict == "never learned"
    assert report(Log(losses, 5000 + steps, step_column="step")).verdict == "flat"


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [
        ([(0.0, math.nan)], "diverged"),
        ([(0.0, math.nan)] * 30, "diverged"),
        ([(0.0, None)] * 5, "diverged"),
        ([(2.0, math.nan)] * 8, "diverged"),
        ([(2.0, math.inf)], "improving"),
    ],
)
def test_a_nan_that_the_trainer_logs_as_zero(ending, verdict, log_file):
    rows = [(loss, 1.5) for loss in (3 - TIME[::10]).tolist()] + ending
    history = [{"loss": y, "grad_norm": norm, "step": s} for s, (y, norm) in enumerate(rows)]
    for text in (json.dumps({"log_history": history}, indent=2), "\n".join(map(str, history))):
        log_file.write_text(text + "\n")
        assert report(log_file).verdict == verdict


def test_a_loss_that_falls_all_the_way_to_zero_has_not_diverged():
    assert report(np.maximum(1 - 2 * TIME, 0)).verdict == "flat"


def test_short_and_degenerate_series():
    assert report([3, 2, 1]).verdict == "too short to judge"
    assert report([3, 2, 1], window=3).verdict == "improving"
    assert report(1 - TIME, window=5000).verdict == "too short to judge"
    assert "exactly 0" in report([2.0, 1.0] + [0.0] * 50).reason
    facts = report([math.nan] * 5).as_dict()
    assert (facts["verdict"], facts["n"], facts["last"], facts["slope"]) == (
        "diverged",
        0,
        None,
        None,
    )


def test_figures_are_those_of_the_library_on_the_last_run(rng):
    losses = np.r_[9 - TIME, rng.normal(2, 0.1, 1000), rng.normal(7, 0.1, 1000)]
    steps = np.tile(np.arange(2000) * 10.0, 2)
    facts = report(Log(losses, steps, (2000,), step_column="step"), window=300).as_dict()
    run = losses[2000:]
    trend = fs.fit(run[-300:], quantile_discard=0.1, correlated=True)
    assert facts["slope"] == pytest.approx(trend.slope / 10)
    assert facts["p_decreasing"] == pytest.approx(trend.p_decreasing)
    assert facts["steps_without_decrease"] == fs.count_steps_without_decrease(run)
    events = fs.PlateauScheduler(1, patience=300).extend(run)
    assert facts["scheduler"] == [{"kind": e.kind, "step": 10 * (e.step - 1)} for e in events] != []
    assert facts["detector"] == [{"step": 10 * fs.DivergenceDetector().extend(run)[0]}]
    assert facts["restarts"] == [{"entry": 2001, "from_step": 19990, "to_step": 0}]
    assert (facts["n"], facts["last"], facts["verdict"]) == (4000, run[-1], "diverged")


@pytest.mark.parametrize("patience", [3, 20, 450])
def test_the_replay_decides_as_the_scheduler_does(patience, rng):
    for _ in range(20):
        losses = np.exp(-rng.uniform(0, 30) * TIME) + rng.standard_t(2, 2000) / 100
        losses[rng.random(2000) < rng.choice([0, 0.3])] = np.nan
        ours = report(losses, window=patience).events
        theirs = fs.PlateauScheduler(1, patience=patience).extend(losses)
        assert [(e.kind, e.step, e.lr) for e in ours] == [(e.kind, e.step, e.lr) for e in theirs]


def test_a_restart_is_no_divergence():
    losses = np.tile(3 - TIME, 2)
    result = report(Log(losses, np.tile(np.arange(2000.0), 2), (2000,)))
    assert (result.verdict, result.alarms) == ("improving", ())


def test_real_runs_diverge_only_where_they_must(logs, curves):
    with open(logs / "SOURCES.tsv") as file:
        sources = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    for source in sources:
        if source["rollback"] != "either":
            verdict = report(curves[source["file"].rsplit(".", 1)[0]]).verdict
            expected = ["diverged"] if source["rollback"] == "must" else ["improving", "flat"]
            assert verdict in expected, source["file"]


def test_clearly_falling_real_runs_are_improving(curves):
    trainers = ("llmc", "megatron", "mpl", "hf_nsllm", "repvit", "decision", "fcn", "tb_export")
    falling = [name for name in curves if name.startswith(trainers)]
    assert [report(curves[name]).verdict for name in falling] == ["improving"] * 10


def test_bad_arguments():
    for source, options, cause in [
        ([], {}, "source"),
        ([[1, 2]], {}, "source"),
        ([1, 2], {"window": 2}, "window"),
        ([1, 2], {"column": "loss"}, "column"),
    ]:
        with pytest.raises(ValueError, match=cause):
            report(source, **options)


def test_a_blow_up_does_not_flatten_the_plot(tmp_path):
    pytest.importorskip("matplotlib")
    ax = plot(np.r_[2, 1e36, 2 - TIME], file=tmp_path / "curve.png")
    assert 0.5 < ax.get_ylim()[0] < 1 and 2 < ax.get_ylim()[1] < 10
    assert [list(line.get_xdata()) for line in ax.lines if "1e+36" in line.get_label()] == [[2]]


def test_replayed_marks_do_not_look_like_events_of_the_run(tmp_path):
    pytest.importorskip("matplotlib")
    ax = plot(report(np.r_[np.ones(1500), np.full(500, 9)]), file=tmp_path / "curve.png")
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    marks = [label for label in labels if re.search("drop|stop|alarm", label)]
    assert len(marks) == 3 and all(re.match("replay: .* would", label) for label in marks)
    assert not ax.collections


def test_plot_marks_events_and_keeps_spikes(tmp_path):
    pytest.importorskip("matplotlib")
    losses = np.ones(100_000)
    losses[54_321] = 9
    events = fs.PlateauScheduler(1, patience=1000).extend(losses)
    ax = plot(losses, events, file=tmp_path / "curve.png")
    x, y = ax.lines[0].get_data()
    assert (x[np.nanargmax(y)], np.nanmax(y)) == (54_322, 9) and len(x) < 5000
    marks = {c.get_label(): [line[0, 0] for line in c.get_segments()] for c in ax.collections}
    assert marks == {"rate drop": [1000, 2000, 3000], "stop": [4000]}
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="past the losses"):
        plot(losses[:10], events)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("losses", [[1], [math.nan] * 30, [1e308, -1e308] * 20, [1] * 30 + [1e308]])
def test_plot_of_extreme_series(losses, tmp_path):
    pytest.importorskip("matplotlib")
    result = report(losses)
    json.dumps(result.as_dict(), allow_nan=False)
    ax = plot(result, file=tmp_path / "curve.png")
    assert result.verdict in ax.get_title("left").lower()


@pytest.fixture
def log_file(tmp_path):
    for module in ("polars", "jiter", "google.protobuf", "google_crc32c", "matplotlib"):
        pytest.importorskip(module)
    path = tmp_path / "log.csv"
    path.write_text("step,loss\n" + "".join(f"{10 * i},{100 - i}\n" for i in range(50)))
    return path


def command(*arguments, **options):
    line = [sys.executable, "-m", "fastslope", "report", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(line, text=True, **pipes, **options)


def test_the_report_in_words(log_file, capsys):
    with log_file.open("a") as file:
        file.write("0,nan\n" + "".join(f"{10 * i},{100 - i}\n" for i in range(1, 40)) + "40")
    assert main(["report", str(log_file)]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Improving since the last restart")
    for words in (
        "-0.1 ± 0 per step",
        "over 99.9%",
        "step 490 to 0",
        "1, the first at step 0",
        "half",
    ):
        assert words in text


def test_standard_input_with_json(log_file):
    out, errors = command("-", "--json").communicate(log_file.read_text())
    facts = json.loads(out)
    assert (facts["n"], facts["last"], facts["verdict"], errors) == (50, 51, "improving", "")


def test_a_log_large_enough_for_a_second_process(log_file):
    log_file.write_text("step,loss,note\n" + f"1,2,{'x' * 1000}\n" * 17_000)
    assert json.loads(command(log_file, "--json").communicate()[0])["n"] == 17_000
    assert "no column 'acc'" in command(log_file, "--column", "acc").communicate()[1]


def test_failures_take_one_line(log_file, capsys):
    for arguments, cause in [
        ([log_file.with_name("absent")], "No such file"),
        ([log_file.parent, "--column", "acc"], "no log of 'acc' in the folder"),
        ([log_file, "--column", "acc"], "'step', 'loss'"),
        ([log_file, "--plot", log_file.parent / "absent" / "a.png"], "No such file"),
    ]:
        assert main(["report", *map(str, arguments)]) == 1
        out, errors = capsys.readouterr()
        assert not out and cause in errors and errors.count("\n") == 1


@pytest.mark.parametrize("option", ["--window=2", "--window=x", "--plot=log.csv"])
def test_misuse(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "log.csv", option])
    assert option.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_missing_extra_says_what_to_install(tmp_path):
    (tmp_path / "polars.py").write_text("raise ModuleNotFoundError(name='polars')")
    process = command("-", env={**os.environ, "PYTHONPATH": str(tmp_path)})
    out, errors = process.communicate("1\n")
    assert not out and errors.count("\n") == 1
    assert "polars is missing" in errors and 'pip install ".[cli]"' in errors
    assert process.returncode == 1


def test_names_stay_text(log_file, capsys):
    import matplotlib

    name = "$\\oops$ <b>損 \x1b]0;x\x07 loss"
    log_file.write_text(log_file.read_text().replace("loss", name), encoding="utf-8")
    picture = log_file.with_suffix(".svg")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["report", str(log_file), "--plot", str(picture)]) == 0
    shown = "$\\oops$ <b>損 \\x1b]0;x\\x07 loss"
    assert shown in capsys.readouterr().out
    assert shown in ElementTree.parse(picture).getroot().itertext()
    main(["report", str(log_file), "--json"])
    assert json.loads(capsys.readouterr().out)["column"] == name


@pytest.fixture
def following():
    started = []

    def start(source, *options):
        # A background job ignores SIGINT, and its children would too.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        process = command(source, "--follow", "--json", *options)
        signal.signal(signal.SIGINT, handler)
        started.append((process, threading.Timer(120, process.kill)))
        started[-1][1].start()
        return process, lambda: json.loads(process.stdout.readline())

    yield start
    for process, timer in started:
        timer.cancel()
        with process:
            process.kill()


def test_follow_a_file(log_file, following):
    rows = log_file.read_text()
    log_file.write_text("")
    process, update = following(log_file)
    assert "waiting" in process.stderr.readline()
    with log_file.open("a") as file:
        print(rows + "500,50", end="", file=file, flush=True)
        assert update()["n"] == 50
        print(".5", file=file, flush=True)
        assert update()["last"] == 50.5
    log_file.unlink()
    log_file.write_text("step,loss\n1,nan\n")
    assert update()["verdict"] == "diverged"
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0


def test_follow_a_folder_that_gains_a_run(log_file, following):
    _, update = following(log_file.parent)
    assert update()["n"] == 50
    log_file.with_name("new.tmp").write_text("step,loss\n1,2\n2,nan\n")
    log_file.with_name("new.tmp").rename(log_file.with_name("new.csv"))
    assert [run["verdict"] for run in update()["runs"]] == ["improving", "diverged"]


def test_follow_standard_input_to_its_end(log_file, following):
    process, update = following("-")
    print(log_file.read_text() + "500,50", end="", file=process.stdin, flush=True)
    assert update()["n"] == 50
    process.stdin.close()
    assert (update()["n"], process.wait()) == (51, 0)


def resident_megabytes(process, field):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1000


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_following_with_a_plot_keeps_memory_level(log_file, following):
    log_file.write_text("loss\n" + "".join(f"{1 / step}\n" for step in range(1, 200_000)))
    process, update = following(log_file, "--plot", log_file.with_suffix(".png"))
    sizes = []
    for _ in range(20):
        update()
        sizes.append(resident_megabytes(process, "VmRSS"))
        with log_file.open("a") as file:
            file.write("0.000001\n")
    assert max(sizes[-5:]) - max(sizes[:10]) < 20


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_gigabyte_of_csv_takes_less_than_two(log_file, following):
    import polars as pl

    with log_file.open("wb") as file:
        for start in range(0, 30_000_000, 1_000_000):
            steps = start + np.arange(1_000_000)
            rows = pl.DataFrame({"step": steps, "lr": 3e-4, "loss": 1 / (1 + steps / 1e7)})
            rows.write_csv(file, include_header=not start)
    process, update = following(log_file)
    assert update()["n"] == 30_000_000
    assert resident_megabytes(process, "VmHWM") < 2 * log_file.stat().st_size / 1e6
    log_file.unlink()
