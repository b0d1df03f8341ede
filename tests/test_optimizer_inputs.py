"""Which arrays optimizers take, and that refusing the rest changes nothing."""

import tracemalloc
import weakref

import numpy as np
import pytest

import fastslope as fs
from fastslope._fused import headers
from tests.optimizer_oracle import BFLOAT16, assert_same_state

VIEWS = {
    "strided": lambda a: a[::2, ::2],
    "reversed": lambda a: a[:4, :4][::-1],
    "transposed": lambda a: a[:4, :4].T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_gradient_may_have_any_strides(device, rng, view):
    host = rng.normal(size=(8, 8))
    weights, whole = device.put(np.zeros((4, 4))), device.put(host)
    optimizer = fs.SGD(weights, lr=1.0)
    optimizer.step(device.put(np.zeros((4, 4))))
    optimizer.step(view(whole))
    optimizer.step(view(whole), zero_grad=True)
    assert np.array_equal(device.get(weights), -2 * view(host))
    view(host)[...] = 0
    assert np.array_equal(device.get(whole), host)


def test_a_broadcast_gradient(device):
    weights = device.put(np.zeros((2, 3)))
    fs.SGD(weights, lr=1.0).step(device.xp.broadcast_to(device.put([1.0, 2, 3]), (2, 3)))
    assert device.get(weights).tolist() == [[-1, -2, -3]] * 2


@pytest.mark.parametrize("step", [2, -1])
def test_weights_with_gaps_are_refused(device, step):
    with pytest.raises(ValueError, match="weights must be contiguous"):
        fs.SGD(device.put(np.zeros(8))[::step])


@pytest.mark.parametrize("axes", [(2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_axes_may_be_in_any_order(device, rng, axes):
    host = rng.normal(size=(2, 3, 4))
    weights = device.put(np.zeros((2, 3, 4))).transpose(axes)
    optimizer = fs.SGD(weights, lr=1.0, momentum=0.5)
    optimizer.step(device.put(host).transpose(axes))
    optimizer.step(device.put(np.ascontiguousarray(host.transpose(axes))))
    assert np.allclose(device.get(weights), -2.5 * host.transpose(axes))
    assert np.array_equal(
        optimizer.state_dict()["moments"]["velocity"][0], 1.5 * host.transpose(axes)
    )


def test_the_stride_of_a_single_index_is_ignored():
    weights = np.lib.stride_tricks.as_strided(np.zeros(200), (2, 1, 100), (800, 13, 8))
    fs.SGD(weights, lr=1.0).step(np.ones((2, 1, 100)))
    assert (weights == -1).all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda put, w: [put(np.ones(4)), put(np.ones(5))], ValueError, r"grad\[1\] has shape"),
        (lambda put, w: [put(np.ones(4)), put(np.ones((2, 2)))], ValueError, "has shape"),
        (lambda put, w: [put(np.ones(4)), put(np.ones(4, "f4"))], TypeError, "is float32"),
        (lambda put, w: [put(np.ones(4)), put(np.ones(4, "i8"))], TypeError, "got int64"),
        (lambda put, w: [put(np.ones(4)), [1.0] * 4], TypeError, "must be an array"),
        (lambda put, w: [put(np.ones(4))], ValueError, "must have 2 arrays"),
        (lambda put, w: put(np.ones((2, 4))), TypeError, "must be a list"),
        (lambda put, w: [put(np.ones(4)), w[:4]], ValueError, r"grad\[1\] overlaps the weights"),
        (lambda put, w: [put(np.ones(4)), w[7:11]], ValueError, "overlaps the weights"),
        (lambda put, w: [put(np.ones(4)), w[10:6:-1]], ValueError, "overlaps the weights"),
        (lambda put, w: [put(np.ones(4))] * 2, ValueError, "neither can be written"),
    ],
)
def test_a_bad_gradient_changes_nothing(device, make, error, message):
    flat = device.put(np.ones(12))
    optimizer = fs.SGD([flat[:4], flat[4:8]], momentum=0.9)
    optimizer.step([device.put(np.ones(4)), flat[8:]], zero_grad=True)
    before = optimizer.state_dict()
    for _ in range(2):
        with pytest.raises(error, match=message):
            optimizer.step(make(device.put, flat), zero_grad=True)
    assert_same_state(optimizer, before)
    assert optimizer.step([device.put(np.ones(4)), flat[8:]], zero_grad=True)


def test_read_only_arrays_are_never_written():
    weights, grad = np.zeros(3), np.ones(3)
    optimizer = fs.SGD(weights, lr=1.0)
    optimizer.step(np.zeros(3), zero_grad=True)
    grad.flags.writeable = False
    with pytest.raises(ValueError, match="grad is read-only"):
        optimizer.step(grad, zero_grad=True)
    optimizer.step(grad)
    weights.flags.writeable = False
    for refused in (lambda: optimizer.step(grad), lambda: fs.SGD(weights)):
        with pytest.raises(ValueError, match="weights is read-only"):
            refused()
    assert (weights == -1).all()


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ({"w": np.ones(1), "count": np.ones(1, int)}, TypeError, r"weights\['count'\].*int64"),
        (np.ones(2, ">f4"), TypeError, ">f4"),
        (np.ones(2, complex), TypeError, "complex"),
        ([1.0, 2.0], TypeError, "must be an array"),
        (np.float32(1), ValueError, "immutable"),
        (None, TypeError, "must be an array"),
        ([], ValueError, "no arrays"),
        ([np.ones(2)] * 2, ValueError, "tied weights"),
        (np.zeros(9, np.uint8)[1:].view(float), ValueError, "aligned"),
    ],
)
def test_unsuitable_weights(weights, error, message):
    with pytest.raises(error, match=message):
        fs.SGD(weights)


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"lr": np.nan},
        {"lr": "0.1"},
        {"lr": np.ones(2)},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": -1},
        {"weight_decay": -1},
        {"clip_norm": 0},
        {"skip_nonfinite": "no"},
        {"state_dtype": "float16"},
        {"average": 0.99},
        {"all_reduce": 1},
        {"seed": 0.5},
        {"momentum": 0.9},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        fs.Adam(np.zeros(1), **option)


