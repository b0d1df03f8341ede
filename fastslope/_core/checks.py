"""Checks of scalar arguments. Each returns a plain Python value or raises an error naming it."""

import math
import operator
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

HOST_SCALARS = frozenset({float, int, np.float64, np.float32, np.int64})
_MASKED = np.ma.masked  # whose item() is 0
_NOT_NUMBERS = (str, bytes, bytearray, memoryview, complex, np.complexfloating)


def number(name: str, value: Any) -> float:
    """Any Python, NumPy or framework real scalar as a float; NaN and infinities pass."""
    if type(value) in HOST_SCALARS:
        return float(value)
    if value is _MASKED:
        return math.nan
    try:  # item() also reads a tensor that requires grad, on which float() warns
        plain = value.item()
    except AttributeError:
        plain = value
    except (ValueError, RuntimeError, TypeError) as error:
        shape = tuple(getattr(value, "shape", ()))
        if math.prod(shape) == 1:
            raise
        raise ValueError(f"{name} must be a single number, got shape {shape}") from error
    if type(plain) is float:
        return plain
    if isinstance(plain, _NOT_NUMBERS) or not hasattr(plain, "__float__"):
        raise TypeError(f"{name} must be a real number, got {type(plain).__name__}")
    return float(plain)


def real(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, ends: str = "[]"
) -> float:
    """A finite number between `low` and `high`; `ends` marks open ends, as in "[)"."""
    if type(value) is float and low < value < high:
        return value
    result = number(name, value)
    above = result >= low if ends[0] == "[" else result > low
    below = result <= high if ends[1] == "]" else result < high
    if not (above and below and math.isfinite(result)):
        left = ends[0] if math.isfinite(low) else "("
        right = ends[1] if math.isfinite(high) else ")"
        raise ValueError(f"{name} must be in {left}{low:g}, {high:g}{right}, got {result!r}")
    return result


def integer(name: str, value: Any, low: int = 0, high: int = 2**53) -> int:
    """A whole number from `low` to `high`."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    result = operator.index(value)
    if result < low:
        raise ValueError(f"{name} must be at least {low:,}, got {result:,}")
    if result > high:
        raise ValueError(f"{name} must be at most {high:,}, got {result:,}")
    return result


def flag(name: str, value: Any) -> bool:
    """True or False."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: T, choices: Collection[T]) -> T:
    """One of a few values."""
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value
