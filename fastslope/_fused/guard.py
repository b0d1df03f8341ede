"""The quick test that a call's arrays are like those of the last call that was checked in full."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastslope._core.devices import Array
from fastslope._core.interop import is_tensor
from fastslope._fused import exchange, headers
from fastslope._fused.layout import address_of, is_masked_array

Describe = Callable[[Any], tuple[int, Any]]


def _numpy(array: Any) -> tuple[int, Any]:
    return array.ctypes.data, (array.dtype, array.shape, array.strides, array.flags.writeable)


def _cupy(array: Any) -> tuple[int, Any]:
    form = array.dtype, array.shape, array.strides, array.data.device_id
    return array.data.ptr or headers.EMPTY, form


def _tensor(tensor: Any) -> tuple[int, Any]:
    capacity = tensor.untyped_storage().nbytes()  # a storage can shrink under its tensor
    form = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, capacity
    return tensor.data_ptr() or headers.EMPTY, form


def _none(_: None) -> tuple[int, Any]:
    return 0, None


def describer(value: Any) -> Describe | None:
    """How to read the address and the form of such a value; None if only through a view."""
    if value is None:
        return _none
    if isinstance(value, np.ndarray):
        return None if is_masked_array(value) else _numpy  # a mask can change unseen
    if is_tensor(value):
        return _tensor
    cupy = sys.modules.get("cupy")
    return _cupy if cupy is not None and isinstance(value, cupy.ndarray) else None


class Guard:
    """`check` writes the inputs' addresses to `cells`, and gives a `headers` outcome.

    `items` is a tuple of the weights, then the inputs; `views` are their NumPy or CuPy views.
    `spans` are the weights' sorted byte ranges.
    """

    def __init__(
        self,
        items: tuple[Any, ...],
        views: Sequence[Array | None],
        cells: Sequence[int],
        spans: np.ndarray,
        writes_inputs: bool,
    ) -> None:
        weights = len(items) - len(cells)
        self._describers: list[Any] = [describer(item) for item in items]
        self._types = list(map(type, items))
        addresses, self._forms = self._read(items)
        self._all_numpy = set(self._describers) <= {_numpy, _none} and headers.are_as_expected()
        self._addresses = np.array(addresses, np.int64)
        self._addresses_at = address_of(self._addresses)
        export = set(self._describers) - {_none} == {_tensor} and exchange.exporter()
        self._exchange = exchange.Exchange(export, items, self._addresses) if export else None
        pinned = self._addresses[:weights].copy()
        cells = [*range(address_of(pinned), address_of(pinned) + 8 * weights, 8), *cells]
        writes = [True] * weights + [writes_inputs] * (len(items) - weights)
        arrays = items if self._all_numpy else views
        records = np.array(headers.records(arrays, cells, writes), np.int64)
        job = np.array([len(items), weights, address_of(records), address_of(spans), len(spans)])
        self._memory = pinned, records, spans, job  # and `_forms` keeps the dtypes alive
        self._job, self._check = address_of(job), headers.checker()

    def check(self, items: tuple[Any, ...]) -> int:
        if self._all_numpy:
            return self._check(self._job, id(items), 0)
        if not (self._exchange.read(items) if self._exchange else self._read_in_public(items)):
            return headers.DIFFERENT
        return self._check(self._job, 0, self._addresses_at)

    def _read_in_public(self, items: tuple[Any, ...]) -> bool:
        if list(map(type, items)) != self._types:
            return False
        try:
            self._addresses[:], forms = self._read(items)
        except RuntimeError:  # a sparse tensor has no address; the full check says so
            return False
        return forms == self._forms

    def _read(self, items: tuple[Any, ...]) -> Any:
        return zip(*map(operator.call, self._describers, items), strict=True)
