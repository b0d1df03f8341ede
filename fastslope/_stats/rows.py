"""Any array of series as rows for a back end, and results back in the input's shape."""

import math
from typing import Any

import numpy as np

from fastslope._core import checks, frames, inputs
from fastslope._core.devices import CPU, Array, Device
from fastslope._stats.positions import ZERO, Origin, positions

ON_CPU = CPU.backend("_stats.series")  # which has quicker functions for one series


class Rows:
    """`series` has one row for each series along `axis`; `shape` is that of the other axes."""

    __slots__ = ("axis", "device", "labels", "series", "shape")

    def __init__(self, name: str, values: Any, axis: int | None, floats: Any = None) -> None:
        """`floats` is `inputs.floats` of the values, if the caller has it."""
        array, device = floats or inputs.floats(name, values)
        self.device: Device = device
        self.labels: frames.Labels | None = None
        if array.ndim == 1 and axis is None:
            self.series, self.shape, self.axis = array[None], (), 0
            return
        if array.ndim == 0:
            raise ValueError(f"{name} must be a series of values, got a single number")
        labelled = frames.library_of(values) is not None
        if axis is None:
            axis = 0 if labelled else _last_axis(name, array.shape)
        self.axis = checks.integer("axis", axis, -array.ndim, array.ndim - 1) % array.ndim
        self.shape = array.shape[: self.axis] + array.shape[self.axis + 1 :]
        if labelled:
            self.labels = frames.labels_of(values, self.axis)
        array = _moved(array, self.axis, len(self.shape))
        with self.device.active(values):
            self.series = array.reshape(math.prod(self.shape), array.shape[-1])

    def positions(self, x: Any) -> tuple[Array, Origin]:
        """As one row for all the series, or one for each."""
        if x is None:
            return None, ZERO
        shape = (*self.shape[: self.axis], self.series.shape[1], *self.shape[self.axis :])
        array, origin = positions_for(x, self.device, shape, self.axis)
        return array[None] if array.ndim == 1 else Rows("x", array, self.axis).series, origin

    def per_series(self, results: Array) -> Any:
        """One result for each series, as the user gets them."""
        return self.labelled(shaped(results, self.shape))

    def like_input(self, results: Array) -> Array:
        """One result for each value."""
        array = results.reshape(*self.shape, self.series.shape[1])
        return _moved(array, len(self.shape), self.axis)

    def labelled(self, results: Array) -> Any:
        return results if self.labels is None else self.labels.on(results)


def positions_for(
    x: Any, device: Device, shape: tuple[int, ...], axis: int
) -> tuple[Array, Origin]:
    """On the device of a `y` of this shape."""
    array, found, origin = positions(x)
    if found is not device and found is not CPU:
        raise ValueError(f"x is on {found}, but y is on {device}")
    if array.shape != shape and array.shape != (shape[axis],):
        raise ValueError(
            f"x must have one value for each of y's {shape[axis]:,}, got shape {array.shape}"
        )
    return device.xp.asarray(array), origin


def _moved(array: Array, source: int, target: int) -> Array:
    """`moveaxis`, in a fifth of its time."""
    if source == target:
        return array
    axes = list(range(array.ndim))
    axes.insert(target, axes.pop(source))
    return array.transpose(axes)


def shaped(results: Array, shape: tuple[int, ...]) -> Any:
    """A back end's flat results, as a Python number where there is one series on the CPU."""
    return results.item() if not shape and type(results) is np.ndarray else results.reshape(shape)


def _last_axis(name: str, shape: tuple[int, ...]) -> int:
    if shape[-1] == 1 and math.prod(shape) > 1:
        longest = shape.index(max(shape))
        raise ValueError(
            f"{name} has shape {shape}, so each series along its last axis is one value; "
            f"pass axis={longest} if the steps run that way, or else axis=-1"
        )
    return -1
