"""The quick test that a torch optimizer's parameters and state are where they were."""

import operator
import weakref
from itertools import chain
from typing import Any

import torch

from fastslope._fused.tensors import local

parameters_of = operator.itemgetter("params")


def address_of(value: Any) -> int:
    """0 for all but a dense tensor."""
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return local(value).data_ptr() if dense else 0


class StateGuard:
    """A step's own guard sees the parameters move, but for `adapted` ones, which it never meets.

    State is held weakly, so that whoever drops or offloads it frees its memory.
    """

    def __init__(self, optimizer: Any, adapted: list[Any], idle: list[Any]) -> None:
        self._adapted, self._idle, self._dropped = adapted, idle, list[Any]()
        values = _values(optimizer.state)
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        self._references = [weakref.ref(tensor, self._dropped.append) for tensor in tensors]
        plain = all(type(value) is torch.Tensor and not value.is_sparse for value in values)
        self._plain = (
            plain and not adapted and all(type(s) is dict for s in optimizer.state.values())
        )
        self._seen = self._look(optimizer)

    def _look(self, optimizer: Any) -> list[int]:
        listed, state = list(map(parameters_of, optimizer.param_groups)), optimizer.state
        if self._plain:
            addresses = map(torch.Tensor.data_ptr, chain(*map(dict.values, state.values())))
        else:
            addresses = map(address_of, _values(state) + self._adapted)
        return [*map(len, listed), *map(id, chain(*listed)), *addresses]

    def sees_no_change(self, optimizer: Any) -> bool:
        try:
            if self._dropped or self._look(optimizer) != self._seen:
                return False
        except (TypeError, RuntimeError):  # the state is no longer plain
            return False
        return not (self._idle and any(parameter.grad is not None for parameter in self._idle))


def _values(state: Any) -> list[Any]:
    return [value for each in state.values() if isinstance(each, dict) for value in each.values()]
