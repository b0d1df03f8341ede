"""Other libraries' arrays, seen as NumPy or CuPy arrays without a copy."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastslope._core.devices import CPU, Array, Device

_DLPACK_CUDA = (2, 13)  # kDLCUDA and kDLCUDAManaged
TENSOR, JAX = "torch.Tensor", "jax.Array"
COLUMNS = (
    "pandas.Series",
    "pandas.Index",
    "polars.Series",
    "pyarrow.Array",
    "pyarrow.ChunkedArray",
)
FRAMES = ("pandas.DataFrame", "polars.DataFrame")


def _family(kind: type) -> str | None:
    """The name of the class above that this one is, or derives from. Nothing is imported."""
    for name in (TENSOR, JAX, *COLUMNS, *FRAMES):
        library, _, base = name.partition(".")
        if issubclass(kind, getattr(sys.modules.get(library), base, ())):
            return name
    return None


family: Callable[[type], str | None] = functools.lru_cache(_family)


def is_tensor(value: Any) -> bool:
    return family(type(value)) == TENSOR


def on_gpu(value: Any) -> bool:
    """Whether this is an array in CUDA memory."""
    known = family(type(value))
    if known == TENSOR:
        return bool(value.is_cuda)
    # Ten times as fast as DLPack's answer, but `platform` crashes on a deleted or donated array.
    if known == JAX and (value.is_deleted() or value.platform() == "cpu"):
        return False
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(value, "__cuda_array_interface__")


def view(name: str, value: Any) -> tuple[Array, Device] | None:
    """An array that shares the memory of `value`, and its device; None if `value` is no array."""
    if isinstance(value, np.ndarray):
        return value, CPU
    if on_gpu(value):
        from fastslope._core.gpu import cuda_view

        return cuda_view(name, value)
    try:
        if is_tensor(value):
            return _tensor_view(value), CPU
        if hasattr(value, "__array_namespace__"):  # unlike DLPack, this route carries bfloat16
            return np.asarray(value), CPU
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value), CPU
    except (TypeError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} cannot be used as a CPU or CUDA array: {error}") from error
    return None


def _tensor_view(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        import ml_dtypes

        return tensor.detach().view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()
