"""Other libraries' GPU arrays, streams and devices."""

import gc
import pickle
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import fastslope as fs
from fastslope._core.devices import device_named
from fastslope._core.gpu import is_writable
from fastslope._core.interop import view
from tests.cuda import fake_cupy
from tests.cuda.foreign import Exporter, interface_only
from tests.cuda.torch_tensors import cuda_torch


@pytest.mark.parametrize("offer", [lambda array: array, Exporter, interface_only])
def test_arrays_are_seen_without_a_copy(cuda, offer):
    array = cuda.put(np.arange(12.0).reshape(3, 4))[:, 1::2]
    seen, device = view("weights", offer(array))
    assert (seen.data.ptr, seen.shape, seen.strides) == (array.data.ptr, (3, 2), (32, 16))
    assert device is device_named("cuda") is pickle.loads(pickle.dumps(device))
    assert is_writable(offer(array))


def test_immutable_arrays_are_not_writable(cuda):
    assert not is_writable(interface_only(cuda.xp.zeros(3), read_only=True))
    assert not is_writable(pytest.importorskip("jax.numpy").zeros(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_tensors_are_seen_without_a_copy(cuda, monkeypatch, dtype):
    torch, to_cuda, _ = cuda_torch(cuda, monkeypatch)
    whole = to_cuda(torch.arange(12).reshape(3, 4).to(getattr(torch, np.dtype(dtype).name)))
    tensor = whole[1:, 1::2].requires_grad_()
    seen, device = view("weights", tensor)
    assert (seen.data.ptr, seen.dtype) == (tensor.data_ptr(), dtype)
    assert device.to_host(seen).tolist() == [[5, 7], [9, 11]]


def test_the_stream_is_that_of_the_arrays_framework(cuda, monkeypatch):
    torch, to_cuda, torch_on = cuda_torch(cuda, monkeypatch)
    tensor, array = to_cuda(torch.zeros(1)), cuda.xp.zeros(1)
    cupys, torchs = cuda.xp.cuda.Stream(), cuda.xp.cuda.Stream()

    def stream_for(source):
        with device_named("cuda").active(source):
            return cuda.xp.cuda.get_current_stream().ptr

    with torch_on(torchs):
        assert [stream_for(s) for s in (tensor, array, 1.0)] == [torchs.ptr, 0, torchs.ptr]
        with cupys:
            assert [stream_for(s) for s in (tensor, array, 1.0)] == [torchs.ptr, *[cupys.ptr] * 2]
    with cupys:
        assert stream_for(tensor) == 0


@pytest.mark.emulated
def test_the_arrays_own_device_is_made_current():
    with fake_cupy.cuda.Device(1):
        array = fake_cupy.zeros(1)
    _, device = view("y", array)
    with device.active(array):
        assert (device.name, fake_cupy.cuda.runtime.getDevice()) == ("cuda:1", 1)
    assert fake_cupy.cuda.runtime.getDevice() == 0


@pytest.mark.emulated
def test_a_foreign_array_is_kept_until_the_device_has_finished_with_it(monkeypatch):
    event = SimpleNamespace(done=False)
    monkeypatch.setattr(fake_cupy.Stream, "record", lambda self: event)

    def use():
        foreign = Exporter(fake_cupy.zeros(1))
        fs.fit(foreign)
        return weakref.ref(foreign)

    first = use()
    use()
    gc.collect()
    assert first() is not None
    event.done = True
    use()
    gc.collect()
    assert first() is None


@pytest.mark.emulated
@pytest.mark.parametrize("offer", [Exporter, interface_only])
def test_a_loan_ends_only_after_the_last_launch(offer):
    fs.fit(offer(fake_cupy.ones((5, 2))), x=offer(fake_cupy.arange(5.0)), axis=0)
    order = [what for what, _ in fake_cupy.history if what in ("launch", "event")]
    assert "launch" in order and order[-2:] == ["event", "event"]


def test_a_stream_in_use_stays_so(cuda, monkeypatch):
    torch, to_cuda, torch_on = cuda_torch(cuda, monkeypatch)
    tensor, array = to_cuda(torch.ones(5)), cuda.xp.ones(5)
    users, torchs = cuda.xp.cuda.Stream(), cuda.xp.cuda.Stream()
    users.use()
    try:
        with torch_on(torchs):
            for y in (tensor, Exporter(array), interface_only(array)):
                assert device_named("cuda").to_host(fs.fit(y).n) == 5
                assert cuda.xp.cuda.get_current_stream().ptr == users.ptr
    finally:
        cuda.xp.cuda.Stream.null.use()


def test_a_tensor_without_memory_is_refused(cuda, monkeypatch):
    """As a DTensor is, this is a wrapper round a real one."""
    torch, to_cuda, _ = cuda_torch(cuda, monkeypatch)
    inner = to_cuda(torch.ones(1))

    class Wrapper(type(inner)):
        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), options=None):
            return function(inner, *arguments[1:], **(options or {}))

    wrapped = torch.Tensor._make_wrapper_subclass(Wrapper, (1,), device=inner.device)
    scheduler = fs.PlateauScheduler(1.0, device=cuda)
    for call in (scheduler.step, fs.RunningTrend(device=cuda).push, fs.fit, fs.SGD):
        with pytest.raises(TypeError, match=r"Wrapper has no memory of its own.*full_tensor"):
            call(wrapped)
    assert scheduler.state_dict()["steps"] == 0


@pytest.mark.gpu
def test_jax_arrays_are_read_once_jax_has_written_them(rng):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    import cupy

    y = rng.integers(0, 99, 2**22).astype(np.float32)
    slowly = jax.jit(lambda y: jax.lax.fori_loop(0, 1000, lambda _, y: y[::-1] + 1, y))
    assert float(fs.fit(slowly(y)).intercept) == pytest.approx(fs.fit(y + 1000).intercept)

    weights, running = cupy.zeros(len(y), np.float32), fs.RunningTrend(device="cuda")
    optimizer = fs.SGD(weights, lr=1.0)
    for step in range(3):  # JAX reuses each gradient's memory as soon as it is let go
        optimizer.step(slowly(y + step))
        running.push(slowly(y + step)[0])
    np.testing.assert_array_equal(weights.get(), -(3 * y + 3003))
    assert float(running.trend().slope) == pytest.approx(1)
    with pytest.raises(ValueError, match="read-only"):
        fs.SGD(slowly(y))


def test_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"needs CuPy.*cuda12"):
        device_named("cuda")
    with pytest.raises(ImportError, match="grad is on a GPU, which needs CuPy"):
        view("grad", SimpleNamespace(__cuda_array_interface__={}))


@pytest.mark.emulated
def test_a_missing_device_or_driver_is_named(monkeypatch):
    with pytest.raises(ValueError, match="the last one is 'cuda:1'"):
        device_named("cuda:2")

    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(fake_cupy.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU and its driver"):
        device_named("cuda")
