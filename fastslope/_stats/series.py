"""Fits and quantiles of whole series, and of every window in them.

Inputs are sequences, arrays or DataFrames. `axis` says which way the series run when there are
many: by default down a DataFrame's columns, and along an array's last axis.
"""

from typing import Any

from fastslope._core import checks, frames, inputs
from fastslope._core.devices import CPU, Array
from fastslope._stats.rows import ON_CPU, Rows, positions_for
from fastslope._stats.trend import P_INCREASING, SLOPE, Deferred, Trend, from_tables, trend_of


def _kept_quantile(quantile_discard: float) -> float:
    if type(quantile_discard) is float and quantile_discard == 0:
        return 1.0
    return 1 - checks.real("quantile_discard", quantile_discard, 0, 1, "[)")


def _without_x(y: Any, x: Any) -> tuple[Any, Any]:
    """Takes the column named `x` out of a DataFrame."""
    library = frames.library_of(y) if type(x) is str else None
    if library is None:
        return y, x
    if x not in y.columns:
        raise ValueError(f"x must be positions or the name of a column of y, got {x!r}")
    return y.drop(columns=x) if library == "pandas" else y.drop(x), y[x]


def fit(
    y: Any,
    *,
    x: Any = None,
    quantile_discard: float = 0.0,
    correlated: bool = False,
    axis: int | None = None,
) -> Trend:
    """The least-squares line through `y`, leaving out NaN, infinities and missing values.

    Args:
        y: The series.
        x: Their positions, if not 0, 1, 2 and so on: one series of numbers, dates or times, or
            one shaped like `y`, or the name of a column of `y`.
        quantile_discard: The share of the largest values to leave out. Ties at the cut-off stay.
        correlated: Has `stderr` and the probabilities allow for noise that is smoothed.
        axis: The axis along which each series runs.

    >>> fit([10, 9, 8, 0], x=[0, 1, 2, 10]).slope
    -1.0
    """
    quantile = _kept_quantile(quantile_discard)
    if x is not None:
        y, x = _without_x(y, x)
    array, device = found = inputs.floats("y", y)
    if device is CPU and array.ndim == 1 and axis is None and correlated is False:
        if x is None:
            return trend_of(ON_CPU.fit_one(array, quantile))
        x, origin = positions_for(x, CPU, array.shape, 0)
        return trend_of(ON_CPU.fit_one(array, quantile, x), origin)
    correlated, rows = checks.flag("correlated", correlated), Rows("y", y, axis, found)
    with device.active(y):
        x, origin = rows.positions(x)
        tables = device.backend("_stats.series").fit(device, rows.series, x, quantile, correlated)
        return trend_of(from_tables(tables, rows.shape), origin, rows.labels)


def probability_that_sequence_is_increasing(time_series: Any, *, axis: int | None = None) -> Any:
    """`fit(time_series).p_increasing`.

    >>> probability_that_sequence_is_increasing([1, 2, 3])
    1.0
    """
    array, device = found = inputs.floats("time_series", time_series)
    if device is CPU and array.ndim == 1 and axis is None:
        return ON_CPU.increasing_of_one(array)
    rows = Rows("time_series", time_series, axis, found)
    with device.active(time_series):
        _, estimates = device.backend("_stats.series").fit(device, rows.series, None, 1.0)
        return rows.per_series(estimates[P_INCREASING - SLOPE])


def rolling_fit(
    y: Any, window: int, x: Any = None, *, quantile_discard: float = 0.0, axis: int | None = None
) -> Trend:
    """At each step, the `fit` of the last `window` values.

    Until the window is full the counts are 0 and the other fields NaN. `x` is as in `fit`, and a
    window still counts values.

    >>> rolling_fit([3, 2, 1, 1, 1], 3).p_decreasing.round(2)
    array([ nan,  nan, 1.  , 0.96, 0.5 ])
    """
    window = checks.integer("window", window, 3, inputs.MAX_WINDOW)
    quantile = _kept_quantile(quantile_discard)
    y, x = _without_x(y, x)
    rows = Rows("y", y, axis)
    device = rows.device
    with device.active(y):
        x, origin = rows.positions(x)
        backend = device.backend("_stats.series")
        counts, fields = backend.rolling_fit(device, rows.series, window, quantile, x)

        def field(index: int) -> Array:
            return rows.like_input(counts[index] if index < SLOPE else fields[index - SLOPE])

        return trend_of(Deferred(field, SLOPE + len(fields)), origin, rows.labels)


def rolling_slope(y: Any, window: int, *, axis: int | None = None) -> Array:
    """The slopes of `rolling_fit` alone, several times faster.

    >>> rolling_slope([1e17, 1, 2, 3], 3)[-1].item()
    1.0
    """
    window = checks.integer("window", window, 3, inputs.MAX_WINDOW)
    array, device = found = inputs.floats("y", y)
    if device is CPU and array.ndim == 1 and axis is None:
        return ON_CPU.slopes_of_one(array, window)
    rows = Rows("y", y, axis, found)
    with device.active(y):
        slopes = device.backend("_stats.series").rolling_slope(device, rows.series, window)
        return rows.labelled(rows.like_input(slopes))


def rolling_quantile(y: Any, window: int, q: float, *, axis: int | None = None) -> Array:
    """At each step, the `RunningQuantile` of the last `window` values; NaN until it is full.

    >>> rolling_quantile([9, 1, 5, 2], 3, 0.5)
    array([nan, nan,  5.,  2.])
    """
    window = checks.integer("window", window, 1, inputs.MAX_WINDOW)
    q = checks.real("q", q, 0, 1)
    rows = Rows("y", y, axis)
    device = rows.device
    with device.active(y):
        found = device.backend("_stats.series").rolling_quantile(device, rows.series, window, q)
        return rows.labelled(rows.like_input(found))
