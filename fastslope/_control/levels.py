"""Where a few losses lie and how widely, in terms that no spike can move."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastslope._core.state import saved_array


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


def rounding(*values: float) -> float:
    """How far rounding errors alone may move losses like these."""
    single = all(math.ldexp(math.frexp(value)[0], 24).is_integer() for value in values)
    return abs(values[0]) * (2.0**-20 if single else 2.0**-42)


def saved_floats(name: str, array: Any, most: int) -> list[float]:
    """A state's short series, checked."""
    values = saved_array(name, array, (len(array),), np.float64)
    if len(values) > most:
        raise ValueError(f"state's {name} holds {len(values):,} values, but at most {most:,} fit")
    return values.tolist()
