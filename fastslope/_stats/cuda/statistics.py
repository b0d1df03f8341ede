"""What the statistics' launch code shares: their programs, with the formulas traced into them."""

import functools
from typing import Any

import numpy as np

from fastslope._compile.cuda.function import device_function, record_dtype
from fastslope._compile.cuda.program import Program
from fastslope._core.devices import Array
from fastslope._core.gpu import Gpu, float_kind
from fastslope._stats import line
from fastslope._stats.line import Line, Sums
from fastslope._stats.quantile import rank_position

Tables = tuple[Array, Array]
Formula = tuple[Any, ...]  # a function, and the types of its parameters

WARP, BLOCK = 32, 256
LINE = len(Line._fields)
SUMMARY = LINE + 1  # words in the struct
PART = 4096  # the most values that a warp summarises at once
FLOAT64 = np.dtype(np.float64)

_FORMULAS: list[Formula] = [
    (line.point, float, float),
    (line.shifted, Line, float),
    (line.residual, float, float, float, float),
    (line.from_sums, float, float, float, Sums),
    (line.merge, Line, Line),
    (line.estimates, Line, float),
    (line.centroid, Line, float),
    (line.probabilities, float, float),
    (rank_position, float, float),
]


@functools.cache
def program(
    file: str,
    dtype: Any = FLOAT64,
    threads: int = BLOCK,
    formulas: tuple[Formula, ...] = (),
    **names: Any,
) -> Program:
    """For values of `dtype`. Each of `names` is an integer constant or a NamedTuple class."""
    names = {"UNEVEN": False, "PART": PART, **names}
    constants = {name: value for name, value in names.items() if isinstance(value, int)}
    structs = {name: record_dtype(names[name]) for name in names if name not in constants}
    prelude = [f"constexpr int {name} = {value:d};\n" for name, value in constants.items()]
    prelude += [device_function(*formula) for formula in (*_FORMULAS, *formulas)]
    return Program(file, "".join(prelude), {"Value": dtype, **structs}, threads)


def for_each(code: Program, device: Gpu, name: str, items: int, *arguments: Any) -> None:
    """Launches a thread for each item."""
    code.launch(device, name, divide_up(items, code.threads), *arguments)


def divide_up(size: int, length: int) -> int:
    return -(-size // length)


def threads_for(size: int) -> int:
    """For a block that works through this many values."""
    return WARP if size <= 512 else BLOCK


def row_arguments(device: Gpu, series: Array, x: Array) -> tuple[Array, Array, int, int, int]:
    """The kernel parameters y, x, x_step, rows and size. One row of x may serve all of y's."""
    contiguous, (rows, size) = device.xp.ascontiguousarray, series.shape
    if x is None:
        return contiguous(series), None, 0, rows, size
    return contiguous(series), contiguous(x), size if len(x) > 1 else 0, rows, size


def trend_tables(device: Gpu, size: int, correlated: bool = False) -> Tables:
    return device.xp.empty((2, size), np.int64), device.xp.empty((8 + correlated, size), np.float64)


def as_losses(values: Any) -> tuple[Any, ...]:
    """A number, a `scalar_in_place` or a 1-d array, as the fields of `Losses` in losses.cuh."""
    if type(values) is tuple:
        return values
    if isinstance(values, float):
        return None, 0, 0, values
    return values[:1], values.strides[0], float_kind(values.dtype), 0.0
