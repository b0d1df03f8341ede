"""The `all_reduce` hook for torch.distributed."""

from typing import Any

import torch
from torch import distributed

from fastslope._core.distributed import AllReduce


def all_reduce(value: float, group: Any = None) -> float:
    """The sum of `value` over the ranks of a process group."""
    # Such as "cpu:gloo,cuda:nccl". get_backend says "undefined" unless a back end was named.
    devices = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]
    tensor = torch.tensor(value, dtype=torch.float64, device=device)
    distributed.all_reduce(tensor, group=group)
    return tensor.item()


def default_all_reduce() -> AllReduce | None:
    running = distributed.is_available() and distributed.is_initialized()
    return all_reduce if running and distributed.get_world_size() > 1 else None
