"""What holds for every stateful class, and for the files that they are saved in."""

import copy
import functools
import io
import itertools
import json
import pickle
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fastslope as fs
from fastslope._core.state import Stateful
from fastslope._core.state_file import _read
from tests.interrupts import interrupted_at
from tests.saved.compare import assert_close

VERSION_1 = Path(__file__).parent / "fixtures" / "version1.state"


def weights():
    return np.linspace(-1, 1, 7, dtype=np.float32)


def make_all():
    adam = fs.AdamW({"a": weights(), "b": weights()}, 0.01, average=fs.EMA(0.9), clip_norm=1.0)
    return {
        "total": fs.RunningTrend(),
        "window": fs.RunningTrend(20, quantile_discard=0.1),
        "quantile": fs.RunningQuantile(0.3),
        "scheduler": fs.PlateauScheduler(0.1, patience=90, warmup=5),
        "detector": fs.DivergenceDetector(),
        "adamw": adam,
        "pilot": fs.Autopilot(adam, patience=120),
        "sgd": fs.SGD(weights(), 0.01, momentum=0.9),
        "adam": fs.Adam(weights(), 0.01),
        "adagrad": fs.AdaGrad(weights(), 0.01),
        "rmsprop": fs.RMSProp(weights(), 0.01),
        "svrg": fs.SVRG(weights(), 0.01),
        "ema": fs.EMA(0.9),
        "polyak": fs.Polyak(warmup=3),
        "swa": fs.SWA(every=7, window=3),
    }


def advance(objects, start, stop):
    for step in range(start, stop):
        loss, array = (step * 7919 % 101) / 101, weights() * np.float32(step % 5 - 1)
        for item in objects.values():
            if isinstance(item, fs.SVRG):
                if step % 100 == 0:
                    item.anchor(array)
                item.step(array, weights())
            elif isinstance(item, fs.Optimizer):
                item.step({"a": array, "b": array} if item is objects.get("adamw") else array)
            elif hasattr(item, "update"):
                item.update(array)
            else:
                (item.push if hasattr(item, "push") else item.step)(loss)
    return objects


def states(objects):
    return {name: item.state_dict() for name, item in objects.items()}


@pytest.fixture(scope="module")
def trained():
    return advance(make_all(), 0, 300)


def test_every_stateful_class_is_covered():
    public = {getattr(fs, name) for name in fs.__all__} - {fs.Optimizer}
    stateful = {item for item in public if isinstance(item, type) and issubclass(item, Stateful)}
    assert stateful == {type(item) for item in make_all().values()}


def through_a_file(objects, path):
    fs.save(path, **objects)
    fs.load(path, **(fresh := make_all()))
    return fresh


@pytest.mark.parametrize(
    "clone",
    [through_a_file, lambda o, _: copy.deepcopy(o), lambda o, _: pickle.loads(pickle.dumps(o))],
)
def test_a_resumed_run_is_bit_identical(trained, clone, tmp_path):
    before = states(trained)
    resumed = advance(clone(trained, tmp_path / "run"), 300, 450)
    np.testing.assert_equal(states(resumed), states(advance(make_all(), 0, 450)))
    np.testing.assert_equal(states(trained), before)
    assert all(repr(item).startswith(f"{type(item).__name__}(") for item in resumed.values())


def as_format_1(state, old):
    """Without the keys that later formats have added."""
    if not isinstance(old, dict):
        return state
    return {key: 1 if key == "format" else as_format_1(state[key], old[key]) for key in old}


def test_format_version_1_opens_whole():
    """The file is `advance(make_all(), 0, 300)` as first released. Never write it again."""
    fs.load(VERSION_1, **(objects := make_all()))
    old, pilot = _read(VERSION_1), objects["pilot"]
    old_pilot = old.pop("pilot")  # whose layout is new
    assert_close(as_format_1(states(objects), old), old)
    assert pilot.lr == old_pilot["lr"]
    assert [event.reason for event in pilot.events] == [e["reason"] for e in old_pilot["events"]]
    assert [event.step for event in objects["scheduler"].extend([1.0] * 300)] == [365]
    assert advance(objects, 300, 310)["sgd"].steps == 310


def test_damaged_files_are_refused_or_read_rightly(trained, tmp_path, rng):
    path = tmp_path / "run"
    fs.save(path, **trained)
    whole, fresh, refused = path.read_bytes(), states(make_all()), 0
    for trial, at in enumerate(rng.integers(len(whole), size=120)):
        flipped = whole[:at] + bytes([whole[at] ^ 1 << trial % 8]) + whole[at + 1 :]
        path.write_bytes(flipped if trial % 4 else whole[:at])
        objects, expected = make_all(), states(trained)
        try:
            fs.load(path, **objects)
        except ValueError as error:
            assert "truncated or damaged" in str(error)
            expected, refused = fresh, refused + 1
        np.testing.assert_equal(states(objects), expected)
    assert refused > 80


