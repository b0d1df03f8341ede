"""CUDA devices, their streams, and other libraries' GPU arrays as CuPy arrays without a copy."""

import functools
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from fastslope._core.devices import Array, Device
from fastslope._core.interop import is_tensor

_ALREADY_ACTIVE = nullcontext()


class _Loans(threading.local):
    """Foreign arrays that must outlive our kernels: their owner knows nothing of our stream."""

    def __init__(self) -> None:
        self.new: list[Array] = []
        self.in_use: deque[tuple[Any, list[Array]]] = deque()


class _Handle(NamedTuple):
    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class Gpu(Device):
    """One CUDA device. There is one object for each, so they compare by identity."""

    kind = "cuda"

    def __init__(self, cupy: Any, index: int) -> None:
        self.xp, self.index, self.name = cupy, index, f"cuda:{index}"
        self._loans = _Loans()

    def active(self, source: Any = None) -> AbstractContextManager[Any]:
        stream = None if isinstance(source, self.xp.ndarray) else self._torch_stream(source)
        borrowed = self._loans.new
        if stream is None and not borrowed and self.xp.cuda.runtime.getDevice() == self.index:
            return _ALREADY_ACTIVE
        self._loans.new = []
        return self._switched(stream, borrowed)

    def _torch_stream(self, source: Any) -> Any:
        """Torch's stream serves a CUDA tensor, and anything else while CuPy's is the default."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.cuda.is_initialized():
            return None
        ours = self.xp.cuda.get_current_stream(self.index).ptr
        theirs = torch._C._cuda_getCurrentRawStream(self.index)
        if theirs == ours or (ours and not (is_tensor(source) and source.is_cuda)):
            return None
        return self.xp.cuda.Stream.from_external(_Handle(theirs))

    @contextmanager
    def _switched(self, stream: Any, borrowed: list[Array]) -> Iterator[None]:
        cuda, in_use = self.xp.cuda, self._loans.in_use
        with cuda.Device(self.index), stream or cuda.get_current_stream(self.index) as current:
            try:
                yield
            finally:
                if borrowed and not current.is_capturing():
                    while in_use and in_use[0][0].done:
                        in_use.popleft()
                    in_use.append((current.record(), borrowed))

    def to_host(self, array: Array) -> np.ndarray:
        """Waits for the whole device, as the last writer may have been on any stream."""
        with self.xp.cuda.Device(self.index) as device:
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
        return bool(self.xp.cuda.get_current_stream(self.index).is_capturing())

    def supersede(self, old: Any, new: Any) -> Any:
        """Keeps the old memory, as a captured graph may go on writing to it."""
        if not hasattr(old, "take_over"):
            return new
        old.take_over(new)
        return old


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
            with device._switched(device._torch_stream(value), []):
                array = cupy.from_dlpack(value)
        else:
            array = cupy.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be used as a CUDA array: {error}") from error
    device = _gpu(cupy, array.data.device_id)
    device._loans.new.append(array)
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
