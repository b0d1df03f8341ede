"""Statistics of every window of a series: which kernels run, and when."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastslope._core.devices import CPU, Device
from fastslope._stats.cpu import rolling, sorted_windows, tree, trimmed
from fastslope._stats.cpu.summarise import Tables
from fastslope._stats.cpu.tiles import TILE_VALUES, contiguous, for_tiles, position_rows, scratch
from fastslope._stats.line import Sums
from fastslope._stats.trend import Deferred

# Rows of a table of fields that are computed together. The counts come with the test.
SLOPE, LINE, TEST, CENTROID, ALL = range(1), range(2), range(2, 6), range(6, 8), range(8)
_NONE = np.empty(0)
_SCRATCH = np.empty(TILE_VALUES)  # for a kernel that holds the GIL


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
    return _roll(series, window, SLOPE)[1].reshape(series.shape)


def slopes_of_one(values: np.ndarray, window: int) -> np.ndarray:
    """`rolling_slope` of one series, which for a few thousand values is mostly overhead."""
    if len(values) <= TILE_VALUES:
        out = np.empty(len(values))
        if rolling.short_slopes.builds[values.dtype](contiguous(values), window, out, _SCRATCH):
            return out
    return rolling_slope(CPU, values[None], window)[0]


def rolling_fit(
    device: Device, series: np.ndarray, window: int, quantile: float, x: Any
) -> tuple[Sequence[np.ndarray], ...] | Tables:
    """Writing the results takes longer than finding them, so a plain fit waits to be read."""
    if quantile < 1 or x is not None:
        cutoffs = rolling_quantile(device, series, window, quantile) if quantile < 1 else _NONE
        return _roll(series, window, ALL, x, cutoffs.reshape(-1))
    kept, groups = series.copy("K"), (LINE, TEST, CENTROID)
    tables = Deferred(lambda group: _roll(kept, window, groups[group]), len(groups))

    def field(index: int) -> np.ndarray:
        group = (index >= TEST.start) + (index >= CENTROID.start)
        return tables[group][1][index - groups[group].start]

    return Deferred(lambda index: tables[1][0][index], 2), Deferred(field, len(ALL))


def _roll(
    series: np.ndarray, window: int, wanted: range, x: Any = None, cutoffs: np.ndarray = _NONE
) -> Tables:
    (rows, size), length = series.shape, rolling.segment_length(window)
    lines_only = wanted.stop <= LINE.stop
    counts = np.empty((2, rows if TEST.start in wanted else 0, size), np.int64)
    fields = np.empty((len(wanted), rows, size))
    counts[..., : window - 1], fields[..., : window - 1] = 0, np.nan
    tables = counts.reshape(2, counts.size // 2), fields.reshape(len(wanted), series.size)
    segments, positions = rolling.segment_count(size, window), position_rows(x)

    def task(tile: np.ndarray, row: int, first: int, last: int) -> None:
        pending = np.empty((len(tile), segments), np.bool_)
        pending.fill(True)
        work = (tile, window, first, last, pending)
        if lines_only:
            kernel = rolling.finite_slopes if wanted is SLOPE else rolling.finite_lines
            intercepts = None if wanted is SLOPE else fields[1, row:]
            if not kernel(*work, fields[0, row:], intercepts, scratch(2 * length)):
                return
        out, stage = rolling.Results(*tables, wanted.start, row), scratch(rolling.STAGE_SIZE)
        if not len(cutoffs):
            lefts = scratch(length, len(Sums._fields))
            if not rolling.ordinary_fits(*work, positions, out, lefts, stage):
                return
        rings, nodes = np.empty((2, window)), tree.allocate(1, window)[0]
        doubts, steps = np.empty((2, trimmed.DOUBTS)), np.empty(trimmed.DOUBTS, np.int64)
        trimmed.any_fits(*work, positions, out, cutoffs, rings, nodes, doubts, steps, stage)

    if segments:
        cost = 50 if len(cutoffs) else 2 * len(wanted) if lines_only else 20
        for_tiles(series, task, cost, segments)
    return tables
