"""Compares NumPy arrays with what they were, by reading their C structs.

Python takes a microsecond to fetch an array's address, shape, strides and flags, which is as long
as a whole step on a small array. The fields are those of `PyArrayObject`, fixed by NumPy's ABI.
"""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from fastslope._compile.jit import jitable, kernel
from fastslope._compile.memory import pointer, word

SAME, MOVED, DIFFERENT = range(3)
EMPTY = 64  # the address of an array that has none, as 0 means that none was given

_HEAD = object.__basicsize__  # of any Python object; its last word is the type
_ITEMS = tuple.__basicsize__
_DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(7)
_WRITEABLE = 0x400

# A record for each array. Its shape and strides follow these fields.
_CELL, _NBYTES, _ITEMSIZE, _TYPE, _DESCRIPTOR, _NEEDED_FLAGS, _AXES, _FIELDS = range(8)


@functools.cache
def are_as_expected() -> bool:
    """Whether tuples and arrays are laid out as `check` reads them."""

    def words(address: int, count: int) -> list[int]:
        return list((ctypes.c_int64 * count).from_address(address))

    array = np.zeros((4, 3, 5))[1:, :, ::2]
    held = (array, None)
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return False
    if np.ndarray.__basicsize__ < _HEAD + 8 * (_FLAGS + 1):
        return False
    kind, *fields = words(id(array) + _HEAD - 8, _FLAGS + 2)
    axes, flags = (ctypes.c_int32.from_address(id(array) + _HEAD + 8 * n) for n in (_NDIM, _FLAGS))
    return (
        words(id(held) + _ITEMS, 2) == [id(array), id(None)]
        and (kind, fields[_BASE], fields[_DTYPE])
        == tuple(map(id, (np.ndarray, array.base, array.dtype)))
        and (fields[_DATA], axes.value) == (array.ctypes.data, array.ndim)
        and flags.value == array.flags.num
        and flags.value & _WRITEABLE > 0
        and words(fields[_SHAPE], 3) == list(array.shape)
        and words(fields[_STRIDES], 3) == list(array.strides)
    )


def records(arrays: Sequence[Any], cells: Sequence[int], writes: Sequence[bool]) -> list[int]:
    """What `check` expects of each array or None, and the cell that holds its address."""
    words = []
    for array, cell, written in zip(arrays, cells, writes, strict=True):
        if array is None:
            words += [cell, 0, 0, id(type(None)), 0, 0, 0]
        else:
            words += [cell, array.nbytes, array.itemsize, id(type(array)), id(array.dtype)]
            words += [_WRITEABLE * written, array.ndim, *array.shape, *array.strides]
    return words


@jitable
def item(items: int, index: int) -> int:
    return word(items + _ITEMS, index)


@jitable
def type_of(instance: int) -> int:
    return word(instance + _HEAD, -1)


@jitable
def _address_if_alike(array: int, record: int) -> int:
    if type_of(array) != word(record, _TYPE):
        return -1
    if word(record, _ITEMSIZE) == 0:
        return 0
    fields, axes, flags = array + _HEAD, word(record, _AXES), word(record, _NEEDED_FLAGS)
    if (
        (word(fields, _DTYPE) != word(record, _DESCRIPTOR))
        | (pointer(fields + 8 * _NDIM, np.int32)[0] != axes)
        | (pointer(fields + 8 * _FLAGS, np.int32)[0] & flags != flags)
    ):
        return -1
    axis = 0
    while axis < axes:
        if (word(word(fields, _SHAPE), axis) != word(record, _FIELDS + axis)) | (
            word(word(fields, _STRIDES), axis) != word(record, _FIELDS + axes + axis)
        ):
            return -1
        axis += 1
    return word(fields, _DATA)


@jitable
def _overlaps(spans: int, count: int, start: int, stop: int) -> bool:
    """Whether a range meets any of `count` sorted, disjoint pairs of start and stop."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if word(spans, 2 * middle + 1) <= start:
            low = middle + 1
        else:
            high = middle
    return low < count and word(spans, 2 * low) < stop


def _check(job: int, items: int, addresses: int) -> int:
    """Checks the arrays of the tuple at `items`, or else takes their `addresses` as given.

    A job is five words: the number of arrays, how many of them are weights, which must not have
    moved, the records, the weights' spans and their number. An input may move to any aligned
    place clear of the weights.
    """
    record, outcome, index = word(job, 2), SAME, 0
    while index < word(job, 0):
        array = item(items, index) if items else 0
        address = _address_if_alike(array, record) if array else word(addresses, index)
        cell = pointer(word(record, _CELL), np.int64)
        if address != cell[0]:
            stop = address + word(record, _NBYTES)
            if (address < 0) | (index < word(job, 1)) | (address & (word(record, _ITEMSIZE) - 1)):
                return DIFFERENT
            if stop > address and _overlaps(word(job, 3), word(job, 4), address, stop):
                return DIFFERENT
            cell[0], outcome = address, MOVED
        record += 8 * (_FIELDS + 2 * word(record, _AXES))
        index += 1
    return outcome


@functools.cache
def checker() -> Any:
    return kernel(_check).compile((numba.int64,) * 3)
