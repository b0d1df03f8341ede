"""The caller's weights, which are updated in place wherever their owner has put them."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastslope._core.devices import Array
from fastslope._core.interop import is_tensor
from fastslope._fused.guard import describer
from fastslope._fused.layout import Layout, Structure, address_of, as_bits, float_view

# By `place`: the true values of weights that hold an average for now.
set_aside: dict[tuple[Any, ...], Array] = {}


def place(array: Array) -> tuple[Any, ...]:
    return address_of(array), array.shape, array.strides


def checked_view(
    layout: Layout, name: str, index: int, value: Any, writes: bool
) -> tuple[Array, str]:
    """A view of what is given for the `index`th slot, and its dtype."""
    label, shape = layout.structure.label(name, index), layout.slots[index].shape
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
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    start = address_of(array) + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.itemsize


def first_overlap(spans: Sequence[tuple[int, int, str]]) -> tuple[str, str] | None:
    """The labels of two spans that share memory."""
    pairs = itertools.pairwise(sorted(spans))
    return next(((a[2], b[2]) for a, b in pairs if a[1] > b[0]), None)


def announce_writes(tensors: Sequence[Any]) -> None:
    """Tells autograd, which would otherwise use overwritten values without a word."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


class Weights:
    def __init__(self, weights: Any) -> None:
        structure, self.given = Structure.of("weights", weights)
        self.layout = Layout.of("weights", structure, self.given)
        self.tensors = [item for item in self.given if is_tensor(item)]
        self._attach()

    def _attach(self) -> None:
        layout, views = self.layout, []
        for index, (slot, item) in enumerate(zip(layout.slots, self.given, strict=True)):
            label = layout.structure.label("weights", index)
            array, dtype = checked_view(layout, "weights", index, item, writes=True)
            if dtype != slot.dtype:
                raise TypeError(f"{label} has changed from {slot.dtype} to {dtype}")
            if not slot.holds(array):
                raise ValueError(
                    f"{label} must be contiguous and aligned, with its axes in any one order, "
                    f"but has strides {array.strides}; make a copy and train that"
                )
            views.append(array)
        labelled = [
            (*span(array), layout.structure.label("weights", index))
            for index, array in enumerate(views)
            if array.size
        ]
        if (shared := first_overlap(labelled)) is not None:
            raise ValueError(f"{shared[0]} and {shared[1]} overlap; pass tied weights only once")
        self.views, self._bits = views, list(map(as_bits, views))
        self.addresses = list(map(address_of, views))
        self.spans = np.array(sorted(item[:2] for item in labelled), np.int64).reshape(-1, 2)
        self.watched = tuple(
            item if describer(item) else view for item, view in zip(self.given, views, strict=True)
        )
        self._seen = self._described()

    @property
    def bits(self) -> list[Array]:
        """Where the weights' own values are, even while an average is swapped into them."""
        return (
            [set_aside.get(place(bits), bits) for bits in self._bits] if set_aside else self._bits
        )

    @property
    def swapped(self) -> bool:
        return any(place(bits) in set_aside for bits in self._bits)

    def _described(self) -> list[Any]:
        return [describer(item)(item) for item in self.watched]  # type: ignore[misc]

    def refresh(self) -> None:
        """Follows weights that have moved, and refuses any that have changed form."""
        if self._described() != self._seen:
            self._attach()
