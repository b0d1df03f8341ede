"""Statistics of every window. The rows are laid end to end, and each row's head is blanked last."""

from typing import Any, NamedTuple

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats.cuda import wavelet
from fastslope._stats.cuda.statistics import (
    BLOCK,
    SUMMARY,
    WARP,
    Tables,
    divide_up,
    for_each,
    program,
    trend_tables,
)

RUN = 7  # windows to a lane: an odd number, so that the lanes use different banks of shared memory
TILE = WARP * RUN
FEWEST_COVERED = 3  # tiles of values inside a window; fewer are quicker to sum again
PENDING_WARPS = 4096  # enough to fill a device, and few enough to cost nothing when idle
ITEMS = 8  # values that a thread of quantiles.cu holds


def rolling_program(dtype: Any, uneven: bool = False) -> Program:
    return program("rolling.cu", dtype, 128, UNEVEN=uneven, RUN=RUN)


def quantiles_program(dtype: Any, threads: int) -> Program:
    return program("quantiles.cu", dtype, threads, ITEMS=ITEMS)


class Tiling(NamedTuple):
    """How windows are dealt out; segments.cuh explains it."""

    size: int
    tiles: int
    window: int
    run: int
    lanes: int
    covered: int


def tiling(size: int, window: int) -> Tiling:
    most = window - max(window // 8, 1)  # in a segment, so that its chord spans an eighth of each
    run = min(most, RUN)
    lanes = min(1 << (most // run).bit_length() - 1, WARP)
    inside = (window - 1) // TILE - 1
    covered = TILE * inside if inside >= FEWEST_COVERED else 0
    return Tiling(size, divide_up(size - window + 1, WARP * run), window, run, lanes, covered)


def rolling_slope(device: Gpu, series: Array, window: int) -> Array:
    out = device.xp.empty(series.shape, np.float64)
    if series.size and series.shape[1] >= window:
        y, dealt = _flat(device, series), tiling(series.size, window)
        code, cores = rolling_program(y.dtype), _cores(device, y, None, dealt, True)
        pending, per_spread = device.xp.zeros(1 + dealt.tiles, np.uint64), 12 / (window**3 - window)
        threads = dealt.tiles * WARP
        for_each(code, device, "finite_slopes", threads, y, *dealt, cores, per_spread, out, pending)
        threads = min(threads, PENDING_WARPS * WARP)
        for_each(code, device, "rolling_fits", threads, y, None, *dealt, cores, pending, None, out)
    return _blank(out, series, window, np.nan)


def rolling_fit(
    device: Gpu, series: Array, window: int, quantile: float, x: Array = None
) -> Tables:
    counts, fields = tables = trend_tables(device, series.size)
    if series.size and series.shape[1] >= window:
        y = _flat(device, series)
        x = None if x is None else _flat(device, device.xp.broadcast_to(x, series.shape))
        if quantile < 1:
            wavelet.trimmed_fits(device, y, x, window, quantile, tables)
        else:
            code, dealt = rolling_program(y.dtype, x is not None), tiling(y.size, window)
            arguments = (y, x, *dealt, _cores(device, y, x, dealt, False), None, *tables)
            for_each(code, device, "rolling_fits", dealt.tiles * WARP, *arguments)
    return _blank(counts, series, window, 0), _blank(fields, series, window, np.nan)


def rolling_quantile(device: Gpu, series: Array, window: int, q: float) -> Array:
    out = device.xp.empty(series.size, np.float64)
    if series.size and series.shape[1] >= window:
        y = _flat(device, series)
        if threads := quantile_threads(window):
            blocks = divide_up(y.size - window + 1, threads * ITEMS - window + 1)
            code = quantiles_program(y.dtype, threads)
            code.launch(device, "tile_quantiles", blocks, y, y.size, window, q, out)
        else:
            wavelet.quantiles(device, y, window, q, out)
    return _blank(out, series, window, np.nan).reshape(series.shape)


def quantile_threads(window: int) -> int | None:
    """Of the smallest block whose tile holds two windows, if there is one."""
    return next((threads for threads in (WARP, BLOCK) if 2 * window <= threads * ITEMS), None)


def _flat(device: Gpu, series: Array) -> Array:
    return device.xp.ascontiguousarray(series).reshape(-1)


def _blank(results: Array, series: Array, window: int, value: float) -> Array:
    if results.size:
        results.reshape(-1, series.shape[1])[:, : window - 1] = value
    return results


def _cores(device: Gpu, y: Array, x: Array, dealt: Tiling, slopes_only: bool) -> Array:
    """The summary of `covered` values from the start of each tile, by doubling; or None."""
    if not dealt.covered:
        return None
    code = rolling_program(y.dtype, x is not None)
    tiles = device.xp.empty((y.size // TILE, SUMMARY), np.float64)
    for_each(
        code, device, "summarise_tiles", len(tiles) * WARP, y, x, len(tiles), slopes_only, tiles
    )
    spans, length = tiles, 1
    for odd in map(int, f"{dealt.covered // TILE:b}"[1:]):
        count = len(tiles) - (2 * length + odd) + 1
        wider = device.xp.empty((count, SUMMARY), np.float64)
        for_each(code, device, "widen_spans", count, tiles, spans, count, length, odd, wider)
        spans, length = wider, 2 * length + odd
    return spans
