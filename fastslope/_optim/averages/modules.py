"""Averages of torch modules. Nothing here imports torch."""

import sys
from typing import Any

from fastslope._core.interop import is_tensor


def is_module(value: Any) -> bool:
    """A ParameterList counts as the list that it is."""
    nn = sys.modules.get("torch.nn")
    return (
        nn is not None and isinstance(value, nn.Module) and not isinstance(value, nn.ParameterList)
    )


def tensors_of(module: Any) -> dict[str, Any]:
    """The parameters and buffers that the module saves, by name."""
    return {name: t for name, t in module.state_dict(keep_vars=True).items() if is_tensor(t)}


def is_not_averaged(value: Any) -> bool:
    """Such as BatchNorm's count of batches."""
    if is_tensor(value):
        return not (value.is_floating_point() or value.is_complex())
    return value is None
