"""Users' losses and series, checked and seen as float arrays or Python floats."""

import datetime
import functools
import math
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastslope._core import checks, frames, interop
from fastslope._core.checks import HOST_SCALARS
from fastslope._core.devices import CPU, Array, Device

MAX_WINDOW = 100_000_000
_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
SEQUENCES = frozenset({list, tuple, deque})
_packer = functools.lru_cache(lambda size: struct.Struct(f"{size}d").pack)


def floats(name: str, values: Any, halves: bool = False) -> tuple[Array, Device]:
    """`values` as a float32 or float64 array where they are; one that is already is not copied.

    With `halves`, half precision on a GPU passes too, so that a push needs no conversion.
    """
    if type(values) is np.ndarray and values.dtype in _FLOATS:
        return values, CPU
    if type(values) in SEQUENCES and values and type(values[0]) in HOST_SCALARS:
        try:  # twice as fast as NumPy, when it can be done
            return np.frombuffer(_packer(len(values))(*values)), CPU
        except struct.error:
            pass
    array, device = as_array(name, values)
    if array.dtype in _FLOATS:
        return array, device
    if device is CPU and array.dtype.kind in "biuf":
        return array.astype(np.float64), CPU
    if halves and device is not CPU and array.dtype.name in ("float16", "bfloat16"):
        return array, device
    if array.dtype.kind == "O" and array.ndim:
        return _from_objects(name, array), CPU
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        kinds = {"U": "text", "S": "bytes", "T": "text", "O": type(values).__name__}
        found = kinds.get(array.dtype.kind, array.dtype)
        raise TypeError(f"{name} must be a sequence or array of real numbers, got {found}")
    with device.active(values):
        return array.astype(np.float64), device


def as_array(name: str, values: Any) -> tuple[Array, Device]:
    """In their own dtype, but for masked entries, which become NaN."""
    if type(values) is np.ndarray:
        return values, CPU
    known = interop.family(type(values))
    if known in interop.COLUMNS:
        return frames.column_values(values, known), CPU
    if known in interop.FRAMES:
        return _from_frame(name, values), CPU
    if isinstance(values, np.ma.MaskedArray):
        return np.where(values.mask, np.nan, floats(name, values.data)[0]), CPU
    array, device = interop.view(name, values) or (_from_sequence(name, values), CPU)
    return np.asarray(array) if device is CPU else array, device


def _from_frame(name: str, frame: Any) -> np.ndarray:
    if (table := frames.real_table(frame)) is not None:
        return table
    table = np.empty(frame.shape, order="F")
    columns = frame.items() if hasattr(frame, "items") else frame.to_dict().items()
    for index, (label, column) in enumerate(columns):
        table[:, index] = floats(f"{name}'s column {label!r}", column)[0]
    return table


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    if set(map(type, array.flat)) <= {*HOST_SCALARS, type(None)}:
        return array.astype(np.float64)
    label = f"each item of {name}"
    numbers = [math.nan if frames.is_missing(x) else checks.number(label, x) for x in array.flat]
    return np.array(numbers, np.float64).reshape(array.shape)


def _from_sequence(name: str, values: Any) -> np.ndarray:
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step)
    if isinstance(values, Iterator):
        values = list(values)
    if isinstance(values, list | tuple | deque) and values:
        if interop.on_gpu(values[0]):
            raise TypeError(f"{name} is a list of GPU arrays; stack them into one")
        if interop.is_tensor(values[0]):  # they may require grad, which NumPy refuses
            values = [
                item.item() if getattr(item, "ndim", 1) == 0 else floats(name, item)[0]
                for item in values
            ]
        elif isinstance(values[0], datetime.date):  # NumPy is slow to see that these are objects
            return np.fromiter(values, object, len(values))
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is ragged: its series differ in length") from error


def on_device(name: str, values: Any, device: Device, halves: bool = False) -> Array:
    """`floats` for an object that lives on `device`."""
    array, found = floats(name, values, halves)
    if found is not device:
        raise ValueError(
            f"{name} is on {found}, but this object is on {device}; "
            "move it, or choose the object's place with device="
        )
    return array


def scalar(name: str, value: Any, device: Device) -> Any:
    """One number: a Python float, or the back end's reference to it if it is on this GPU."""
    if getattr(value, "is_cpu", False) or type(value) is np.ndarray:  # the way below is slow
        try:
            if type(number := value.item()) is float:
                return number
        except (RuntimeError, ValueError):
            pass
        return checks.number(name, value)
    if type(value) in HOST_SCALARS:
        return float(value)
    if (found := device.scalar_in_place(value)) is not None:
        return found
    if not interop.on_gpu(value):
        return checks.number(name, value)
    array = on_device(name, value, device, halves=True)
    if array.size != 1:
        raise ValueError(f"{name} must be a single number, got shape {array.shape}")
    return array.reshape(1)
