import collections
import copy
import functools
import itertools
import math
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest

import fastslope as fs
from tests.autopilot_runs import Regression, Trainer, falling, kinds
from tests.interrupts import interrupted_at


def through_a_file(run, path):
    fs.save(path, optimizer=run.optimizer, pilot=run.pilot)
    fresh = Regression(1.0)
    fs.load(path, optimizer=fresh.optimizer, pilot=fresh.pilot)
    return fresh


@pytest.mark.parametrize(
    "resume",
    [
        through_a_file,
        lambda run, _: pickle.loads(pickle.dumps(run)),
        lambda run, _: copy.deepcopy(run),
    ],
    ids=["file", "pickle", "deepcopy"],
)
def test_a_resumed_run_is_bit_identical(tmp_path, resume):
    whole, resumed = Regression(30.0, patience=300), Regression(30.0, patience=300)
    for t in range(10_000):
        poison = math.nan if t in (0, 1400) else 1.0
        event = whole.step(t, poison)
        assert resumed.step(t, poison) == event
        if event or t % 37 == 0:
            resumed = resume(resumed, tmp_path / "run.zip")
        if whole.pilot.done:
            break
    assert resumed.pilot.done
    assert resumed.pilot.events == whole.pilot.events
    assert resumed.fingerprint() == whole.fingerprint()
    reasons = " ".join(event.reason for event in whole.pilot.events)
    assert all(
        part in reasons
        for part in ("is nan", "to climb from", "to train at", "last good", "first weights")
    )


@pytest.mark.parametrize(
    "options",
    [{"restarts": 20, "steps": 390}, {"patience": 8}, {"restarts": 20, "monitor": "validation"}],
)
def test_saving_at_every_step_changes_nothing(device, rng, options):
    losses = rng.normal(size=400) + np.repeat([9, 0, 0, 0, 0, 40, 0, 0], 50)
    losses[[20, 380]] = math.nan
    whole, resumed = Trainer(**options), Trainer(**options)
    for t, loss in enumerate(device.put(losses)):
        fresh = Trainer()
        fresh.pilot.load_state_dict(resumed.pilot.state_dict())
        fresh.age, resumed = resumed.age, fresh
        for trainer in (whole, resumed):
            trainer.run([loss])
            if "monitor" in options and t % 5 == 4:
                trainer.pilot.validate(losses[t])
        assert resumed.age == whole.age
    assert resumed.pilot.events == whole.pilot.events
    assert "rollback" in kinds(whole.pilot)


@pytest.mark.parametrize("options", [{}, {"patience": 3000, "warmup": 100, "min_lr": 0.05}])
def test_a_long_patience_resumes_to_the_same_steps(rng, options):
    losses = rng.normal(size=25_000) + 5 * np.exp(-np.arange(25_000) / 1000)
    whole, resumed = Trainer(**options).run(losses), Trainer(**options)
    for part in np.array_split(losses, 97):
        resumed.run(part).pilot.load_state_dict(resumed.pilot.state_dict())
    assert resumed.pilot.events == whole.pilot.events
    assert whole.pilot.done


def reloaded(saved, path, example=()):
    """What `restore` receives after `saved` has been through a file."""
    got = []
    pilots = [
        fs.Autopilot(types.SimpleNamespace(lr=1.0), save=save, restore=got.append)
        for save in (lambda: saved, lambda: example)
    ]
    fs.save(path, pilot=pilots[0])
    fs.load(path, pilot=pilots[1])
    pilots[1].step(math.nan)
    return got[0]


def test_a_callbacks_state_keeps_its_types_in_a_file(tmp_path):
    saved = {0: (np.ones(2, np.float32), [np.int8(3), None]), "$array": np.float64(1), "s": "x"}
    assert repr(reloaded(saved, tmp_path / "pilot.zip")) == repr(saved)
    with pytest.raises(TypeError, match=r"save\(\) returned a set"):
        reloaded({1}, tmp_path / "pilot.zip")


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_bfloat16_and_jax_arrays_go_through_a_file(tmp_path, library):
    xp, half = pytest.importorskip(library), pytest.importorskip("ml_dtypes").bfloat16
    saved = [xp.asarray([1.5, 3e38], dtype=half), xp.arange(2)]
    assert repr(reloaded(saved, tmp_path / "pilot.zip")) == repr(saved)


