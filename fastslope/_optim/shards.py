"""One norm for optimizers that each own a shard of the weights."""

import math
from typing import Any

from fastslope._core import checks
from fastslope._core.devices import Array, Device
from fastslope._optim.pipeline import HUGE_UNIT


def reduce_squares(all_reduce: Any, device: Device, squares: Array, source: Any) -> None:
    """Replaces this rank's sums of squares with all ranks'.

    That is one call of `all_reduce`, and a second, on every rank alike, if the sum is infinite.
    """

    def summed(value: float) -> float:
        return checks.number("all_reduce's result", all_reduce(value))

    usual, huge = device.to_host(squares).tolist()
    totals = [summed(usual + huge * HUGE_UNIT * HUGE_UNIT), 0.0]
    if totals[0] == math.inf:
        totals = [0.0, summed(huge + usual / HUGE_UNIT / HUGE_UNIT)]
    with device.active(source):
        squares[...] = device.xp.asarray(totals)
