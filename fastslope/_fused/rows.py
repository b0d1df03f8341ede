"""Gradients for some rows of an array: their checks, and their way to a back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastslope._core import interop
from fastslope._core.devices import CPU, Array, Device
from fastslope._fused.layout import Slot, as_bits, is_masked_array, working
from fastslope._fused.plan import Plan
from fastslope._fused.table import Operands, Table
from fastslope._fused.tensors import announce_writes
from fastslope._fused.weights import Weights, spans_of, view_of_shape


@dataclass(frozen=True, slots=True, eq=False)
class SparseRows:
    """A gradient for the rows `indices` of an array. `values` has the shape of `array[indices]`.

    Repeated indices add up. Other rows and their moments are not touched.

    >>> import fastslope as fs
    >>> table = np.zeros((3, 2))
    >>> _ = fs.SGD(table, lr=1.0).step(SparseRows([2, 0, 2], np.ones((3, 2))))
    >>> table[:, 0]
    array([-1.,  0., -2.])
    """

    indices: Any
    values: Any


class SparseElements(SparseRows):
    """The same for single elements, counted in the order of the array's memory."""


class OutOfRange(ValueError, IndexError):
    """Bad input, as everywhere here, and what indexing the array would raise."""


class _Checked(NamedTuple):
    indices: Array
    values: Array
    slot: Slot
    written: Any  # the values as given, if they are to be zeroed


class RowRunner:
    """Runs plans on some rows of one array. If there are two, the first adds to `totals`.

    Its calls have the stages of a `Runner`'s.
    """

    def __init__(
        self, weights: Weights, index: int, operands: Operands, plans: Sequence[Plan], totals: Array
    ) -> None:
        self._weights, self._index, layout = weights, index, weights.layout
        self._label, self._slot = layout.structure.label("grad", index), layout.slots[index]
        table = Table(layout, {**operands, "weights": weights.addresses}, [])
        backend = layout.device.backend("_fused.rows")
        self._rows = backend.RowLaunch(table, index, plans, working(self._slot.dtype), totals)

    def check(self, grad: SparseRows, write: bool) -> _Checked:
        """On a GPU this waits, if the indices are there."""
        layout, slot, label = self._weights.layout, self._slot, self._label
        if isinstance(grad, SparseElements):
            slot = Slot((slot.size,), slot.dtype, (0,))
        if not slot.shape:
            raise ValueError(f"{label} is SparseRows, but the array has no axis")
        indices = _checked_indices(f"{label}.indices", grad.indices, layout.device, slot.shape[0])
        shape = (*indices.shape, *slot.shape[1:])
        values, dtype = view_of_shape(layout, f"{label}.values", shape, grad.values, write)
        if working(dtype) != working(slot.dtype):
            raise TypeError(f"{label}.values is {dtype}, but the weights are {slot.dtype}")
        if write and self._weights.meet(spans_of([values])).any():
            raise ValueError(f"{label}.values overlaps the weights in memory")
        return _Checked(indices, values, slot, grad.values if write else None)

    def bind(self, checked: _Checked) -> list[Any]:
        """Adds up repeated rows. A row that lies in pieces in memory goes as one row for each."""
        (indices, values, slot, _), xp = checked, self._weights.layout.device.xp
        shape = [slot.shape[axis] for axis in slot.order]
        place, count = slot.order.index(0), indices.size
        pieces, width = math.prod(shape[:place]), math.prod(shape[place + 1 :])
        indices = xp.asarray(indices, np.int64).reshape(count)
        if pieces != 1:
            indices = (xp.arange(pieces)[:, None] * slot.shape[0] + indices).reshape(-1)
        values = values.reshape((count, *slot.shape[1:])).transpose(slot.order)
        values = xp.ascontiguousarray(values, working(slot.dtype)).reshape(pieces * count, width)
        return self._rows.bind(indices, values, pieces * slot.shape[0])

    def finish(self, checked: _Checked) -> None:
        if checked.written is not None:
            as_bits(checked.values)[...] = 0
        written = self._weights.given[self._index], checked.written
        announce_writes(list(filter(interop.is_tensor, written)))


def _checked_indices(label: str, given: Any, ours: Device, rows: int) -> Array:
    if is_masked_array(given) and np.ma.is_masked(given):
        raise ValueError(f"{label} has masked values")
    indices, device = interop.view(label, given) or (np.asarray(given), CPU)
    if device not in (ours, CPU):
        raise ValueError(f"{label} is on {device}, but must be on {ours}")
    if indices.size:
        if indices.dtype.kind not in "iu":
            raise TypeError(f"{label} must be integers, got {indices.dtype}")
        on_host = device.to_host(indices)
        for end in (int(on_host.min()), int(on_host.max())):
            if not 0 <= end < rows:
                raise OutOfRange(f"{label} holds {end:,}, out of range for {rows:,} rows")
    return indices
