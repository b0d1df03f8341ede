"""torch's sparse gradients as the core's."""

from typing import Any

import torch

from fastslope._fused.rows import SparseElements, SparseRows
from fastslope._fused.tensors import local_reals


def sparse_rows(array: Any, grad: Any) -> SparseRows:
    """The uncoalesced entries, since the kernels add up repeats more quickly than torch."""
    indices, values, axes = grad._indices(), local_reals(grad._values()), grad.sparse_dim()
    if axes == 1:
        return SparseRows(indices[0], values)
    within = indices.new_zeros(())
    for size, stride in zip(array.shape[axes:], array.stride()[axes:], strict=True):
        within = within[..., None] + torch.arange(size, device=indices.device) * stride
    starts = (indices * indices.new_tensor(array.stride()[:axes])[:, None]).sum(0)
    return SparseElements(starts.view(-1, *[1] * within.ndim) + within, values)
