"""Whole-series statistics of the rows of a two-dimensional float array, with any strides."""

import threading
from typing import Any

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._core.devices import Device
from fastslope._stats.correlation import student_probabilities
from fastslope._stats.cpu import correlation, suffix
from fastslope._stats.cpu.select import SAMPLE, select, select_one, select_rows
from fastslope._stats.cpu.summarise import (
    LARGEST,
    Tables,
    count_finite,
    read_line,
    summarise,
    trend_fields,
    trend_tables,
    write_trend,
)
from fastslope._stats.cpu.tiles import contiguous, for_tiles, position_rows
from fastslope._stats.cpu.windows import rolling_fit, rolling_quantile, rolling_slope, slopes_of_one
from fastslope._stats.line import Line, estimates, probabilities

__all__ = [
    "count_one",
    "count_stalled",
    "fit",
    "fit_one",
    "increasing_of_one",
    "line_fields",
    "probability_negative",
    "rolling_fit",
    "rolling_quantile",
    "rolling_slope",
    "slopes_of_one",
    "student_negative",
]

_NONE = np.empty(0)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scratch = np.empty(suffix.SCRATCH)


_PER_THREAD = _PerThread()


def fit(
    device: Device, series: np.ndarray, x: Any, quantile: float, correlated: bool = False
) -> Tables:
    """`x` is float64, and has one row for all the series or one for each."""
    counts, fields = trend_tables(len(series), correlated)
    positions = position_rows(x)

    def task(tile: np.ndarray, row: int, first: int, last: int) -> None:
        cutoffs = select_rows(tile, quantile) if quantile < 1 else _NONE
        _fit(tile, positions, cutoffs, row, counts, fields)
        if correlated:
            _revise(tile, positions, cutoffs, row, counts, fields)

    for_tiles(series, task, 4 if correlated else 1)
    return counts, fields


def count_stalled(
    device: Device, series: np.ndarray, score: float, sign: float, quantile: float | None
) -> np.ndarray:
    """The longest suffix where `sign * y` does not fall. With a `quantile`, ranks are closed."""
    out = np.empty(len(series), np.int64)

    def task(tile: np.ndarray, row: int, first: int, last: int) -> None:
        cutoffs = _NONE if quantile is None else select_rows(tile, quantile)
        _count(tile, score, sign, cutoffs, row, out, _PER_THREAD.scratch)

    for_tiles(series, task, 0.5)
    return out


def count_one(values: np.ndarray, score: float, sign: float, quantile: float | None) -> int:
    """`count_stalled` of one series, which for a few thousand values is mostly overhead."""
    values, scratch = contiguous(values), _PER_THREAD.scratch
    if quantile is None:
        return _count_one.builds[values.dtype](values, score, sign, scratch)
    if SAMPLE + len(values) > len(scratch):
        scratch = np.empty(SAMPLE + len(values))
    return _robust_count_one.builds[values.dtype](values, score, sign, quantile, scratch)


def fit_one(values: np.ndarray, quantile: float, x: np.ndarray | None = None) -> tuple[Any, ...]:
    """Likewise `fit`, as the values of a `Trend`."""
    values = contiguous(values)
    cutoff = select_one(values, quantile) if quantile < 1 else LARGEST
    if x is None:
        return _fit_one.builds[values.dtype](values, cutoff, None)
    return _fit_one_at.builds[values.dtype](values, cutoff, position_rows(x))


def increasing_of_one(values: np.ndarray) -> float:
    return _increasing.builds[values.dtype](contiguous(values))


def line_fields(line: Line, origin: float) -> tuple[float, ...]:
    return _line_fields(np.array(line, np.float64), origin)


def probability_negative(device: Device, slope: np.ndarray, stderr: np.ndarray) -> np.ndarray:
    out = np.empty(slope.size)
    _probability_negative(slope.ravel(), stderr.flatten(), out)
    return out.reshape(slope.shape)


def student_negative(
    device: Device, slope: np.ndarray, stderr: np.ndarray, n: np.ndarray
) -> np.ndarray:
    out = np.empty(slope.size)
    _student_negative(slope.ravel(), stderr.flatten(), n.flatten(), out)
    return out.reshape(slope.shape)


@on_values(nogil=True)
def _fit(
    tile: np.ndarray,
    x: np.ndarray,
    cutoffs: np.ndarray,
    at: int,
    counts: np.ndarray,
    fields: np.ndarray,
) -> None:
    for row in range(len(tile)):
        values, ceiling = tile[row], cutoffs[row] if len(cutoffs) else LARGEST
        line = summarise(values, 0.0, ceiling, x[min(at + row, len(x) - 1)])
        finite = count_finite(values) if len(cutoffs) else int(line.n)
        write_trend(counts, fields, at + row, line, len(values) - finite, 0.0)


def _trend_values(values: np.ndarray, ceiling: float, x: Any) -> tuple[Any, ...]:
    line = (
        summarise(values, 0.0, ceiling, values[:0])
        if x is None
        else summarise(values, 0.0, ceiling, x)
    )
    finite = int(line.n) if ceiling == LARGEST else count_finite(values)
    return (int(line.n), len(values) - finite, *trend_fields(line, 0.0))


_fit_one = on_values(nogil=True)(_trend_values)
_fit_one_at = on_values(nogil=True, variant="positions")(_trend_values)


@on_values(nogil=True)
def _increasing(values: np.ndarray) -> float:
    slope, _, _, stderr = estimates(summarise(values, 0.0, LARGEST, values[:0]), 0.0)
    return probabilities(slope, stderr)[1]


@on_values()
def _line_fields(line: np.ndarray, origin: float) -> tuple[float, ...]:
    return trend_fields(read_line(line, 0), origin)


@on_values(nogil=True)
def _revise(
    tile: np.ndarray,
    x: np.ndarray,
    cutoffs: np.ndarray,
    at: int,
    counts: np.ndarray,
    fields: np.ndarray,
) -> None:
    for row in range(len(tile)):
        xs = x[min(at + row, len(x) - 1)]
        ceiling = cutoffs[row] if len(cutoffs) else LARGEST
        correlation.revise(tile[row], xs, 0, ceiling, counts[0, at + row], fields[:, at + row])


@on_values(nogil=True)
def _count_one(values: np.ndarray, score: float, sign: float, scratch: np.ndarray) -> int:
    return suffix.longest_stall(values, score, sign, LARGEST, False, scratch)


@on_values(nogil=True)
def _robust_count_one(
    values: np.ndarray, score: float, sign: float, quantile: float, scratch: np.ndarray
) -> int:
    cutoff = select(values, quantile, scratch)
    return suffix.longest_stall(values, score, sign, cutoff, True, scratch)


@on_values(nogil=True)
def _count(
    tile: np.ndarray,
    score: float,
    sign: float,
    cutoffs: np.ndarray,
    at: int,
    out: np.ndarray,
    space: np.ndarray,
) -> None:
    trimmed = len(cutoffs) > 0
    for row in range(len(tile)):
        ceiling = cutoffs[row] if trimmed else LARGEST
        out[at + row] = suffix.longest_stall(tile[row], score, sign, ceiling, trimmed, space)


@on_values(nogil=True)
def _probability_negative(slope: np.ndarray, stderr: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = probabilities(slope[i], stderr[i])[0]


@on_values(nogil=True)
def _student_negative(
    slope: np.ndarray, stderr: np.ndarray, n: np.ndarray, out: np.ndarray
) -> None:
    for i in range(len(out)):
        out[i] = student_probabilities(slope[i], stderr[i], float(n[i]))[0]
