"""The structure, shapes and memory order of a set of weights."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastslope._core import interop
from fastslope._core.devices import Array, Device
from fastslope._core.state import State, require_same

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


def float_view(name: str, value: Any) -> tuple[Array, Device, str]:
    """A view of an array of floats, its device and the name of its dtype."""
    if interop.is_tensor(value) and _outgrows_storage(value):
        raise ValueError(f"{name} reaches past its storage, which has been resized or freed")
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


def _outgrows_storage(tensor: Any) -> bool:
    if str(tensor.layout) != "torch.strided" or not tensor.numel():
        return False
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach + 1) * tensor.element_size()
    return bool(needed > tensor.untyped_storage().nbytes())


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


class Structure(NamedTuple):
    """How the caller holds its arrays: `kind` is "array", "list" or "dict".

    A dict's `keys` are sorted, so that state does not depend on the order `given`.
    """

    kind: str
    keys: tuple[Any, ...]
    given: tuple[Any, ...] = ()

    @classmethod
    def of(cls, name: str, value: Any) -> tuple["Structure", tuple[Any, ...]]:
        """The structure of `value`, and the arrays in it."""
        if isinstance(value, Mapping):
            kind, keys = "dict", tuple(sorted(value, key=str))
            items = tuple(value[key] for key in keys)
        elif isinstance(value, Iterable) and not hasattr(value, "shape"):
            items = tuple(value)
            kind, keys = "list", tuple(range(len(items)))
        else:
            kind, keys, items = "array", (0,), (value,)
        if not items:
            raise ValueError(f"{name} holds no arrays")
        return cls(kind, keys, tuple(value) if kind == "dict" else ()), items

    def label(self, name: str, index: int) -> str:
        return name if self.kind == "array" else f"{name}[{self.keys[index]!r}]"

    def items(self, name: str, value: Any) -> tuple[Any, ...]:
        """The arrays of another value of this structure, in order."""
        kind, keys, _ = self
        if kind == "array":
            return (value,)
        if kind == "list":
            if type(value) is not list:
                given, value = self.of(name, value)
                if given.kind != "list":
                    raise TypeError(f"{name} must be a list of {len(keys)} arrays, as before")
            items = tuple(value)
            if len(items) != len(keys):
                raise ValueError(f"{name} must have {len(keys)} arrays, got {len(items)}")
            return items
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict of arrays, got {type(value).__name__}")
        if len(value) != len(keys) or not all(map(value.__contains__, keys)):
            odd = sorted(map(repr, set(keys).symmetric_difference(value)))
            raise ValueError(f"{name} must have the weights' keys; it differs in {', '.join(odd)}")
        return tuple(map(value.__getitem__, keys))

    def pack(self, items: Sequence[Any]) -> Any:
        if self.kind == "dict":
            return dict.fromkeys(self.given) | dict(zip(self.keys, items, strict=True))
        return items[0] if self.kind == "array" else list(items)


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

    def described(self) -> State:
        """What saved state must agree with. Memory order and device are free to differ."""
        kind, keys, _ = self.structure
        return {
            "structure": kind,
            "keys": [key if type(key) in (str, int) else str(key) for key in keys],
            "shapes": [list(slot.shape) for slot in self.slots],
            "dtypes": [slot.dtype for slot in self.slots],
        }

    def require(self, state: Mapping[str, Any]) -> None:
        require_same(state, **self.described())