@pytest.mark.parametrize("option", [{"grad_scale": np.nan}, {"grad_scale": "1"}, {"zero_grad": 1}])
def test_a_bad_argument_of_a_step_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        fs.SGD(np.zeros(1)).step(np.ones(1), **option)


def test_keys_must_match():
    with pytest.raises(ValueError, match="differs in 'a', 'b'"):
        fs.SGD({"a": np.zeros(1)}).step({"b": np.ones(1)})


@pytest.mark.parametrize("size", [2, 100_000])
def test_resized_weights_are_refused_until_they_fit_again(size):
    weights = np.zeros(1000)
    optimizer, grad = fs.SGD(weights, lr=1.0), np.ones(1000)
    optimizer.step(grad)
    state, snapshot = optimizer.state_dict(), optimizer._snapshot()
    snapshot.capture()
    weights.resize(size, refcheck=False)
    for call in (
        lambda: optimizer.step(grad),
        lambda: optimizer.load_state_dict(state),
        optimizer.state_dict,
        snapshot.restore,
    ):
        with pytest.raises(ValueError, match="weights has shape"):
            call()
    weights.resize(1000, refcheck=False)
    optimizer.step(grad)
    assert weights[0] == -2


def test_a_gradient_changed_in_place_is_checked_again():
    optimizer, grad = fs.SGD(np.zeros(4)), np.ones(4)
    optimizer.step(grad)
    grad.resize(2, refcheck=False)
    with pytest.raises(ValueError, match="grad has shape"):
        optimizer.step(grad)


def test_unaligned_gradients_and_array_subclasses(tmp_path):
    weights = np.memmap(tmp_path / "weights", np.float64, "w+", shape=2)
    optimizer, unaligned = fs.SGD(weights, lr=1.0), np.zeros(17, np.uint8)[1:].view(float)
    unaligned[:] = 1
    for grad in (np.ones(2), unaligned, np.ones(2).view(np.recarray)):
        optimizer.step(grad)
    assert weights.tolist() == [-3, -3]


@pytest.mark.skipif(
    not np.from_dlpack(np.zeros(1)).flags.writeable, reason="this NumPy's DLPack is read-only"
)
def test_any_dlpack_producer_is_updated_in_place():
    class Producer:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    weights, grad = np.zeros(3), np.ones(3)
    optimizer = fs.SGD(Producer(weights), lr=1.0)
    optimizer.step(Producer(grad))
    optimizer.step(Producer(-grad))
    with pytest.raises(ValueError, match="overlaps"):
        optimizer.step(Producer(weights))
    optimizer.step(Producer(grad))
    optimizer.step(Producer(grad), zero_grad=True)
    assert weights.tolist() == [-2] * 3 and not grad.any()


