"""Fits and quantiles of whole series, and of every window in them.

Inputs are sequences or arrays. `axis` says which way the series run when there are many.
"""

from typing import Any

import numpy as np

from fastslope._core import checks, inputs
from fastslope._core.devices import CPU, Array
from fastslope._stats.rows import Rows
from fastslope._stats.trend import Trend, from_tables, shaped


def _kept_quantile(quantile_discard: float) -> float:
    return 1 - checks.real("quantile_discard", quantile_discard, 0, 1, "[)")


def fit(y: Any, *, x: Any = None, quantile_discard: float = 0.0, axis: int = -1) -> Trend:
    """The least-squares line through `y`, leaving out NaN and infinities.

    Args:
        y: The series.
        x: Their step numbers, if not 0, 1, 2 and so on: one series of them, or shaped like `y`.
        quantile_discard: The share of the largest values to leave out. Ties at the cut-off stay.
        axis: The axis along which each series runs.

    >>> fit([10, 9, 8, 0], x=[0, 1, 2, 10]).slope
    -1.0
    """
    quantile = _kept_quantile(quantile_discard)
    rows = Rows("y", y, axis)
    device = rows.device
    with device.active(y):
        x, origin = (None, 0) if x is None else _from_origin(x)
        positions = None if x is None else _positions(x, rows)
        counts, estimates = device.backend("_stats.series").fit(
            device, rows.series, positions, quantile
        )
        if origin:
            estimates[1] -= estimates[0] * float(origin)
        return from_tables((counts, estimates), rows.shape)


def _from_origin(x: Any) -> tuple[Any, int]:
    """Integers too large for a float, such as nanosecond timestamps, counted from the least."""
    array, device = inputs.as_array("x", x)
    if device is CPU and array.dtype.kind in "iu" and array.size and array.min() > 2**52:
        return array - array.min(), int(array.min())
    return array, 0


def _positions(x: Any, rows: Rows) -> Array:
    array, device = inputs.floats("x", x)
    if device is not rows.device:
        raise ValueError(f"x is on {device}, but y is on {rows.device}")
    size = rows.series.shape[1]
    shape = (*rows.shape[: rows.axis], size, *rows.shape[rows.axis :])
    if array.shape not in ((size,), shape):
        raise ValueError(f"x must have one value for each of y's {size:,}, got shape {array.shape}")
    # Looking at a GPU array would stall it; there a bad x gives NaN.
    if (
        device is CPU
        and array.size
        and not -1e100 < array.min().item() <= array.max().item() < 1e100
    ):
        raise ValueError("x must be finite, and within ±1e100")
    series = Rows("x", array, -1 if array.ndim == 1 else rows.axis).series
    return series.astype(np.float64, copy=False)


def probability_that_sequence_is_increasing(time_series: Any, *, axis: int = -1) -> Any:
    """`fit(time_series).p_increasing`.

    >>> probability_that_sequence_is_increasing([1, 2, 3])
    1.0
    """
    rows = Rows("time_series", time_series, axis)
    device = rows.device
    with device.active(time_series):
        _, estimates = device.backend("_stats.series").fit(device, rows.series, None, 1.0)
        return shaped(estimates[-1], rows.shape)


def rolling_fit(y: Any, window: int, *, quantile_discard: float = 0.0, axis: int = -1) -> Trend:
    """At each step, the `fit` of the last `window` values.

    Until the window is full the counts are 0 and the other fields NaN.

    >>> rolling_fit([3, 2, 1, 1, 1], 3).p_decreasing.round(2)
    array([ nan,  nan, 1.  , 0.96, 0.5 ])
    """
    window = checks.integer("window", window, 3, inputs.MAX_WINDOW)
    quantile = _kept_quantile(quantile_discard)
    rows = Rows("y", y, axis)
    device = rows.device
    with device.active(y):
        tables = device.backend("_stats.series").rolling_fit(device, rows.series, window, quantile)
        return Trend(*(rows.like_input(field) for table in tables for field in table))


def rolling_slope(y: Any, window: int, *, axis: int = -1) -> Array:
    """The slopes of `rolling_fit` alone, several times faster.

    >>> rolling_slope([1e17, 1, 2, 3], 3)[-1].item()
    1.0
    """
    window = checks.integer("window", window, 3, inputs.MAX_WINDOW)
    rows = Rows("y", y, axis)
    device = rows.device
    with device.active(y):
        return rows.like_input(
            device.backend("_stats.series").rolling_slope(device, rows.series, window)
        )


def rolling_quantile(y: Any, window: int, q: float, *, axis: int = -1) -> Array:
    """At each step, the `RunningQuantile` of the last `window` values; NaN until it is full.

    >>> rolling_quantile([9, 1, 5, 2], 3, 0.5)
    array([nan, nan,  5.,  2.])
    """
    window = checks.integer("window", window, 1, inputs.MAX_WINDOW)
    q = checks.real("q", q, 0, 1)
    rows = Rows("y", y, axis)
    device = rows.device
    with device.active(y):
        backend = device.backend("_stats.series")
        return rows.like_input(backend.rolling_quantile(device, rows.series, window, q))
