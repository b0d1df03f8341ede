"""Saving, copying and rolling back optimizers and averages."""

import copy
import gc
import itertools
import pickle
import weakref

import numpy as np
import pytest

import fastslope as fs
from tests.interrupts import interrupted_at
from tests.optimizer_oracle import BFLOAT16, Lion, assert_same_state

SHAPES = {"w": (3, 5), "b": ()}
SETUPS = {
    "adamw": (np.float32, lambda w: fs.AdamW(w, 0.1, clip_norm=1.0, average=fs.EMA(0.9))),
    "half": (BFLOAT16, lambda w: Lion(w, state_dtype="bfloat16", seed=3, average=fs.SWA(window=3))),
    "svrg": (np.float64, lambda w: fs.SVRG(w, 0.1)),
}


class Run:
    def __init__(self, device, name):
        self.device, (self.dtype, self.make) = device, SETUPS[name]

    def arrays(self, seed):
        rng = np.random.default_rng(seed)
        return {n: self.device.put(rng.normal(size=s), self.dtype) for n, s in SHAPES.items()}

    def new(self, steps=(), seed=1000):
        return self.advance(self.make(self.arrays(seed)), steps)

    def advance(self, optimizer, steps):
        for step in steps:
            if not isinstance(optimizer, fs.SVRG):
                optimizer.step(self.arrays(step))
                continue
            if step % 7 == 0:
                optimizer.anchor(self.arrays(step + 100))
            optimizer.step(self.arrays(step), self.arrays(step + 200))
        return optimizer


@pytest.fixture(params=SETUPS)
def run(request, device):
    return Run(device, request.param)


def test_a_resumed_run_is_bit_identical(run, tmp_path):
    first = run.new(range(66))
    first.lr, first.weight_decay = 0.05, 0.0
    fs.save(tmp_path / "state", optimizer=first)
    loaded = run.new(range(2), seed=1001)
    fs.load(tmp_path / "state", optimizer=loaded)
    others = [loaded, pickle.loads(pickle.dumps(first)), copy.deepcopy(first)]
    run.advance(first, range(66, 72))
    for other in others:
        assert other.steps == 66
        assert_same_state(run.advance(other, range(66, 72)), first)


def test_a_snapshot_restores_all_but_the_rate(run):
    optimizer = run.new(range(3))
    snapshot, before = optimizer._snapshot(), optimizer.state_dict()
    with run.device.never_waiting():
        snapshot.capture()
    for _ in range(2):
        run.advance(optimizer, range(3, 70)).lr = 0.5
        with run.device.never_waiting():
            snapshot.restore()
        assert_same_state(optimizer, {**before, "lr": 0.5})
    assert snapshot.nbytes >= 16 * np.dtype(run.dtype).itemsize


def test_a_snapshot_is_saved_and_loaded(run):
    optimizer = run.new(range(3))
    snapshot, before = optimizer._snapshot(), optimizer.state_dict()
    snapshot.capture()
    run.advance(optimizer, range(3, 5))
    fresh = run.new()
    loaded = fresh._snapshot()
    loaded._prepare(snapshot._state())()
    loaded.restore()
    assert_same_state(fresh, before)


def test_a_model_copied_with_its_optimizer_stays_tied_to_it():
    weights = [np.zeros(2)]
    copied, optimizer = copy.deepcopy((weights, fs.SGD(weights, lr=1.0)))
    optimizer.step([np.ones(2)])
    assert copied[0].tolist() == [-1, -1] and not weights[0].any()


def test_a_shallow_copy_outlives_the_original():
    original = fs.SGD(np.zeros(2), lr=1.0, momentum=0.5, average=fs.Polyak())
    original.step(np.ones(2))
    shallow, gone = copy.copy(original), weakref.ref(original)
    gc.disable()
    del original
    gc.enable()
    assert gone() is None  # at once: moments can be gigabytes
    shallow.step(np.ones(2))
    assert shallow.average.value.tolist() == [-1.75, -1.75]


def test_state_ignores_the_order_of_keys_and_of_memory(rng):
    a, b = rng.normal(size=(2, 3, 4))
    first = fs.Adam({"a": a.copy(), "b": b.copy()})
    first.step({"a": b, "b": a})
    second = fs.Adam({"b": np.zeros((3, 4), order="F"), "a": np.zeros((3, 4))})
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        optimizer.step({"a": a, "b": b})
    assert_same_state(first, second)


