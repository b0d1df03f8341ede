"""Gradients for some rows, against the dense oracle on the rows that they touch."""

import tracemalloc

import numpy as np
import pytest

import fastslope as fs
from fastslope._fused.cpu import rows as cpu
from fastslope._fused.cuda import rows as cuda_rows
from tests import optimizer_oracle as oracle
from tests.cuda.nvrtc import assert_compiles
from tests.optimizer_oracle import BFLOAT16, Lion, assert_close, assert_same_state


def summed(shape, indices, values):
    dense = np.zeros(shape)
    np.add.at(dense, indices, values)
    return dense


def lazily(kind, table, batches, lr, weight_decay=0.0, **options):
    """The table after each step. All rows share `t`, and the untouched keep their moments."""
    table, result = table.astype(float), []
    moments = {name: np.zeros_like(table) for name in "mr"}
    for t, (indices, values) in enumerate(batches, 1):
        rows = np.unique(indices)
        state = {name: moment[rows] for name, moment in moments.items()}
        w, g = table[rows], summed(table.shape, indices, values)[rows]
        w, g = (w * (1 - lr * weight_decay), g) if kind.decoupled else (w, g + weight_decay * w)
        table[rows] = w - lr * oracle.DIRECTIONS[kind](state, g, t, **options)
        for name, moment in moments.items():
            moment[rows] = state[name]
        result.append(table.copy())
    return result


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (fs.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (fs.AdaGrad, {}),
        (fs.RMSProp, {}),
        (fs.Adam, {}),
        (Lion, {"weight_decay": 0.1}),
    ],
)
def test_only_the_rows_given_move(device, rng, kind, options):
    start = rng.normal(size=(60, 5)).astype(np.float32)
    sizes = [0, 1, 300, 7, 40]
    batches = [(rng.zipf(1.5, n) % 50, rng.normal(size=(n, 5)).astype("f4")) for n in sizes]
    table = device.put(start)
    optimizer = kind(table, 0.1, **options)
    for indices, values in batches:
        assert optimizer.step(fs.SparseRows(device.put(indices), device.put(values)))
    assert_close(device.get(table), lazily(kind, start, batches, 0.1, **options)[-1], np.float32)
    assert np.array_equal(device.get(table)[50:], start[50:]) and optimizer.steps == 5


@pytest.mark.parametrize(
    ("shape", "axes", "index_shape"),
    [
        ((9,), (0,), (20,)),
        ((3, 9), (1, 0), (4, 5)),
        ((2, 9, 3), (1, 2, 0), ()),
        ((9, 0), (0, 1), (2,)),
    ],
)
def test_any_shape_and_order_of_memory(device, rng, shape, axes, index_shape):
    table = device.put(np.zeros(shape), np.float32).transpose(axes)
    indices = rng.integers(9, size=index_shape, dtype=np.uint8)
    values = rng.integers(9, size=(*index_shape, *table.shape[1:])).astype(np.float16)
    fs.SGD(table, 1.0).step(fs.SparseRows(indices.tolist(), device.put(values)))
    assert np.array_equal(device.get(table), -summed(table.shape, indices, values))


def test_clipping_skipping_zeroing_and_the_average_are_as_for_the_dense_gradient(device, rng):
    start = rng.normal(size=(2, 30, 4))
    options = {"clip_norm": 1.0, "skip_nonfinite": True, "initial_accumulator_value": 0.5}
    ours = fs.AdaGrad(list(map(device.put, start)), 0.1, average=fs.EMA(0.8), **options)
    dense = fs.AdaGrad(list(start), 0.1, average=fs.EMA(0.8), **options)
    for step in range(6):
        indices, values = rng.integers(30, size=9), rng.normal(size=(9, 4))
        values[0, 0], other = np.nan if step == 2 else 1, rng.normal(size=(30, 4))
        grads = [fs.SparseRows(device.put(indices), device.put(values)), device.put(other)]
        stepped = ours.step(grads, grad_scale=0.5, zero_grad=True)
        expected = dense.step([summed((30, 4), indices, values), other], grad_scale=0.5)
        assert bool(stepped) == expected and not device.get(grads[0].values).any()
        assert ours.grad_norm == pytest.approx(dense.grad_norm, nan_ok=True)
    found = [*ours.weights, *ours.average.value]
    assert_close(np.array(list(map(device.get, found))), [*start, *dense.average.value], np.float64)
    assert np.array_equal(ours.state_dict()["counts"], dense.state_dict()["counts"])


