"""One gradient norm for parameters that are DTensors."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import distributed

from fastslope._fused.tensors import is_sharded
from fastslope._optim import norm
from fastslope._optim.stepper import Call


def widest_mesh(parameters: Iterable[Any]) -> Any:
    """The one whose ranks hold the whole model between them; None without a DTensor."""
    meshes = [parameter.device_mesh for parameter in parameters if is_sharded(parameter)]
    return max(meshes, key=lambda mesh: mesh.size(), default=None)


def portion(parameter: Any, mesh: Any) -> float:
    """One over the number of the mesh's ranks that hold the same values as this one."""
    placements = enumerate(parameter.placements if is_sharded(parameter) else ())
    shards = [parameter.device_mesh.size(axis) for axis, p in placements if not p.is_replicate()]
    return float(math.prod(shards) / mesh.size())


def placed_like(parameter: Any, grad: Any) -> Any:
    """A gradient may be a sum that is yet to be taken."""
    if is_sharded(grad) and grad.placements != parameter.placements:
        return grad.redistribute(parameter.device_mesh, parameter.placements)
    return grad


def add_up(mesh: Any, calls: Sequence[Call]) -> None:
    """As `norm.add_up`, but on the mesh's own device it makes the host wait for nothing."""

    def reduced(tensor: Any) -> Any:
        for axis in range(mesh.ndim):
            distributed.all_reduce(tensor, group=mesh.get_group(axis))
        return tensor

    def all_reduce(value: float) -> float:
        return reduced(torch.tensor(value, dtype=torch.float64, device=mesh.device_type)).item()

    if len(calls) == 1 and calls[0].device.kind == mesh.device_type:
        with calls[0].active():
            reduced(torch.from_dlpack(calls[0].squares))
    else:
        norm.add_up(all_reduce, calls)
