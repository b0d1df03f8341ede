"""Whole-series statistics of the rows of a two-dimensional float array, with any strides."""

import threading
from typing import Any

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._core.devices import Device
from fastslope._stats.correlation import student_probabilities
from fastslope._stats.cpu import correlation, rolling, sorted_windows, suffix, tree
from fastslope._stats.cpu.select import select_rows
from fastslope._stats.cpu.summarise import (
    LARGEST,
    Tables,
    count_finite,
    summarise,
    trend_tables,
    write_trend,
)
from fastslope._stats.cpu.tiles import contiguous, for_tiles, scratch
from fastslope._stats.line import Sums, probabilities

_NONE = np.empty(0)
_EVEN = np.empty((1, 0))  # no positions
_NO_COUNTS = np.empty((2, 0), np.int64)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scratch = np.empty(suffix.SCRATCH)


_PER_THREAD = _PerThread()


def fit(
    device: Device, series: np.ndarray, x: Any, quantile: float, correlated: bool = False
) -> Tables:
    """`x` is float64, and has one row for all the series or one for each."""
    counts, fields = trend_tables(len(series), correlated)
    positions = _EVEN if x is None else np.require(x, requirements=["C", "A", "W"])

    def task(tile: np.ndarray, row: int, first: int, last: int) -> None:
        cutoffs = select_rows(tile, tile.shape[1], quantile) if quantile < 1 else _NONE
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
        cutoffs = _NONE if quantile is None else select_rows(tile, tile.shape[1], quantile)
        _count(tile, score, sign, cutoffs, row, out, _PER_THREAD.scratch)

    for_tiles(series, task, 0.5)
    return out


def count_one(values: np.ndarray, score: float, sign: float, quantile: float | None) -> int:
    """`count_stalled` of one series, which for a few thousand values is mostly overhead."""
    values, trimmed = contiguous(values), quantile is not None
    cutoff = (
        LARGEST if quantile is None else select_rows(values[None], len(values), quantile).item()
    )
    return _count_one.builds[values.dtype](
        values, score, sign, cutoff, trimmed, _PER_THREAD.scratch
    )


def rolling_quantile(device: Device, series: np.ndarray, window: int, q: float) -> np.ndarray:
    out = np.empty(series.shape)
    out[:, : window - 1] = np.nan
    size = series.shape[1]

    def task(tile: np.ndarray, row: int, first: int, last: int) -> None:
        sorted_windows.quantiles(tile, window, q, first, last, out[row:])

    if series.size and size >= window:
        chunks = -(-(size - window + 1) // sorted_windows.windows_per_chunk(size, window))
        for_tiles(series, task, 15, chunks)
    return out


def rolling_slope(device: Device, series: np.ndarray, window: int) -> np.ndarray:
    out = np.empty(series.shape)
    out[:, : window - 1] = np.nan
    _roll(series, window, _NO_COUNTS, out.reshape(1, -1), _NONE)
    return out


def rolling_fit(device: Device, series: np.ndarray, window: int, quantile: float) -> Tables:
    counts, fields = trend_tables(series.size)
    counts.reshape(2, *series.shape)[..., : window - 1] = 0
    fields.reshape(8, *series.shape)[..., : window - 1] = np.nan
    cutoffs = rolling_quantile(device, series, window, quantile) if quantile < 1 else _NONE
    _roll(series, window, counts, fields, cutoffs.reshape(-1))
    return counts, fields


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


def _roll(
    series: np.ndarray, window: int, counts: np.ndarray, fields: np.ndarray, cutoffs: np.ndarray
) -> None:
    size, length = series.shape[1], rolling.segment_length(window)
    segments = -(-(size - window + 1) // length)
    slopes_only, trimmed = len(fields) == 1, len(cutoffs) > 0

    def task(tile: np.ndarray, row: int, first: int, last: int) -> None:
        pending = np.ones((len(tile), segments), np.bool_)
        work = (tile, window, first, last, pending)
        if slopes_only:
            slopes = fields.reshape(series.shape)[row:]
            if not rolling.finite_slopes(*work, slopes, scratch(length)):
                return
        if not trimmed:
            lefts, stage = scratch(length, len(Sums._fields)), scratch(rolling.STAGE_SIZE)
            if not rolling.ordinary_fits(*work, row * size, counts, fields, lefts, stage):
                return
        ring, nodes = np.empty(window), tree.allocate(1, window)[0]
        rolling.any_fits(*work, row * size, counts, fields, cutoffs, ring, nodes)

    if segments > 0:
        for_tiles(series, task, 2 if slopes_only else 300 if trimmed else 20, segments)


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
        line = summarise(values, 0.0, ceiling, x[(at + row) % len(x)])
        finite = count_finite(values) if len(cutoffs) else int(line.n)
        write_trend(counts, fields, at + row, line, len(values) - finite, 0.0)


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
        xs = x[(at + row) % len(x)]
        ceiling = cutoffs[row] if len(cutoffs) else LARGEST
        correlation.revise(tile[row], xs, 0, ceiling, counts[0, at + row], fields[:, at + row])


_count_one = on_values(nogil=True)(suffix.longest_stall)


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
