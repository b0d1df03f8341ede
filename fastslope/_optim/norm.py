"""The gradient's norm: two sums of squares, which overflow for no finite gradient."""

import math
from collections.abc import Sequence
from typing import Any

from fastslope import ops
from fastslope._compile.trace import Symbol
from fastslope._core import checks
from fastslope._core.distributed import AllReduce
from fastslope._fused.operands import Cell

# Squares of float64 gradients above `_HUGE` are summed apart, in units of `_HUGE_UNIT`.
_HUGE = 1e140
_HUGE_UNIT = 2.0**600


def terms(g: Symbol, real: str) -> list[Any]:
    """The values whose squares go to each sum."""
    if real == "float32":
        return [g]
    huge = abs(g) > _HUGE
    return [ops.where(huge, 0.0, g), ops.where(huge, g, 0.0) * (1 / _HUGE_UNIT)]


def _factors() -> tuple[Any, Any]:
    usual, huge = Cell("squares", 0), Cell("squares", 1)
    total = ops.where(huge > 0, huge + usual / _HUGE_UNIT / _HUGE_UNIT, usual)
    return ops.sqrt(total), ops.where(huge > 0, _HUGE_UNIT, 1.0)


def value() -> Any:
    """Unlike its factors, this may overflow."""
    root, unit = _factors()
    return root * unit


def is_finite() -> Any:
    return ops.isfinite(_factors()[0])


def clipped(g: Symbol, limit: Any) -> Any:
    """As torch's `clip_grad_norm_`. Two factors, since one might be too small for its dtype."""
    root, unit = _factors()
    factor = ops.minimum(limit / (root + 1e-6 / unit), unit)
    first = ops.where(factor < 1e-30, 2.0**-64, 1.0)
    return g * (first / unit) * (factor / first)


def add_up(all_reduce: AllReduce, calls: Sequence[Any]) -> None:
    """Gives each device's call the sums over all devices and ranks. This waits for a GPU.

    That is one call of `all_reduce`, and a second, on every rank alike, if the sum is infinite.
    """

    def summed(value: float) -> float:
        return checks.number("all_reduce's result", all_reduce(value))

    usual = huge = 0.0
    for call in calls:
        first, second = call.device.to_host(call.squares).tolist()
        usual, huge = usual + first, huge + second
    totals = [summed(usual + huge * _HUGE_UNIT * _HUGE_UNIT), 0.0]
    if totals[0] == math.inf:
        totals = [0.0, summed(huge + usual / _HUGE_UNIT / _HUGE_UNIT)]
    for call in calls:
        with call.active():
            call.squares[...] = call.device.xp.asarray(totals)
