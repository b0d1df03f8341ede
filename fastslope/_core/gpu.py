"""CUDA devices, their streams, and other libraries' GPU arrays as CuPy arrays without a copy."""

import functools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from fastslope._core.devices import Array, Device
from fastslope._core.interop import is_tensor

_ALREADY_ACTIVE = nullcontext()


class _Handle(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class _Switch:
    """Makes a device current, and a stream on it if one is given.

    CuPy's own `with stream:` would not do: leaving it undoes the user's `stream.use()`.
    """

    __slots__ = ("_cuda", "_device", "_index", "_previous", "_stream")

    def __init__(self, cuda: Any, index: int, stream: Any) -> None:
        self._cuda, self._index, self._stream = cuda, index, stream

    def __enter__(self) -> None:
        self._device = self._cuda.runtime.getDevice()
        if self._device != self._index:
            self._cuda.runtime.setDevice(self._index)
        if self._stream is not None:
            self._previous = self._cuda.get_current_stream(self._index)
            self._stream.use()

    def __exit__(self, *error: object) -> None:
        if self._stream is not None:
            self._previous.use()
        if self._device != self._index:
            self._cuda.runtime.setDevice(self._device)


class Gpu(Device):
    """One CUDA device. There is one object for each, so they compare by identity."""

    kind = "cuda"

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp, self.index, self.name = cupy, index, f"cuda:{index}"
        self._cuda = cupy.cuda
        self._loans: deque[tuple[Any, Any]] = deque()  # an event, and memory in use until then
        self._repaying = threading.Lock()

    def active(self, source: Any = None) -> AbstractContextManager[Any]:
        stream = None if isinstance(source, self.xp.ndarray) else self._torch_stream(source)
        if stream is None and self._cuda.runtime.getDevice() == self.index:
            return _ALREADY_ACTIVE
        return _Switch(self._cuda, self.index, stream)

    def _torch_stream(self, source: Any) -> Any:
        """Torch's stream serves a CUDA tensor, and anything else while CuPy's is the default."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return None
        ours = self._cuda.get_current_stream(self.index).ptr
        theirs = _stream_reader(torch, self.index)(self.index)
        if theirs == ours or (ours and not (is_tensor(source) and source.is_cuda)):
            return None
        return _external_stream(self._cuda.Stream, theirs)

    def borrow(self, array: Array) -> None:
        """Keeps a foreign array's memory until the work queued on it, and on its views, is done.

        Its owner knows nothing of our stream. All that work is queued by the time `array` is
        dropped, as each view refers to it.
        """
        stream = self._torch_stream(None) or self._cuda.get_current_stream(self.index)
        with self._repaying, self.active():
            while self._loans and not self.capturing() and self._loans[0][0].done:
                self._loans.popleft()
        weakref.finalize(array, self._keep, array.data, stream).atexit = False

    def _keep(self, memory: Any, stream: Any) -> None:
        with _Switch(self._cuda, self.index, None):
            if not stream.is_capturing():
                self._loans.append((stream.record(), memory))

    def to_host(self, array: Array) -> np.ndarray:
        """Waits for the whole device, as the last writer may have been on any stream."""
        with self._cuda.Device(self.index) as device:
            device.synchronize()
            return array.get()

    def scalar_in_place(self, value: Any) -> tuple[int, int, int, float] | None:
        """The fields of `Losses` in losses.cuh. Making a view would cost more than the launch."""
        if type(value) is self.xp.ndarray:
            if value.size != 1 or value.data.device_id != self.index:
                return None
            address = value.data.ptr
        elif is_tensor(value) and value.is_cuda and value.get_device() == self.index:
            if value.numel() != 1 or value.is_neg() or value.is_sparse:
                return None
            address = value.data_ptr()
        else:
            return None
        kind = float_kind(value.dtype)
        return None if kind is None or not address else (address, 0, kind, 0.0)

    def capturing(self) -> bool:
        return bool(self._cuda.get_current_stream(self.index).is_capturing())


@functools.cache
def _stream_reader(torch: Any, index: int) -> Callable[[int], int]:
    """Reads the address of torch's current stream; its private way is many times quicker."""

    def public(index: int) -> int:
        return torch.cuda.current_stream(index).cuda_stream

    private = getattr(torch._C, "_cuda_getCurrentRawStream", public)
    return private if private(index) == public(index) else public


@functools.lru_cache(256)
def _external_stream(stream_class: Any, address: int) -> Any:
    return stream_class.from_external(_Handle(address))


@functools.cache
def float_kind(dtype: Any) -> int | None:
    """The `Kind` in losses.cuh of a NumPy or torch dtype."""
    kinds = {"float64": 0, "float32": 1, "float16": 2, "bfloat16": 3}
    return kinds.get(str(dtype).removeprefix("torch."))


def _cupy(needed_by: str) -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs CuPy: install fastslope's extra cuda12 or cuda13, "
            f"whichever matches your driver ({error})"
        ) from error
    return cupy


_gpu = functools.cache(Gpu)


def cuda_device(index: int | None) -> Gpu:
    """The device of this index, or the current one: torch's and CuPy's are the same."""
    cupy = _cupy("device='cuda'")
    try:
        count, current = cupy.cuda.runtime.getDeviceCount(), cupy.cuda.runtime.getDevice()
    except RuntimeError as error:
        raise RuntimeError(f"device='cuda' needs an NVIDIA GPU and its driver: {error}") from error
    if index is not None and index >= count:
        raise ValueError(f"device is 'cuda:{index}', but the last one is 'cuda:{count - 1}'")
    return _gpu(cupy, current if index is None else index)


def cuda_view(name: str, value: Any) -> tuple[Array, Gpu]:
    """A CuPy array over the memory of `value`, and its device."""
    cupy = sys.modules.get("cupy") or _cupy(f"{name} is on a GPU, which")
    if isinstance(value, cupy.ndarray):
        return value, _gpu(cupy, value.data.device_id)
    try:
        if is_tensor(value):
            return _tensor_view(cupy, value), _gpu(cupy, value.get_device())
        if hasattr(value, "__dlpack__"):
            # The producer orders its work before the stream that is current during the exchange.
            device = _gpu(cupy, value.__dlpack_device__()[1])
            with device.active(value):
                array = cupy.from_dlpack(value)
        else:
            array = cupy.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be used as a CUDA array: {error}") from error
    device = _gpu(cupy, array.data.device_id)
    device.borrow(array)
    return array, device


def is_writable(value: Any) -> bool:
    """Whether the owner of a GPU array allows writes. CuPy's view of it keeps no such flag."""
    if is_tensor(value) or isinstance(value, sys.modules["cupy"].ndarray):
        return True
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array):
        return False
    return not getattr(value, "__cuda_array_interface__", {"data": (0, False)})["data"][1]


def _tensor_view(cupy: Any, tensor: Any) -> Array:
    """By address: an exchange protocol would cost time, and order or wait for streams."""
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError("it is a lazily negated or conjugated tensor")
    if tensor.numel() and not tensor.data_ptr():
        kind = type(tensor).__name__
        raise ValueError(f"this {kind} has no memory of its own; a DTensor's is in .full_tensor()")
    dtype = _numpy_dtype(tensor.dtype)
    size = tensor.untyped_storage().nbytes() - tensor.storage_offset() * dtype.itemsize
    memory = cupy.cuda.UnownedMemory(
        tensor.data_ptr(), max(size, 0), tensor.detach(), tensor.get_device()
    )
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


@functools.cache
def _numpy_dtype(torch_dtype: Any) -> np.dtype[Any]:
    name = str(torch_dtype).removeprefix("torch.")
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)
