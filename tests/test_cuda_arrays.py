"""Other libraries' GPU arrays, streams and devices."""

import gc
import pickle
import sys
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from fastslope._core.devices import device_named
from fastslope._core.gpu import is_writable
from fastslope._core.interop import view
from tests.cuda import fake_cupy
from tests.cuda.torch_tensors import cuda_torch


class Exporter:
    """A third library's array, which offers only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        emulated = isinstance(self.array, fake_cupy.ndarray)
        return self.array if emulated else self.array.__dlpack__(**options)


def interface_only(array, read_only=False):
    interface = {**array.__cuda_array_interface__, "data": (array.data.ptr, read_only)}
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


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
        with view("grad", foreign)[1].active(foreign):
            return weakref.ref(foreign)

    first = use()
    use()
    gc.collect()
    assert first() is not None
    event.done = True
    use()
    gc.collect()
    assert first() is None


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
