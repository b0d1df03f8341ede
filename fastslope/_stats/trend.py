"""The result of a trend test."""

import math
from collections.abc import Callable, Sequence
from dataclasses import FrozenInstanceError, dataclass, fields
from typing import Any

import numpy as np

from fastslope import migrations
from fastslope._core import checks, interop
from fastslope._core.devices import CPU, Array, Device
from fastslope._core.frames import Labels
from fastslope._stats.correlation import student_probabilities
from fastslope._stats.line import probabilities
from fastslope._stats.positions import ZERO, Origin, positions, quick_position

# What a Trend holds, in the order of a back end's two tables. The line passes through `level` at
# `centre`, the mean of x. Only a fit for correlated noise has an `inflation` of its `stderr`.
N, NONFINITE, SLOPE, INTERCEPT, SIGMA, STDERR, P_DECREASING, P_INCREASING = range(8)
CENTRE, LEVEL, INFLATION = range(8, 11)
ALL_FIELDS = -1


@dataclass(init=False, eq=False)
class Trend:
    """A least-squares line through a series, and the probability that it falls.

    The fields are Python numbers for one series on the CPU, and arrays otherwise. With fewer than
    three usable values, or a constant series, both probabilities are 0.5.

    Attributes:
        n: How many values were used.
        nonfinite: How many were NaN or infinite, and so left out.
        slope: The change per step, or per second where `x` is dates or times.
        intercept: The line's value at the first step of the series or window, or at x = 0.
        sigma: The standard deviation of the noise about the line.
        stderr: The standard error of the slope.
        p_decreasing: The probability that the true slope is negative.
        p_increasing: The probability that it is positive.
    """

    n: Any
    nonfinite: Any
    slope: Any
    intercept: Any
    sigma: Any
    stderr: Any
    p_decreasing: Any
    p_increasing: Any

    __slots__ = ("_labels", "_origin", "_values")

    def __init__(
        self,
        n: Any,
        nonfinite: Any,
        slope: Any,
        intercept: Any,
        sigma: Any,
        stderr: Any,
        p_decreasing: Any,
        p_increasing: Any,
        centre: Any = math.nan,
        level: Any = math.nan,
        inflation: Any = None,
    ) -> None:
        fit = (slope, intercept, sigma, stderr, p_decreasing, p_increasing, centre, level)
        self._values: Sequence[Any] = (n, nonfinite, *fit, *[inflation] * (inflation is not None))
        self._origin = ZERO
        self._labels: Labels | None = None

    def probability_slope_below(self, threshold: float) -> Any:
        """The probability that the true slope is below `threshold`.

        >>> from fastslope import fit
        >>> round(fit([4.0, 3.1, 1.9, 1.0]).probability_slope_below(-1.0), 2)
        0.68
        """
        threshold, values = checks.real("threshold", threshold), self._values
        correlated, device = len(values) > INFLATION, self._device()
        with (device or CPU).active():
            test = (values[SLOPE] - threshold, values[STDERR], *[values[N]] * correlated)
            if device is None:
                return (student_probabilities if correlated else probabilities)(*test)[0]
            backend, xp = device.backend("_stats.series"), device.xp
            negative = backend.student_negative if correlated else backend.probability_negative
            below = xp.where(xp.isnan(values[P_DECREASING]), np.nan, negative(device, *test))
        return self._labelled(below)

    def predict(self, x: Any) -> tuple[Any, Any]:
        """The line's value at `x`, and the standard error of that value.

        `x` is counted as for `intercept`, or is a date or time if the fit's were. An array of
        positions is broadcast against the fields.

        >>> from fastslope import fit
        >>> [round(each, 2) for each in fit([4.0, 3.1, 1.9, 1.0]).predict(5)]
        [-1.07, 0.16]
        """
        values, device = self._values, self._device()
        if device is None and (at := quick_position(x, self._origin)) is not None:
            return _prediction(values, at)
        at, place, origin = positions(x, self._origin)
        if origin.kind not in ("numbers", kind := self._origin.kind):
            raise TypeError(f"x must be {kind}, as the fit's positions were, got {origin.kind}")
        device = device or CPU
        with device.active(x), np.errstate(all="ignore"):
            at = at.item() if place is CPU and at.ndim == 0 else device.xp.asarray(at)
            value, error = _prediction(values, at)
        if device is CPU and getattr(value, "ndim", 0) == 0:
            return float(value), float(error)
        if self._labels is None or value.shape != values[SLOPE].shape:
            return value, error
        return self._labelled(value), self._labelled(error)

    def _device(self) -> Device | None:
        """None where the fields are Python numbers."""
        slope = self._values[SLOPE]
        found = None if isinstance(slope, float) else interop.view("slope", slope)
        return found and found[1]

    def _labelled(self, results: Any) -> Any:
        return results if self._labels is None else self._labels.on(results)

    def __eq__(self, other: object) -> bool:
        """Equal fields, with NaN equal to NaN."""
        if not isinstance(other, Trend):
            return NotImplemented
        pairs = ((self._values[field], other._values[field]) for field in range(CENTRE))
        return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs)

    def __hash__(self) -> int:
        return hash((self.n, self.nonfinite))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": migrations.FORMAT,
            "values": list(self._values),
            "origin": tuple(self._origin),
            "labels": self._labels and tuple(self._labels),
        }

    def __setstate__(self, pickled: Any) -> None:
        state = migrations.upgraded_trend(pickled)
        self._values, self._origin = tuple(state["values"]), Origin(*state["origin"])
        self._labels = state["labels"] and Labels(*state["labels"])