def test_many_rows_round_as_a_dense_step_does(device, rng):
    """There are enough for threads and for several blocks."""
    start, values = rng.normal(size=(2, 3000, 48)).astype(BFLOAT16)
    indices = rng.permutation(3000)
    ours, dense = (fs.SGD(put(start), 1e-3, clip_norm=1e9) for put in (device.put, np.copy))
    for _ in range(3):
        ours.step(fs.SparseRows(device.put(indices), device.put(values[indices])))
        dense.step(values)
    assert_same_state(ours, dense)
    assert ours.grad_norm == pytest.approx(dense.grad_norm)


@pytest.mark.parametrize(
    ("indices", "values", "error", "message"),
    [
        (
            [0, 4],
            np.ones((2, 3)),
            IndexError,
            r"grad\[1\].indices holds 4, out of range for 4 rows",
        ),
        ([-1, 0], np.ones((2, 3)), ValueError, "holds -1"),
        (np.uint64([2**63, 0]), np.ones((2, 3)), IndexError, "out of range"),
        ([0.0, 1.0], np.ones((2, 3)), TypeError, "must be integers"),
        ([True, False], np.ones((2, 3)), TypeError, "must be integers"),
        (
            [0, 1],
            np.ones((3, 3)),
            ValueError,
            r"values has shape \(3, 3\), but must have shape \(2, 3",
        ),
        ([0, 1], np.ones((2, 3), "f4"), TypeError, "values is float32"),
    ],
)
def test_a_bad_sparse_gradient_changes_nothing(device, indices, values, error, message):
    optimizer = fs.SGD([device.put(np.zeros((4, 3))) for _ in range(2)])
    before, good = optimizer.state_dict(), fs.SparseRows([0], device.put(np.ones((1, 3))))
    with pytest.raises(error, match=message):
        optimizer.step([good, fs.SparseRows(device.put(indices), device.put(values))])
    assert_same_state(optimizer, before)


def test_the_gpu_leaves_out_an_index_that_changed_after_its_check(cuda, monkeypatch):
    monkeypatch.setattr("fastslope._fused.rows._checked_indices", lambda _, given, *__: given)
    whole = cuda.put(np.zeros((4, 2)), np.float32)
    grad = fs.SparseRows(cuda.put([-1, 1, 2]), cuda.put(np.ones((3, 2)), np.float32))
    fs.SGD(whole[1:3], 1.0).step(grad)
    assert cuda.get(whole)[:, 0].tolist() == [0, 0, -1, 0]


def test_svrg_refuses_sparse_rows():
    optimizer, grad = fs.SVRG(np.zeros(2)), fs.SparseRows([0], np.ones(1))
    optimizer.anchor(np.zeros(2))
    with pytest.raises(TypeError, match="takes no SparseRows"):
        optimizer.step(grad, grad)


def test_a_step_allocates_nothing_that_grows_with_the_table():
    optimizer = fs.Adam(np.zeros((10**6, 8), np.float32))
    grad = fs.SparseRows(np.arange(10), np.ones((10, 8), np.float32))
    optimizer.step(grad)
    tracemalloc.start()
    optimizer.step(grad)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20_000


def test_the_kernels_compile(architecture, monkeypatch):
    programs = []

    def record(table, index, plans, real, totals):
        programs.extend(cuda_rows.program(cuda_rows.source(p, table.columns), real) for p in plans)
        raise ZeroDivisionError

    monkeypatch.setattr(cpu, "RowLaunch", record)
    for dtype in (np.float64, BFLOAT16):
        with pytest.raises(ZeroDivisionError):
            fs.Adam(np.ones(2, dtype), clip_norm=1.0).step(fs.SparseRows([0], np.ones(1, dtype)))
    assert len([assert_compiles(program, architecture) for program in programs]) == 4
