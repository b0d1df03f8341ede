"""The structure, shapes and memory order of a set of weights."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastslope._core import interop
from fastslope._core.devices import Array, Device
from fastslope._core.state import State
from fastslope._fused import tensors
from fastslope._fused.nest import Structure

ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
HALVES = ("float16", "bfloat16")
ALIGNMENT = 64

_names: dict[Any, str] = {}  # `dtype.name` is slow


def working(dtype: str) -> str:
    """The precision of the arithmetic on values stored in `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def address_of(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def as_bits(array: Array) -> Array:
    """A view that either array library can copy, whatever the dtype."""
    return array.view(f"u{array.itemsize}")


def is_masked_array(value: Any) -> bool:
    return type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray)


def float_view(name: str, value: Any) -> tuple[Array, Device, str]:
    """A view of an array of floats, its device and the name of its dtype."""
    if interop.is_tensor(value):
        if tensors.outgrows_storage(value):
            raise ValueError(f"{name} reaches past its storage, which has been resized or freed")
        if tensors.is_sharded(value):
            raise TypeError(f"{name} is a DTensor: pass its to_local(), or use fastslope.torch")
        value = tensors.alias(value)
    elif is_masked_array(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values; say what they stand for, with filled()")
    found = interop.view(name, np.asarray(value) if isinstance(value, np.generic) else value)
    if found is None:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    array, device = found
    if array.dtype not in _names:
        if array.dtype.name not in ITEMSIZE or not array.dtype.isnative:
            raise TypeError(f"{name} must be one of {', '.join(ITEMSIZE)}, got {array.dtype}")
        _names[array.dtype] = array.dtype.name
    return (
        np.asarray(array) if isinstance(array, np.ndarray) else array,
        device,
        _names[array.dtype],
    )


def aligned_zeros(device: Device, nbytes: int) -> Array:
    raw = device.xp.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + nbytes]


class Slot(NamedTuple):
    """One array. `order` lists its axes from the slowest in memory to the fastest."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def holds(self, array: Array) -> bool:
        """Whether the array fills one aligned block of memory in this order."""
        in_order = array.transpose(self.order).flags.c_contiguous
        return in_order and address_of(array) % array.itemsize == 0

    def shaped(self, flat: Array) -> Array:
        """A view of `flat` whose last axis is unfolded into this shape and order."""
        lead = flat.ndim - 1
        in_order = flat.reshape((*flat.shape[:lead], *(self.shape[axis] for axis in self.order)))
        back = (lead + self.order.index(axis) for axis in range(len(self.order)))
        return in_order.transpose((*range(lead), *back))


def slot_of(array: Array, dtype: str) -> Slot:
    order = tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
    return Slot(array.shape, dtype, order)


class Layout(NamedTuple):
    structure: Structure
    slots: tuple[Slot, ...]
    device: Device

    @classmethod
    def of(cls, name: str, structure: Structure, items: Sequence[Any]) -> "Layout":
        found = [float_view(structure.label(name, i), item) for i, item in enumerate(items)]
        for index, (_, device, _) in enumerate(found):
            if device is not found[0][1]:
                raise ValueError(
                    f"{structure.label(name, index)} is on {device}, "
                    f"but {structure.label(name, 0)} is on {found[0][1]}"
                )
        slots = tuple(slot_of(array, dtype) for array, _, dtype in found)
        return cls(structure, slots, found[0][1])

    @property
    def dtypes(self) -> list[str]:
        return [slot.dtype for slot in self.slots]

    def described(self) -> State:
        """What saved state must agree with. Memory order and device are free to differ."""
        return {
            **self.structure.described(),
            "shapes": [list(slot.shape) for slot in self.slots],
            "dtypes": self.dtypes,
        }

    def require(self, state: Mapping[str, Any], whose: str = "state") -> None:
        """Refuses the state of other weights, and names the first array that differs."""
        ours = self.described()
        if (state["structure"], state["keys"]) != (ours["structure"], ours["keys"]):
            raise ValueError(f"{whose}'s structure differs: {self._oddity(state)}")
        for key in ("shapes", "dtypes"):
            for index, pair in enumerate(itertools.zip_longest(state[key], ours[key])):
                if pair[0] != pair[1]:
                    there, here = (tuple(item) if type(item) is list else item for item in pair)
                    label = self.structure.label("weights", index)
                    raise ValueError(
                        f"{whose}'s {key} differ: {label} is {there} there, {here} here"
                    )

    def _oddity(self, state: Mapping[str, Any]) -> str:
        theirs, ours = (
            [nest.label("weights", index) for index in range(nest.size)]
            for nest in map(Structure.from_described, (state, self.structure.described()))
        )
        if extra := set(theirs) - set(ours):
            return f"it has {min(extra)}, which is not here"
        if missing := set(ours) - set(theirs):
            return f"it lacks {min(missing)}"
        return "its arrays are in other containers"
