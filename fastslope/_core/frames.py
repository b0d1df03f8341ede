"""pandas and polars data as arrays, and results with a DataFrame's labels. Neither is imported."""

import importlib
import sys
from typing import Any, NamedTuple

import numpy as np

from fastslope._core.interop import FRAMES, family


def library_of(value: Any) -> str | None:
    """ "pandas" or "polars", if `value` is a DataFrame."""
    known = family(type(value))
    return known.partition(".")[0] if known in FRAMES else None


def column_values(column: Any, known: str) -> np.ndarray:
    """With dates in UTC. `known` is its `family`."""
    if known.startswith("pyarrow"):  # whose DLPack export refuses nulls
        return column.to_numpy(zero_copy_only=False)
    if known != "polars.Series" and getattr(column.dtype, "tz", None):
        return column.to_numpy(column.dtype.base)
    return column.to_numpy()


def real_table(frame: Any) -> np.ndarray | None:
    """The whole frame at once, if its library can give that as real numbers."""
    if library_of(frame) == "polars":  # which would turn dates into numbers
        real = all(dtype.is_float() or dtype.is_integer() for dtype in frame.dtypes)
    else:  # a small frame is converted sooner than its dtypes are listed
        real = len(frame) < 1000 or all(getattr(d, "kind", "") == "f" for d in frame.dtypes.array)
    return table if real and (table := frame.to_numpy()).dtype.kind in "iuf" else None


def is_missing(item: Any) -> bool:
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None)


class Labels(NamedTuple):
    """A DataFrame's, for results that have a value for each of its cells or for each series."""

    library: str
    rows: Any
    columns: Any
    axis: int

    def on(self, results: np.ndarray) -> Any:
        module = importlib.import_module(self.library)
        if self.library == "polars":  # whose own reductions give one row, too
            if results.ndim == 1 and self.axis == 1:
                return module.Series(results)
            return module.DataFrame(np.atleast_2d(results), self.columns, orient="row")
        if results.ndim == 1:
            return module.Series(results, self.rows if self.axis else self.columns, copy=False)
        return module.DataFrame(results, self.rows, self.columns, copy=False)


def labels_of(frame: Any, axis: int) -> Labels:
    if library_of(frame) == "pandas":
        return Labels("pandas", frame.index, frame.columns, axis)
    return Labels("polars", None, frame.columns, axis)