def leaves(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from leaves(value)


@pytest.mark.parametrize("name", make_all())
def test_a_state_with_any_field_spoilt_is_refused_whole_or_is_usable(trained, name):
    state = trained[name].state_dict()
    for holder, key in list(leaves(state)):
        original = holder[key]
        for spoilt in ("text", -(2**62), np.zeros(3)):
            holder[key] = spoilt
            item = make_all()[name]
            before = item.state_dict()
            try:
                item.load_state_dict(state)
            except ValueError:
                np.testing.assert_equal(item.state_dict(), before)
            else:
                try:
                    advance({name: item}, 0, 3)
                except ValueError as error:  # a new average learns only now what it averages
                    assert "differ in structure" in str(error)
        holder[key] = original


def test_foreign_files(tmp_path):
    running = fs.RunningTrend()
    np.savez(tmp_path / "arrays.npz", running=np.ones(3))
    (tmp_path / "pickle").write_bytes(pickle.dumps(running))
    for name in ("arrays.npz", "pickle"):
        with pytest.raises(ValueError, match="not a fastslope state file"):
            fs.load(tmp_path / name, running=running)
    with zipfile.ZipFile(tmp_path / "later", "w") as archive:
        archive.writestr("fastslope.json", json.dumps({"format": 99, "objects": {}}))
    with pytest.raises(ValueError, match="format version 99"):
        fs.load(tmp_path / "later", running=running)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"missing": fs.RunningTrend()}, "no object named 'missing'"),
        ({"quantile": fs.RunningTrend()}, "of a RunningQuantile, not of a RunningTrend"),
        ({"window": fs.RunningTrend(21)}, "window=20"),
    ],
)
def test_load_is_all_or_nothing(trained, tmp_path, second, cause):
    fs.save(tmp_path / "run", **trained)
    total = fs.RunningTrend()
    with pytest.raises(ValueError, match=cause):
        fs.load(tmp_path / "run", total=total, **second)
    assert total.trend().n == 0


def test_an_array_that_declares_more_than_it_holds_is_refused(tmp_path):
    header = io.BytesIO()
    absurd = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(header, absurd)
    with zipfile.ZipFile(tmp_path / "run", "w") as archive:
        archive.writestr("fastslope.json", json.dumps({"format": 1, "objects": {"$array": 0}}))
        archive.writestr("0.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"0.npy declares float64 of shape \(10000000, 10000000\)"):
        fs.load(tmp_path / "run", total=fs.RunningTrend())


def test_an_interrupted_load_is_all_or_nothing(trained, tmp_path):
    def some(objects):
        return {name: objects[name] for name in ("window", "adamw", "pilot", "ema")}

    fs.save(tmp_path / "run", **some(trained))
    outcomes, seen = [pickle.dumps(states(some(o))) for o in (make_all(), trained)], set()
    for line in itertools.count(0, 37):
        objects = some(make_all())
        if not interrupted_at(line, functools.partial(fs.load, tmp_path / "run", **objects)):
            break
        loaded = objects["ema"].updates > 0
        np.testing.assert_equal(states(objects), pickle.loads(outcomes[loaded]))
        seen.add(loaded)
    assert seen == {False, True}


@pytest.mark.parametrize("name", make_all())
def test_what_is_saved_after_an_interrupted_step_loads(name):
    """The steps are those around which blocks fill, windows grow and tests fall due."""
    objects, loader, step = {name: make_all()[name]}, make_all()[name], 0
    for later in (7, 31, 63, 64, 94, 127, 255, 256):
        before, step = advance(objects, step, later)[name].state_dict(), later
        for line in itertools.count():
            objects[name].load_state_dict(before)
            if not interrupted_at(line, functools.partial(advance, objects, step, step + 1)):
                break
            loader.load_state_dict(saved := objects[name].state_dict())
            np.testing.assert_equal(loader.state_dict(), saved)
        objects[name].load_state_dict(before)


def test_a_users_attributes_are_copied_with_a_subclass():
    class Named(fs.RunningTrend):
        def __init__(self, name):
            super().__init__(window=5)
            self._name = name

    original = Named("loss")
    original.extend([3, 2, 1])
    for twin in (copy.copy(original), copy.deepcopy(original)):
        twin.push(0)
        assert (type(twin), twin._name, twin.trend().n, original.trend().n) == (Named, "loss", 4, 3)


KILLED_WHILE_WRITING = """
import os, signal, sys, numpy, fastslope
numpy.lib.format.write_array = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
fastslope.save(sys.argv[1], total=fastslope.RunningTrend())
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_save_leaves_the_earlier_file(trained, tmp_path):
    path = tmp_path / "run"
    fs.save(path, total=trained["total"])
    earlier = path.read_bytes()
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, path])
    assert killed.returncode == -signal.SIGKILL
    assert path.read_bytes() == earlier