def _prediction(values: Sequence[Any], at: Any) -> tuple[Any, Any]:
    """In arithmetic that suits numbers and either kind of array."""
    n, centre, slope, stderr = values[N], values[CENTRE], values[SLOPE], values[STDERR]
    noise = values[SIGMA] * values[INFLATION] if len(values) > INFLATION else values[SIGMA]
    dx, by_hand = at - centre, type(centre) is float and centre != centre
    value = values[INTERCEPT] + slope * at if by_hand else values[LEVEL] + slope * dx
    least = noise / (n + (n == 0)) ** 0.5
    unit = least + stderr + 1e-300  # in which no square overflows; `hypot` is seven times as slow
    return value, ((stderr / unit * dx) ** 2 + (least / unit) ** 2) ** 0.5 * unit


def _field(index: int) -> property:
    """A frozen dataclass's own fields would take longer to set than a stream takes to fit."""

    def read(trend: Trend) -> Any:
        labels = trend._labels
        return trend._values[index] if labels is None else labels.on(trend._values[index])

    def refuse(trend: Trend, value: Any) -> None:
        raise FrozenInstanceError("a Trend cannot be changed")

    return property(read, refuse)


for _index, _each in enumerate(fields(Trend)):
    setattr(Trend, _each.name, _field(_index))


class Deferred(Sequence[Any]):
    """Items that are computed when first read."""

    def __init__(self, compute: Callable[[int], Any], size: int) -> None:
        self._compute, self._indices = compute, range(size)
        self._items: dict[int, Any] = {}

    def __getitem__(self, index: Any) -> Any:
        if (index := self._indices[index]) not in self._items:
            self._items[index] = self._compute(index)
        return self._items[index]

    def __len__(self) -> int:
        return len(self._indices)


_new = object.__new__


def trend_of(values: Sequence[Any], origin: Origin = ZERO, labels: Labels | None = None) -> Trend:
    """From a back end's results, whose positions are counted from `origin`."""
    if origin is not ZERO and origin.at:
        values = list(values)
        values[INTERCEPT] = values[INTERCEPT] - values[SLOPE] * float(origin.at)
    trend = _new(Trend)
    trend._values, trend._origin, trend._labels = values, origin, labels
    return trend


def from_tables(tables: tuple[Array, Array], shape: tuple[int, ...]) -> list[Any]:
    """The rows of a back end's two tables, as Python numbers for one series on the CPU."""
    counts, estimates = tables
    if not shape and type(counts) is np.ndarray:
        return counts.ravel().tolist() + estimates.ravel().tolist()
    rows = [*counts, *estimates]
    return rows if len(shape) == 1 else [row.reshape(shape) for row in rows]


def saved_trend(trend: Trend) -> dict[str, Any]:
    """The arguments of a `Trend` that predicts as this one does, if its x are small numbers."""
    names = [*(field.name for field in fields(Trend)), "centre", "level", "inflation"]
    return dict(zip(names, trend._values, strict=False))