def test_a_torch_state_dict_goes_through_a_file(tmp_path):
    torch = pytest.importorskip("torch")
    saved = torch.nn.BatchNorm1d(3).state_dict()
    torch.testing.assert_close(reloaded(saved, tmp_path / "pilot.zip"), saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["run", "steps"], -1),
        (["unread", "losses"], np.zeros(99)),
        (["run", "progress", "levels"], np.zeros(1, int)),
        (["run", "options", "patience"], 1),
        (["run", "detector", "calm"], "text"),
        (["run", "snapshots", "spare"], 2),
        (["run", "snapshots", "slots"], [None, None]),
        (["run", "events"], [{}]),
    ],
)
def test_damaged_state_is_refused_and_changes_nothing(path, value):
    state = Trainer(lr=5.0).run([1.0] * 200).pilot.state_dict()
    functools.reduce(dict.get, path[:-1], state)[path[-1]] = value
    pilot = Trainer().run([2.0] * 70).pilot
    before = pilot.state_dict()
    with pytest.raises(ValueError, match=r"state|patience"):
        pilot.load_state_dict(state)
    np.testing.assert_equal(pilot.state_dict(), before)


def test_snapshots_of_other_weights_are_refused():
    small, large = (fs.Autopilot(fs.SGD(np.zeros(size), lr=1.0)) for size in (2, 3))
    with pytest.raises(ValueError, match="shape"):
        large.load_state_dict(small.state_dict())


KILLED = """
import os, sys
import numpy as np
import fastslope as fs
from tests.autopilot_runs import Trainer

write = np.lib.format.write_array
def write_and_die(*args, **options):
    write(*args, **options)
    os._exit(9)

np.lib.format.write_array = write_and_die
fs.save(sys.argv[1], pilot=Trainer().run([1.0] * 50).pilot)
"""


def test_a_process_killed_while_saving_leaves_the_earlier_file(tmp_path, pytestconfig):
    path = tmp_path / "pilot.zip"
    fs.save(path, pilot=Trainer().run([math.nan]).pilot)
    killed = subprocess.run([sys.executable, "-c", KILLED, path], cwd=pytestconfig.rootpath)
    assert killed.returncode == 9
    pilot = Trainer().pilot
    fs.load(path, pilot=pilot)
    assert kinds(pilot) == ["rollback"]


def test_named_tuples_get_their_classes_from_the_loaders_own_state(tmp_path):
    moments = collections.namedtuple("Moments", "count mean")
    found = reloaded([moments(3, (4,))], tmp_path / "pilot.zip", example={"a": moments(0, ())})
    assert (found, type(found[0])) == ([(3, (4,))], moments)
    with pytest.raises(ValueError, match=r"holds a Moments\(count, mean\)"):
        reloaded(moments(3, 4), tmp_path / "pilot.zip")


def test_a_pickle_holds_whatever_save_returns():
    trainer = Trainer()
    trainer.age = {1, 2}
    trainer.pilot = fs.Autopilot(trainer.optimizer, save=trainer.save, restore=trainer.restore)
    twin = pickle.loads(pickle.dumps(trainer))
    twin.age = None
    twin.pilot.step(math.nan)
    assert twin.age == {1, 2}


@pytest.mark.parametrize(("restarts", "loss"), [(0, math.nan), (20, math.nan), (0, 2.0)])
def test_ctrl_c_finds_a_step_not_begun_or_complete(restarts, loss):
    def seen(trainer):
        return repr((trainer.age, trainer.optimizer.lr, trainer.pilot.state_dict()))

    before = Trainer(restarts=restarts).run(falling(63))
    after = copy.deepcopy(before)
    after.pilot.step(loss)
    outcomes = {seen(before), seen(after)}
    for line in itertools.count(step=3):
        trainer = copy.deepcopy(before)
        if not interrupted_at(line, functools.partial(trainer.pilot.step, loss)):
            break
        assert seen(trainer) in outcomes
    assert line > 50
