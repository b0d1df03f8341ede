"""Nests of arrays, and options for some of them."""

import collections
import pickle

import numpy as np
import pytest

import fastslope as fs
from tests import optimizer_oracle as oracle
from tests.cuda.plugin import Place, activity
from tests.optimizer_oracle import assert_close, assert_same_state

Layer = collections.namedtuple("Layer", ["kernel", "bias"])
GROUPS = {"*/bias": {"weight_decay": 0}, "head/*": {"lr_scale": 10, "betas": (0.5, 0.9)}}


def nest(arrays):
    a, b, c, d, e = arrays
    return {"head": {"w": a, "bias": b}, "body": [Layer(c, d), (e, None), {}]}


def leaves(tree):
    return [*tree["head"].values(), *tree["body"][0], tree["body"][1][0]]


def test_groups_have_their_own_options_and_one_norm(device, rng):
    start, *grads = rng.normal(size=(21, 5, 7))
    weights = [device.put(row) for row in start]
    optimizer = fs.AdamW(
        nest(weights), 0.01, weight_decay=0.1, clip_norm=2.0, groups=GROUPS, average=fs.EMA(0.9)
    )
    for grad in grads:
        optimizer.step(nest(map(device.put, grad)))
    clipped = np.array([grad * 2 / (np.linalg.norm(grad) + 1e-6) for grad in grads])
    head = {"lr": 0.1, "betas": (0.5, 0.9)}
    own = [head, head | {"weight_decay": 0}, {}, {"weight_decay": 0}, {}]
    averaged = optimizer.average.value
    for row, options in enumerate(own):
        options = {"lr": 0.01, "weight_decay": 0.1} | options
        expected = oracle.iterates(fs.AdamW, start[row], clipped[:, row], **options)
        assert_close(device.get(weights[row]), expected[-1], np.float64)
        assert_close(device.get(leaves(averaged)[row]), oracle.average(expected, 0.9), np.float64)
    assert type(averaged["body"][0]) is Layer and averaged["body"][1][1] is None


@pytest.mark.emulated
def test_groups_add_no_launch():
    cuda = Place("emulated")
    weights, grads = (nest(map(cuda.put, np.ones((5, 7)))) for _ in range(2))
    optimizer = fs.AdamW(weights, clip_norm=2.0, groups=GROUPS, average=fs.EMA(0.9))
    plain = fs.AdamW(weights, clip_norm=2.0, average=fs.EMA(0.9))
    counts = []
    for each in (optimizer, plain):
        each.step(grads)
        with activity() as count:
            each.step(grads)
        counts.append(count)
    assert counts[0] == counts[1] and set(counts[0]) == {"launch"}


def test_the_last_pattern_counts_and_groups_follow_the_rate_and_options():
    weights, grads = {"a": np.zeros(1), "b": np.zeros(1)}, {"a": np.ones(1), "b": np.ones(1)}
    groups = {"*": {"lr_scale": 2}, "b": {"lr_scale": 4, "momentum": 0}}
    optimizer = fs.SGD(weights, 1.0, groups=groups)
    optimizer.step(grads)
    optimizer.lr, optimizer.momentum = 0.5, 0.5
    for _ in range(2):
        optimizer.step(grads)
    assert (weights["a"], weights["b"]) == (-2 - 1 - 1.5, -4 - 2 - 2)
    optimizer.groups = {"a": {"lr_scale": 0}}
    optimizer.step(grads)
    assert (weights["a"], weights["b"], optimizer.steps) == (-4.5, -8.5, 4)


def test_none_stands_for_a_whole_branch():
    weights = nest(np.zeros((5, 2)))
    fs.SGD(weights, 1.0).step(nest(np.ones((5, 2))) | {"body": None})
    assert [array[0] for array in leaves(weights)] == [-1, -1, 0, 0, 0]


def test_nests_and_groups_are_saved_copied_and_rolled_back(rng, tmp_path):
    def make(**options):
        weights = nest(rng.normal(size=(5, 7)))
        return fs.AdamW(weights, 0.01, clip_norm=2.0, average=fs.EMA(0.9), **options)

    first, loaded, grad = make(groups=GROUPS), make(), nest(rng.normal(size=(5, 7)))
    first.step(grad)
    fs.save(tmp_path / "state", optimizer=first, average=first.average)
    fs.load(tmp_path / "state", optimizer=loaded, average=(alone := fs.EMA(0.5)))
    np.testing.assert_equal(leaves(alone.value)[2:], leaves(first.average.value)[2:])
    copied, snapshot = pickle.loads(pickle.dumps(first)), first._snapshot()
    snapshot.capture()
    first.step(grad)
    snapshot.restore()
    for optimizer in (first, loaded, copied):
        optimizer.step(grad)
        assert_same_state(optimizer, first)
    assert type(copied.average.value["body"][0]) is Layer and loaded.groups == GROUPS


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        ({"bias": {"weight_decay": 0}}, ValueError, "'bias', which matches none.*'body/0/kernel'"),
        ({"*": {"lr": 1}}, ValueError, "lr_scale"),
        ({"*": {"clip_norm": 1}}, ValueError, "one for all arrays"),
        ({"*": {"eps": -1}}, ValueError, r"groups\['\*'\]: eps"),
        ({"*": {"lr_scale": -1}}, ValueError, "lr_scale"),
        ({"*": {"momentum": 1}}, TypeError, "no option 'momentum'"),
        ({"*": 0}, TypeError, "a string to a dict"),
        ([{"params": []}], TypeError, "must be a dict"),
    ],
)
def test_bad_groups_are_explained(groups, error, message):
    with pytest.raises(error, match=message):
        fs.Adam(nest(np.zeros((5, 1))), groups=groups)


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (
            {"head": {"w": None}},
            r"grad\['head'\] must have the weights' keys; it differs in 'bias'",
        ),
        ({"body": [Layer(None, np.ones(3)), None, {}]}, r"grad\['body'\]\[0\].bias has shape"),
        ({"body": [None]}, r"grad\['body'\] must have 3"),
    ],
)
def test_a_gradient_of_another_structure_is_named(branch, message):
    with pytest.raises(ValueError, match=message):
        fs.SGD(nest(np.zeros((5, 1)))).step(nest(np.ones((5, 1))) | branch)


def test_a_nest_that_holds_itself_is_refused():
    weights = [np.zeros(1)]
    weights.append(weights)
    with pytest.raises(ValueError, match="holds itself"):
        fs.SGD(weights)


@pytest.mark.parametrize(
    "odd", [{"l150": np.zeros(3)}, {"l150": np.zeros(2, "f4")}, {"l150": None}]
)
@pytest.mark.parametrize("swap", [False, True])
def test_one_line_names_the_array_that_a_state_differs_in(odd, swap):
    weights = {f"l{index}": np.zeros(2) for index in range(300)}
    saver, loader = [fs.SGD(weights), fs.SGD(weights | odd)][:: 1 - 2 * swap]
    with pytest.raises(ValueError, match=r"^.{,60}weights\['l150'\].{,40}$"):
        loader.load_state_dict(saver.state_dict())


def test_flatten_keeps_a_nest():
    flat, views = fs.flatten(nest(np.arange(10.0).reshape(5, 2)))
    flat += 1
    assert flat.tolist() == list(range(1, 11)) and views["body"][0].bias.tolist() == [7, 8]
