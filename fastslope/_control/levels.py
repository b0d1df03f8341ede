"""Where a few losses lie and how widely, in terms that no spike can move."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastslope._core.state import Field, saved_array, value


def median(values: Iterable[float]) -> float:
    """The lower median, which is one of the values."""
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2]


def level_and_spread(values: Iterable[float]) -> tuple[float, float]:
    """The median, and the distance from the 10% quantile to the 90% one, or the rounding."""
    ordered = sorted(values)
    last = len(ordered) - 1
    tail = (last + 5) // 10
    level, spread = ordered[last // 2], ordered[last - tail] - ordered[tail]
    if spread < 1e-6 * abs(level):
        spread = max(spread, rounding(ordered[0], level, ordered[last]))
    return level, spread


def trimmed_mean(values: Iterable[float]) -> float:
    """Without the lowest and the highest eighth."""
    ordered = sorted(values)
    tail = len(ordered) // 8
    return sum(ordered[tail : len(ordered) - tail]) / (len(ordered) - 2 * tail)


def scatter(values: Sequence[float]) -> float:
    """About the standard deviation of the noise, whatever the trend, and at least the rounding."""
    return max(median(bends(values) or [0.0]) / 1.65, rounding(*values[-3:]))


def bends(values: Sequence[float]) -> list[float]:
    """The sizes of the second differences, which a line does not have."""
    return [abs(a - 2 * b + c) for a, b, c in zip(values, values[1:], values[2:], strict=False)]


def rounding(*values: float) -> float:
    """How far rounding errors alone may move losses like these."""
    single = all(math.ldexp(math.frexp(value)[0], 24).is_integer() for value in values)
    return abs(values[0]) * (2.0**-20 if single else 2.0**-42)


def saved_floats(label: str, array: Any, most: int) -> list[float]:
    """A state's short series, checked."""
    values = saved_array(label.removeprefix("state's "), array, (len(array),), np.float64)
    if len(values) > most:
        raise ValueError(f"{label} holds {len(values):,} values, but at most {most:,} fit")
    return values.tolist()


def floats(attribute: str, most: int) -> Field:
    """A saved list of numbers."""
    return value(attribute, saved_floats, most, plain=lambda values: np.array(values, np.float64))
