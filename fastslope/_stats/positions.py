"""The `x` of a fit, which may be numbers, dates or times, as float64 distances from an origin."""

import datetime
import math
from typing import Any, NamedTuple

import numpy as np

from fastslope._core import frames, inputs
from fastslope._core.devices import CPU, Array, Device

LIMIT = 1e100
NOT_FINITE = "x must be finite, and within ±1e100, with no entry missing"
_SECOND = np.timedelta64(1, "s")
_MICROSECOND = datetime.timedelta(microseconds=1)
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NAIVE_EPOCH = _EPOCH.replace(tzinfo=None)
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


class Origin(NamedTuple):
    """The x that back ends call 0. A float could not tell nearby timestamps apart."""

    at: int = 0  # for dates, in seconds since 1970
    kind: str = "numbers"


ZERO = Origin()
KINDS = {"f": "numbers", "M": "dates", "m": "durations"}  # by NumPy's letters


def origin_at(at: int, kind: str) -> Origin:
    """`ZERO` itself where they are equal, as hot paths ask for it by identity."""
    return ZERO if (at, kind) == ZERO else Origin(at, kind)


def positions(x: Any, origin: Origin | None = None) -> tuple[Array, Device, Origin]:
    """Counted from `origin`, or else from one that suits them. Only the CPU's are checked."""
    # A list of whole numbers may need more than a float's 53 bits.
    of_floats = type(x) in inputs.SEQUENCES and x and type(x[0]) is float
    array, device = (inputs.floats if of_floats else inputs.as_array)("x", x)
    if array.dtype.kind == "O" and array.size and isinstance(array.flat[0], _TIMES):
        array = _as_times(array)
    kind, at = KINDS.get(array.dtype.kind, "numbers"), origin.at if origin else 0
    if kind != "numbers":
        if np.isnat(array).any():
            raise ValueError(NOT_FINITE)
        if kind == "dates":
            at = at if origin or not array.size else int(array.flat[0].astype("M8[s]").view("i8"))
            array = (array - np.datetime64(at, "s")) / _SECOND
        else:
            array = array / _SECOND
    elif device is CPU and array.dtype.kind in "iu" and array.size:
        least = array.item(array.argmin())
        at = at if origin or abs(least) <= 2**52 else int(float(least))
        if at:
            start = array.dtype.type(least)
            array = np.subtract(array, start, dtype=np.uint64, casting="unsafe") + float(least - at)
        else:
            array = array.astype(np.float64)
    else:
        if at or array.dtype != np.float64:
            with device.active(x):
                array = inputs.floats("x", array.reshape(-1))[0].reshape(array.shape)
                array = array.astype(np.float64, copy=False)
                array = array - float(at) if at else array
        if device is CPU:
            check_finite(array)
    return array, device, origin_at(at, kind)


def position(x: Any, origin: Origin | None) -> tuple[float, Origin]:
    """`positions` of a single one, which is brought to the host."""
    if origin is not None and (distance := quick_position(x, origin)) is not None:
        return distance, origin
    array, _, origin = positions(x, origin)
    if array.size != 1:
        raise ValueError(f"x must be a single position, got shape {array.shape}")
    check_finite(array)
    return array.item(), origin


def quick_position(x: Any, origin: Origin) -> float | None:
    """None unless it is of a usual kind, and valid."""
    distance = x if type(x) is float and origin is ZERO else _distance(x, origin)
    return float(distance) if -LIMIT < distance < LIMIT else None


def _distance(x: Any, origin: Origin) -> float:
    if origin.kind == "numbers":
        x = int(x) if isinstance(x, np.integer) and not isinstance(x, np.timedelta64) else x
        return x - origin.at if isinstance(x, (float, int)) else math.nan
    if origin.kind == "durations":
        return x.total_seconds() if type(x) is datetime.timedelta else math.nan
    if type(x) is datetime.datetime:
        return (_since_1970(x) - datetime.timedelta(0, origin.at)).total_seconds()
    x = x.to_numpy() if isinstance(x, datetime.datetime) and hasattr(x, "to_numpy") else x
    return (x - np.datetime64(origin.at, "s")) / _SECOND if type(x) is np.datetime64 else math.nan


def _since_1970(moment: datetime.datetime) -> datetime.timedelta:
    return moment - (_NAIVE_EPOCH if moment.tzinfo is None else _EPOCH)


def check_finite(array: Array) -> None:
    # One quick pass vouches for all but huge positions.
    if type(array) is np.ndarray and array.size < 10_000 and np.vdot(array, array) < LIMIT:
        return
    if array.size and not -LIMIT < array.min().item() <= array.max().item() < LIMIT:
        raise ValueError(NOT_FINITE)


def _as_times(objects: np.ndarray) -> np.ndarray:
    if set(map(type, objects.flat)) == {datetime.datetime}:  # several times NumPy's speed
        ticks = [_since_1970(item) // _MICROSECOND for item in objects.flat]
        return np.array(ticks, np.int64).view("M8[us]").reshape(objects.shape)
    items = [_as_time(item) for item in objects.flat]
    if len(set(map(type, items))) > 1:
        raise TypeError("x must be all dates or all durations, got both")
    return np.array(items).reshape(objects.shape)


def _as_time(item: Any) -> Any:
    if frames.is_missing(item) or item != item:
        raise ValueError(NOT_FINITE)
    if not isinstance(item, _TIMES):
        raise TypeError(f"x must be all times or all numbers, got a {type(item).__name__} too")
    if hasattr(item, "to_numpy"):  # pandas keeps nanoseconds
        return item.to_numpy()
    if isinstance(item, datetime.timedelta | np.timedelta64):
        return np.timedelta64(item)
    if isinstance(item, datetime.datetime):
        item = _NAIVE_EPOCH + _since_1970(item)
    return np.datetime64(item)
