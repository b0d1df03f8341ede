"""Any array of series as rows for a back end, and results back in the input's shape."""

import math
from typing import Any

from fastslope._core import checks, inputs
from fastslope._core.devices import Array


class Rows:
    """`series` has one row for each series along `axis`; `shape` is that of the other axes."""

    __slots__ = ("axis", "device", "series", "shape")

    def __init__(self, name: str, values: Any, axis: int) -> None:
        array, self.device = inputs.floats(name, values)
        if array.ndim == 1 and type(axis) is int and axis == -1:
            self.series, self.shape, self.axis = array[None], (), 0
            return
        if array.ndim == 0:
            raise ValueError(f"{name} must be a series of values, got a single number")
        self.axis = checks.integer("axis", axis, -array.ndim, array.ndim - 1) % array.ndim
        self.shape = array.shape[: self.axis] + array.shape[self.axis + 1 :]
        with self.device.active(values):
            moved = self.device.xp.moveaxis(array, self.axis, -1)
            self.series = moved.reshape(math.prod(self.shape), array.shape[self.axis])

    def like_input(self, results: Array) -> Array:
        """One result for each value."""
        array = results.reshape(*self.shape, self.series.shape[1])
        return (
            array if self.axis == len(self.shape) else self.device.xp.moveaxis(array, -1, self.axis)
        )
