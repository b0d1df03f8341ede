"""The longest suffix of each row that does not confidently fall; counts.cu explains it."""

from typing import Any

import numpy as np

from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu
from fastslope._stats.cuda.select import select_rows
from fastslope._stats.cuda.statistics import WARP, divide_up, for_each, program
from fastslope._stats.suffix import Suffix, falls_throughout, stalls

RUN = 31  # the most values that a lane walks
# The search for a row's last kept value takes a warp for each so many values, up to a limit.
SEARCHED, MAX_SEARCHERS = 4096, 1024

_FORMULAS = ((stalls, Suffix, float), (falls_throughout, Suffix, Suffix, bool, float))


def counts_program(dtype: Any) -> Program:
    return program("counts.cu", dtype, 128, _FORMULAS, RUN=RUN)


def count_stalled(
    device: Gpu, series: Array, score: float, sign: float, quantile: float | None
) -> Array:
    """The longest suffix where `sign * y` does not fall. A `quantile` renumbers the values."""
    xp, (rows, size) = device.xp, series.shape
    counts, anchors = xp.full((2, rows), size, np.int64)
    if size == 0:
        return counts
    series, code, z2 = xp.ascontiguousarray(series), counts_program(series.dtype), score * score
    cutoffs = None if quantile is None else select_rows(device, series, quantile)

    def each_row(name: str, warps: int, *arguments: Any) -> None:
        for_each(code, device, name, rows * warps * WARP, series, rows, size, warps, *arguments)

    def scan(sums: Array, length: int) -> None:
        items, totals = sums.shape[1], None
        groups = divide_up(items, WARP)
        each_group = (rows * groups * WARP, sums, rows, items)
        if groups > 1:
            totals = xp.empty((rows, groups, len(Suffix._fields)), np.float64)
            for_each(code, device, "sum_groups", *each_group, totals)
            scan(totals, length * WARP)
        for_each(code, device, "scan_groups", *each_group, totals, length, size, z2, counts)

    searchers = min(divide_up(size, SEARCHED), MAX_SEARCHERS)
    each_row("find_anchors", searchers, cutoffs, anchors, counts)
    run = min(divide_up(size, WARP) | 1, RUN)
    tiles, suffixes = divide_up(size, WARP * run), None
    if tiles > 1:
        suffixes = xp.empty((rows, tiles, len(Suffix._fields)), np.float64)
        each_row("sum_tiles", tiles, run, cutoffs, anchors, sign, suffixes)
        scan(suffixes, WARP * run)
    each_row("test_tiles", tiles, run, cutoffs, anchors, sign, z2, suffixes, counts)
    return counts