def test_a_step_allocates_nothing_that_grows_with_the_weights():
    weights, grad = np.ones((2, 10**6), np.float32)
    optimizer = fs.AdamW(weights, clip_norm=1.0, average=fs.EMA(0.9))
    optimizer.step(grad)
    tracemalloc.start()
    for _ in range(70):
        optimizer.step(grad)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
def test_flatten(device, dtype):
    host = {"w": np.arange(6).reshape(2, 3).T, "empty": np.zeros(0), "b": np.array(7)}
    flat, views = fs.flatten({name: device.put(array, dtype) for name, array in host.items()})
    assert device.get(flat).tolist() == [0, 3, 1, 4, 2, 5, 7]
    assert (flat.ctypes.data if device.kind == "cpu" else flat.data.ptr) % 64 == 0
    fs.SGD(flat, lr=1.0).step(device.put(np.ones(7), dtype))
    assert list(views) == list(host)
    assert all(np.array_equal(device.get(views[name]), host[name] - 1) for name in host)


def test_flatten_refuses_mixed_dtypes():
    with pytest.raises(TypeError, match=r"arrays\[1\] is float32"):
        fs.flatten([np.ones(1), np.ones(1, np.float32)])


def test_a_masked_gradient_is_refused_once_anything_is_masked():
    weights, grad = np.zeros(2), np.ma.array([1.0, 5.0], mask=False)
    optimizer = fs.SGD(weights, 1.0)
    for _ in range(2):
        optimizer.step(grad)
    grad[1] = np.ma.masked
    with pytest.raises(ValueError, match="grad has masked values"):
        optimizer.step(grad)
    assert weights.tolist() == [-2, -10]


@pytest.mark.parametrize("on_host", [True, False])
def test_a_float32_rate_is_followed(device, on_host):
    weights, rate = device.put([0.0]), (np.array if on_host else device.put)([1], np.float32)
    optimizer, grad = fs.SGD(weights, rate), device.put([1.0])
    optimizer.step(grad)
    rate[...] = 10
    optimizer.step(grad)
    assert (device.get(weights), optimizer.lr) == (-11, 10)


@pytest.mark.parametrize("field", ["_ITEMS", "_DATA", "_NDIM", "_DTYPE"])
def test_with_another_layout_of_headers_arrays_are_read_in_public(monkeypatch, field):
    assert headers.are_as_expected()
    headers.checker()
    monkeypatch.setattr(headers, field, 8 if field == "_ITEMS" else headers._BASE)
    monkeypatch.setattr(headers, "are_as_expected", headers.are_as_expected.__wrapped__)
    weights = np.zeros(2)
    optimizer = fs.SGD(weights, 1.0)
    for size in (1, 2, 3):
        optimizer.step(np.full(2, float(size)))
    with pytest.raises(ValueError, match="shape"):
        optimizer.step(np.ones(3))
    assert weights.tolist() == [-6, -6]
    assert not optimizer._quick[0]._last_guard.__self__._all_numpy


def test_gradients_may_change_their_strides_and_values_at_every_step(rng):
    weights = {"a": np.zeros((3, 4)), "b": np.zeros((4, 4))}
    optimizer, expected = fs.SGD(weights, lr=1.0), dict(weights)
    layouts = [np.asfortranarray, np.ascontiguousarray, lambda g: g.repeat(2, 1)[:, ::2]]
    for first, second in np.repeat(rng.integers(3, size=(20, 2)), 3, axis=0):
        grads = {"a": layouts[first](rng.random((3, 4))), "b": layouts[second](rng.random((4, 4)))}
        expected = {name: expected[name] - grads[name] for name in grads}
        optimizer.step(grads)
        np.testing.assert_equal(weights, expected)


def test_a_gradient_that_would_broadcast_is_refused_after_strided_ones():
    optimizer = fs.SGD(np.zeros((3, 4)))
    for _ in range(2):
        optimizer.step(np.ones((4, 3)).T)
    with pytest.raises(ValueError, match="shape"):
        optimizer.step(np.ones(4))


def test_a_lazy_gradient_lives_until_the_step_has_read_it():
    class Lazy:
        """Its memory is spoilt as soon as nothing refers to it."""

        shape, __array_namespace__ = (1000,), None

        def __array__(self, *_, **__):
            memory = np.ones(1000)
            view = np.frombuffer(memory.data)
            weakref.finalize(view, memory.fill, np.nan)
            spoilt.append(memory)
            return view

    weights, spoilt = np.zeros(1000), []
    optimizer = fs.SGD(weights, lr=1.0)
    for _ in range(4):
        optimizer.step(Lazy())
    assert (weights == -4).all()