@pytest.mark.parametrize("window", [None, 3])
def test_a_new_average_takes_its_shapes_from_state(device, rng, window):
    first, values = fs.SWA(decay=0.9, window=window), rng.normal(size=(70, 2, 3)).astype("f4")
    for value in values[:-1]:
        first.update({"w": device.put(value)})
    loaded = fs.SWA(window=window)
    loaded.load_state_dict(first.state_dict())
    assert loaded.value["w"] == pytest.approx(device.get(first.value["w"]))
    copied = pickle.loads(pickle.dumps(first))
    for average in (first, loaded, copied):
        average.update({"w": device.put(values[-1])})
        assert_same_state(average, first)
    first.load_state_dict(fs.SWA(window=window).state_dict())
    assert first.count == 0


def paths(tree, path=()):
    children = tree.items() if type(tree) is dict else enumerate(tree) if type(tree) is list else ()
    for key, child in children:
        yield (*path, key)
        yield from paths(child, (*path, key))


@pytest.mark.parametrize("junk", ["text", -1, np.full((2, 1), -1), np.ones(5, np.float32), [[]]])
@pytest.mark.parametrize("window", [None, 2])
def test_damage_to_any_field_is_refused_and_changes_nothing(junk, window):
    def trained(steps):
        optimizer = fs.SGD([np.ones(3), np.ones(2)], momentum=0.5, average=fs.SWA(window=window))
        for _ in range(steps):
            optimizer.step([np.ones(3), np.ones(2)])
        return optimizer

    source, target, average = trained(3), trained(1), fs.SWA(window=window)
    for loader, good in ((target, source.state_dict()), (average, source.average.state_dict())):
        before = loader.state_dict()
        for *parents, last in paths(good):
            if loader is average and parents == ["arrays", "keys"] and type(junk) in (str, int):
                continue  # it could be a dict's key
            state = node = copy.deepcopy(good)
            for key in parents:
                node = node[key]
            node[last] = junk
            with pytest.raises(ValueError):
                loader.load_state_dict(state)
            assert_same_state(loader, before)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: fs.AdamW(np.ones(2)), "of a AdamW"),
        (lambda: Lion(np.ones(2)), "of a Lion"),
        (lambda: fs.Adam(np.ones(3)), "shapes"),
        (lambda: fs.Adam(np.ones(2, np.float32)), "dtypes"),
        (lambda: fs.Adam(np.ones(2), state_dtype="bfloat16"), "state_dtype"),
        (lambda: fs.Adam(np.ones(2), average=fs.Polyak()), "average"),
    ],
)
def test_state_of_another_optimizer_is_refused(other, message):
    with pytest.raises(ValueError, match=message):
        fs.Adam(np.ones(2)).load_state_dict(other().state_dict())


def test_svrg_keeps_its_first_anchor_through_a_rollback_to_the_start():
    weights = np.ones(2)
    optimizer = fs.SVRG(weights, lr=3.0)
    pilot = fs.Autopilot(optimizer, restarts=0)
    optimizer.anchor(weights.copy())
    for _ in range(200):
        loss = weights @ weights / 2
        optimizer.step(weights.copy(), optimizer.anchor_weights.copy())
        pilot.step(loss)
    assert pilot.events[0].kind == "rollback"
    assert loss < 1e-9


def test_an_interrupted_rollback_is_all_or_nothing():
    optimizer, grads = fs.SGD([np.ones(2), np.ones(3)], 1.0, momentum=0.5), [np.ones(2), np.ones(3)]
    snapshot, states, seen = optimizer._snapshot(), [optimizer.state_dict()], set()
    snapshot.capture()
    optimizer.step(grads)
    states.append(optimizer.state_dict())
    for line in itertools.count():
        optimizer.load_state_dict(states[1])
        if not interrupted_at(line, snapshot.restore):
            break
        assert_same_state(optimizer, states[optimizer.steps])
        seen.add(optimizer.steps)
    assert seen == {0, 1}


def test_what_is_saved_after_an_interrupted_change_of_options_loads():
    loader = fs.SGD(np.ones(2))
    for line in itertools.count(0, 5):
        optimizer = fs.SGD(np.ones(2), 1.0)
        interrupted = interrupted_at(line, lambda: optimizer.configure(momentum=0.5))  # noqa: B023
        loader.load_state_dict(optimizer.state_dict())
        if not interrupted:
            break
    assert loader.momentum == 0.5
