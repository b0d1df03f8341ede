"""The caller's weights, which are updated in place wherever their owner has put them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastslope._core.devices import Array
from fastslope._core.interop import is_tensor
from fastslope._fused.guard import describer
from fastslope._fused.layout import Layout, address_of, as_bits, float_view, slot_of
from fastslope._fused.nest import Structure


def checked_view(
    layout: Layout, name: str, index: int, value: Any, writes: bool
) -> tuple[Array, str]:
    """A view of what is given for the `index`th slot, and its dtype."""
    label = layout.structure.label(name, index)
    return view_of_shape(layout, label, layout.slots[index].shape, value, writes)


def view_of_shape(
    layout: Layout, label: str, shape: tuple[int, ...], value: Any, writes: bool
) -> tuple[Array, str]:
    array, device, dtype = float_view(label, value)
    if device is not layout.device:
        raise ValueError(f"{label} is on {device}, but must be on {layout.device}")
    if array.shape != shape:
        raise ValueError(f"{label} has shape {array.shape}, but must have shape {shape}")
    if writes and (
        _is_copy(array, value) or not device.backend("_fused.update").is_writable(array, value)
    ):
        raise ValueError(f"{label} is read-only or immutable, so it cannot be changed in place")
    return array, dtype


def _is_copy(view: Array, value: Any) -> bool:
    """A scalar or a lazy array gives new memory each time that it is viewed."""
    if describer(value) is not None or not view.size:
        return False
    return address_of(float_view("", value)[0]) != address_of(view)


def span(array: Array) -> tuple[int, int]:
    """The array's first byte, and the one after its last."""
    if array.flags.forc:
        return (start := address_of(array)), start + array.nbytes
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    start = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def spans_of(arrays: Iterable[Array]) -> np.ndarray:
    """Sorted, a row for each array that is not empty."""
    return np.array(sorted(span(array) for array in arrays if array.size), np.int64).reshape(-1, 2)


def first_overlap(spans: Sequence[tuple[int, int, str]]) -> tuple[str, str] | None:
    """The labels of two spans that share memory."""
    pairs = itertools.pairwise(sorted(spans))
    return next(((a[2], b[2]) for a, b in pairs if a[1] > b[0]), None)


class Weights:
    """Where the caller's arrays are now. No address here is good once they have `moved`."""

    def __init__(
        self, structure: Structure, given: tuple[Any, ...], layout: Layout | None = None
    ) -> None:
        """With a `layout`, only the arrays' order in memory may differ from it."""
        layout = layout or Layout.of("weights", structure, given)
        self.given, self.views, slots, spans = given, [], [], []
        for index, (slot, item) in enumerate(zip(layout.slots, given, strict=True)):
            label = structure.label("weights", index)
            array, dtype = view_of_shape(layout, label, slot.shape, item, writes=True)
            if dtype != slot.dtype:
                raise TypeError(f"{label} has changed from {slot.dtype} to {dtype}")
            if not (slot.holds(array) or (slot := slot_of(array, dtype)).holds(array)):
                raise ValueError(
                    f"{label} must be contiguous and aligned, with its axes in any one order, "
                    f"but has strides {array.strides}; make a copy and train that"
                )
            self.views.append(array)
            slots.append(slot)
            spans += [(*span(array), label)] if array.size else []
        if (shared := first_overlap(spans)) is not None:
            raise ValueError(f"{shared[0]} and {shared[1]} overlap; pass tied weights only once")
        reordered = tuple(slots) != layout.slots
        self.layout = layout._replace(slots=tuple(slots)) if reordered else layout
        self.bits, self.spans = list(map(as_bits, self.views)), spans_of(self.views)
        self.addresses = list(map(address_of, self.views))
        self.tensors = list(filter(is_tensor, given))
        pairs = zip(given, self.views, strict=True)
        self.watched = tuple(item if describer(item) else view for item, view in pairs)
        self._seen = self._described()

    def _described(self) -> list[Any]:
        return [describer(item)(item) for item in self.watched]  # type: ignore[misc]

    def moved(self) -> bool:
        return self._described() != self._seen

    def followed(self) -> "Weights":
        """The same arrays where they are now. One that has changed shape or dtype is refused."""
        return Weights(self.layout.structure, self.given, self.layout) if self.moved() else self

    def meet(self, spans: np.ndarray) -> np.ndarray:
        """For each row of start and stop, whether it shares memory with the weights."""
        starts, stops = self.spans.T
        return stops.searchsorted(spans[:, 0], "right") < starts.searchsorted(spans[:, 1])
