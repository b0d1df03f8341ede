"""The result of a trend test."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from fastslope._core import checks, interop
from fastslope._core.devices import Array
from fastslope._stats.line import probabilities


@dataclass(frozen=True, slots=True, eq=False)
class Trend:
    """A least-squares line through a series, and the probability that it falls.

    The fields are Python numbers for one series on the CPU, and arrays otherwise. With fewer than
    three usable values, or a constant series, both probabilities are 0.5.

    Attributes:
        n: How many values were used.
        nonfinite: How many were NaN or infinite, and so left out.
        slope: The change per step.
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

    def probability_slope_below(self, threshold: float) -> Any:
        """The probability that the true slope is below `threshold`.

        >>> from fastslope import fit
        >>> round(fit([4.0, 3.1, 1.9, 1.0]).probability_slope_below(-1.0), 2)
        0.68
        """
        threshold = checks.real("threshold", threshold)
        found = interop.view("slope", self.slope)
        if found is None or isinstance(self.slope, float):
            return probabilities(self.slope - threshold, self.stderr)[0]
        device = found[1]
        with device.active():
            excess = self.slope - threshold
            below = device.backend("_stats.series").probability_negative(
                device, excess, self.stderr
            )
            return device.xp.where(device.xp.isnan(self.p_decreasing), np.nan, below)

    def __eq__(self, other: object) -> bool:
        """Equal fields, with NaN equal to NaN."""
        if not isinstance(other, Trend):
            return NotImplemented
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return all(np.array_equal(ours, theirs, equal_nan=True) for ours, theirs in pairs)

    def __hash__(self) -> int:
        return hash((self.n, self.nonfinite))


def shaped(results: Array, shape: tuple[int, ...]) -> Any:
    """A back end's flat results as the user gets them."""
    return results.item() if not shape and type(results) is np.ndarray else results.reshape(shape)


def from_tables(tables: tuple[Array, Array], shape: tuple[int, ...]) -> Trend:
    """From a back end's two tables, which have a row for each field."""
    counts, estimates = tables
    if not shape and type(counts) is np.ndarray:
        return Trend(*counts.ravel().tolist(), *estimates.ravel().tolist())
    return Trend(*(row.reshape(shape) for table in (counts, estimates) for row in table))
