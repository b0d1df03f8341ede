"""A parameter's state: torch's own tensors, in the form in which kernels can update them."""

from collections.abc import Mapping
from typing import Any

import torch

from fastslope._fused.tensors import is_sharded, local, outgrows_storage


def fills_one_block(tensor: Any, order_of: Any = None) -> bool:
    """With its axes in any order, or in that of another tensor."""
    strides, filled = (tensor if order_of is None else order_of).stride(), 1
    for axis in sorted(range(tensor.ndim), key=strides.__getitem__):
        if tensor.shape[axis] > 1 and tensor.stride(axis) != filled and tensor.numel():
            return False
        filled *= tensor.shape[axis]
    return not (tensor.is_conj() or tensor.is_neg())


def moment_dtype(parameter: Any, state_dtype: str | None) -> Any:
    if state_dtype is None or parameter.is_complex():
        return torch.promote_types(parameter.dtype, torch.float32)
    return getattr(torch, state_dtype)


def is_moment_of(parameter: Any, value: Any, dtype: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return False
    if getattr(value, "placements", None) != getattr(parameter, "placements", None):
        return False
    ours, theirs = local(value), local(parameter)
    return (
        (ours.dtype, ours.device, ours.shape) == (dtype, theirs.device, theirs.shape)
        and fills_one_block(ours, theirs)
        and not outgrows_storage(ours)
    )


@torch.inference_mode(False)
@torch.no_grad()
def new_moment(label: str, parameter: Any, value: Any, dtype: Any) -> Any:
    """A copy of a tensor, or a number throughout."""
    moment = torch.empty_like(local(parameter), dtype=dtype, requires_grad=False)
    if is_sharded(parameter):
        form = {"shape": parameter.shape, "stride": parameter.stride()}
        mesh, placements = parameter.device_mesh, parameter.placements
        moment = torch.distributed.tensor.DTensor.from_local(
            moment, mesh, placements, run_check=False, **form
        )
    if isinstance(value, float):
        return moment.fill_(complex(value, value) if moment.is_complex() else value)
    value = torch.as_tensor(value)
    if value.shape != parameter.shape:
        raise ValueError(
            f"{label} has shape {tuple(value.shape)}, but must have shape {tuple(parameter.shape)}"
        )
    if outgrows_storage(local(value)):
        raise ValueError(f"{label} reaches past its storage, which has been resized or freed")
    return moment.copy_(value.to_dense() if value.is_sparse else value)


def has_values(state: Mapping[str, Any]) -> bool:
    return any(value is not None for value in state.values())


def is_count_of(parameter: Any, value: Any, dtype: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not is_sharded(value)
        and (value.dtype, value.device, value.numel()) == (dtype, parameter.device, 1)
        and not outgrows_storage(value)
    )


@torch.inference_mode(False)
def new_count(label: str, parameter: Any, value: Any, dtype: Any) -> Any:
    count = float(value)
    if not 0 <= count <= 2**52:
        raise ValueError(f"{label} must be from 0 to 2**52, got {count}")
    return local(parameter).new_full((), count, dtype=dtype)


# float32 counts no further than 2**24. They turn into float64 from half of that, and no engine
# takes as many steps again.
MOST_STEPS_OF_AN_ENGINE = 2**22


def count_dtype(states: list[Mapping[str, Any]]) -> Any:
    """As torch's. On a GPU this waits, if there are counts."""
    largest = max((float(state.get("step", 0)) for state in states), default=0)
    wide = largest >= 2 * MOST_STEPS_OF_AN_ENGINE or torch.get_default_dtype() is torch.float64
    return torch.float64 if wide else torch.float32
