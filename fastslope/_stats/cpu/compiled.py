"""Streams as arguments of `njit` functions. Each member calls the kernel that Python calls."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload_attribute, overload_method

from fastslope._compile.entry import call_kernel
from fastslope._compile.memory import record
from fastslope._compile.objects import ObjectType, address_of, call_python, refuse_overrides
from fastslope._stats.cpu.record import STORE
from fastslope._stats.positions import LIMIT, NOT_FINITE
from fastslope._stats.running_quantile import RunningQuantile
from fastslope._stats.running_trend import FIELDS, RunningTrend


class StreamType(ObjectType):
    pass


class RunningTrendType(StreamType):
    pass


class RunningQuantileType(StreamType):
    pass


_TREND, _QUANTILE = RunningTrendType(), RunningQuantileType()


def type_of(stream: Any) -> StreamType:
    if isinstance(stream, RunningTrend):
        refuse_overrides(stream, RunningTrend, "push", "reset", *FIELDS)
        return _TREND
    refuse_overrides(stream, RunningQuantile, "push", "reset", "value")
    return _QUANTILE


def is_real(kind: Any) -> bool:
    return isinstance(kind, types.Float | types.Integer | types.Boolean)


@overload_method(StreamType, "push", strict=False)
def _push(stream: Any, y: Any, x: Any = None) -> Any:
    def push(stream: Any, y: Any, x: Any = None) -> None:
        address = address_of(stream)
        while call_kernel(record(address, STORE).push, np.bool_, (address, np.float64(y))):
            call_python(stream, "_make_room")

    def push_at(stream: Any, y: Any, x: Any = None) -> None:
        if not -LIMIT < x < LIMIT:
            raise ValueError(NOT_FINITE)
        address = address_of(stream)
        store, value = record(address, STORE), np.float64(y)
        while call_kernel(store.push_at, np.bool_, (address, value, x - store.origin)):
            call_python(stream, "_make_room_at")

    if is_real(y) and (x is None or isinstance(x, types.NoneType | types.Omitted)):
        return push
    return push_at if is_real(y) and is_real(x) and stream == _TREND else None


@overload_method(StreamType, "reset", strict=False)
def _reset(stream: Any) -> Any:
    def reset(stream: Any) -> None:
        address = address_of(stream)
        if call_kernel(record(address, STORE).clear, np.bool_, (address,)):
            call_python(stream, "reset")

    return reset


def _declare_field(kind: type, name: str, field: int) -> None:
    def read(stream: Any) -> float:
        address = address_of(stream)
        return call_kernel(record(address, STORE).read, np.float64, (address, field))

    overload_attribute(kind, name, strict=False)(lambda stream: read)


_declare_field(RunningQuantileType, "value", 0)
for _name, _field in FIELDS.items():
    _declare_field(RunningTrendType, _name, _field)
