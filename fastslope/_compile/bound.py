"""A kernel and its record as a built-in function of one or two numbers.

Python calls that in half the time of Numba's own entry point, which counts where a whole step takes
a tenth of a microsecond. It uses only the stable part of Python's C interface.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from fastslope._compile.entry import Entry, call_kernel
from fastslope._compile.jit import c_function
from fastslope._compile.memory import word

_OBJECT, _LONG = types.intp, types.long_
_contents = types.ExternalFunction("PyBytes_AsString", types.intp(_OBJECT))
_as_float = types.ExternalFunction("PyFloat_AsDouble", types.float64(_OBJECT))
_as_int = types.ExternalFunction("PyLong_AsLong", _LONG(_OBJECT))
_from_float = types.ExternalFunction("PyFloat_FromDouble", _OBJECT(types.float64))
_from_bool = types.ExternalFunction("PyBool_FromLong", _OBJECT(_LONG))
_error = types.ExternalFunction("PyErr_Occurred", _OBJECT())
_METH_O, _METH_FASTCALL = 0x8, 0x80

TAKES_VALUE = types.boolean(types.int64, types.float64)
TAKES_POINT = types.boolean(types.int64, types.float64, types.float64)
READS_FIELD = types.float64(types.int64, types.int64)


def _take_value(addresses: int, argument: int) -> int:
    words, value = _contents(addresses), _as_float(argument)
    if value == -1 and _error():
        return 0
    return _from_bool(call_kernel(word(words, 0), np.bool_, (word(words, 1), value)))


def _take_point(addresses: int, arguments: int, count: int) -> int:
    words, y, x = _contents(addresses), _as_float(word(arguments, 0)), _as_float(word(arguments, 1))
    if (y == -1 or x == -1) and _error():
        return 0
    return _from_bool(call_kernel(word(words, 0), np.bool_, (word(words, 1), y, x)))


def _read_field(addresses: int, argument: int) -> int:
    words, field = _contents(addresses), np.int64(_as_int(argument))
    return _from_float(call_kernel(word(words, 0), np.float64, (word(words, 1), field)))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _definition(signature: Any) -> _MethodDefinition:
    adapters = {TAKES_VALUE: _take_value, TAKES_POINT: _take_point, READS_FIELD: _read_field}
    compiled = c_function(adapters[signature], _OBJECT(*[_OBJECT] * len(signature.args)))
    convention = _METH_FASTCALL if signature == TAKES_POINT else _METH_O
    definition = _MethodDefinition(b"kernel", compiled.address, convention, None)
    # Never freed: Python reads it even as it deletes a function, which may be at the very end.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((definition, compiled)))
    return definition


def bound(entry: Entry, record: int) -> Callable[..., Any]:
    """For an entry with one of the signatures above. The caller keeps the record alive."""
    addresses = struct.pack("2q", entry.address, record)
    if numba.config.BOUNDSCHECK:
        return functools.partial(entry.call, record)
    return _new_function(_definition(entry.signature), addresses, None)


def declined(*numbers: Any) -> bool:
    """Stands in for a kernel that takes them, until one is bound."""
    return True
