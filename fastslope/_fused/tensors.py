"""What fused passes must know about torch's tensors. Nothing here imports torch."""

import sys
from collections.abc import Sequence
from typing import Any

from fastslope._core.interop import is_tensor


def announce_writes(tensors: Sequence[Any]) -> None:
    """Tells autograd, which would otherwise use overwritten values without a word."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def outgrows_storage(tensor: Any) -> bool:
    if tensor.layout is not sys.modules["torch"].strided or is_sharded(tensor):
        return False
    reach = count = tensor.numel()
    if count and not tensor.is_contiguous():
        reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = count and (tensor.storage_offset() + reach) * tensor.itemsize
    return bool(needed > tensor.untyped_storage().nbytes())


def alias(tensor: Any) -> Any:
    """A CPU tensor's memory under a storage of its own.

    torch never again resizes a storage that NumPy has seen, and sharded trainers do so often.
    """
    torch = sys.modules["torch"]
    plain = tensor.is_cpu and not (tensor.is_cuda or tensor.is_neg() or is_sharded(tensor))
    if not (plain and tensor.layout is torch.strided and tensor.is_floating_point()):
        return tensor
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(tensor.detach()))


def is_sharded(value: Any) -> bool:
    """Whether this is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(value: Any) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    if not is_sharded(value):
        return value
    with sys.modules["torch"].no_grad():
        return value.to_local()


def local_reals(value: Any) -> Any:
    """`local`, with a last axis for the two parts of a complex tensor."""
    value = local(value)
    if is_tensor(value) and value.is_complex():
        return sys.modules["torch"].view_as_real(value.detach().resolve_conj())
    return value
