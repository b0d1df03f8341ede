"""Compares torch tensors with what they were, through DLPack's C exchange interface.

Python takes half a microsecond to fetch a tensor's address and form, and a model has hundreds.
"""

import ctypes
import functools
import itertools
import sys
from typing import Any

import numba
import numpy as np

from fastslope._compile.jit import jitable, kernel
from fastslope._compile.memory import call_c, pointer, word
from fastslope._fused import headers
from fastslope._fused.layout import address_of

# The words of a DLTensor. One holds the number of axes and, above it, the dtype.
_DATA, _DEVICE, _AXES_AND_DTYPE, _SHAPE, _STRIDES, _OFFSET, _TENSOR_WORDS = range(7)
# A job's words, which a DLTensor follows.
_COUNT, _EXPORT, _CLEAR_ERROR, _FORMS, _ADDRESSES, _JOB_WORDS = range(6)
_EXPORT_IN_TABLE = 5  # DLPackExchangeAPI's dltensor_from_py_object_no_sync


@jitable
def _differs(known: int, value: int, recording: int) -> bool:
    if recording:
        pointer(known, np.int64)[0] = value
    return word(known, 0) != value


def _read(job: int, items: int, recording: int) -> bool:
    """Writes the addresses of a tuple's tensors. False if a type or a form is not as recorded."""
    known, tensor = word(job, _FORMS), job + 8 * _JOB_WORDS
    addresses = pointer(word(job, _ADDRESSES), np.int64)
    for index in range(word(job, _COUNT)):
        item = headers.item(items, index)
        if _differs(known, headers.type_of(item), recording):
            return False
        known += 8
        if not addresses[index]:  # None
            continue
        if call_c(word(job, _EXPORT), item, tensor):  # a sparse tensor has no address
            call_c(word(job, _CLEAR_ERROR), 0, 0)
            return False
        for field in (_DEVICE, _AXES_AND_DTYPE):
            if _differs(known, word(tensor, field), recording):
                return False
            known += 8
        for axis in range(word(tensor, _AXES_AND_DTYPE) & 0xFFFFFFFF):
            for field in (_SHAPE, _STRIDES):
                if _differs(known, word(word(tensor, field), axis), recording):
                    return False
                known += 8
        addresses[index] = word(tensor, _DATA) + word(tensor, _OFFSET) or headers.EMPTY
    return True


class Exchange:
    """For a tuple of tensors and None. `addresses` must be 0 for None, and for nothing else."""

    def __init__(self, export: int, items: tuple[Any, ...], addresses: np.ndarray) -> None:
        self._present = [item is not None for item in items]
        self.forms = np.zeros(sum(1 if t is None else 3 + 2 * t.ndim for t in items), np.int64)
        clear = ctypes.cast(ctypes.pythonapi.PyErr_Clear, ctypes.c_void_p).value
        words = [len(items), export, clear, address_of(self.forms), address_of(addresses)]
        self._job = np.array(words + [0] * _TENSOR_WORDS, np.int64)
        self._job_at, self._read, torch = address_of(self._job), _reader(), sys.modules["torch"]
        self._storage, self._nbytes = torch.Tensor.untyped_storage, torch.UntypedStorage.nbytes
        self._read(self._job_at, id(items), 1)
        self._capacities = self._capacities_of(items)

    def _capacities_of(self, items: tuple[Any, ...]) -> list[int]:
        """A storage can shrink under its tensor."""
        return list(map(self._nbytes, map(self._storage, itertools.compress(items, self._present))))

    def read(self, items: tuple[Any, ...]) -> bool:
        """Writes the addresses, if all else is as it was."""
        alike = self._read(self._job_at, id(items), 0)
        return alike and self._capacities_of(items) == self._capacities


@functools.cache
def _reader() -> Any:
    return kernel(_read).compile((numba.int64,) * 3)


@functools.cache
def exporter() -> int:
    """The address of torch's function; 0 if it has none, or describes a tensor otherwise."""
    torch, name = sys.modules["torch"], b"dlpack_exchange_api"
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if not (name.decode() in repr(capsule) and headers.are_as_expected()):
        return 0
    opened = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    major_version = ctypes.c_uint32.from_address(table).value
    export = major_version == 1 and ctypes.c_int64.from_address(table + 8 * _EXPORT_IN_TABLE).value
    if not export:
        return 0
    probe, address = torch.zeros(4, 6, device="cpu")[1:, ::3], np.ones(1, np.int64)
    forms = Exchange(export, (probe,), address).forms
    return export if [*forms[3:], *address] == [3, 6, 2, 3, probe.data_ptr()] else 0
