"""pandas and polars data as arrays, and results with a DataFrame's labels. Neither is imported."""

import importlib
import sys
from typing import Any, NamedTuple

import numpy as np


def library_of(value: Any, *kinds: str) -> str | None:
    """ "pandas" or "polars", if `value` is of one of their classes with these names."""
    for name in ("pandas", "polars"):
        if (module := sys.modules.get(name)) is not None:
            for kind in kinds:
                if isinstance(value, vars(module).get(kind, ())):
                    return name
    return None


def column_values(column: Any) -> np.ndarray | None:
    """Of a Series, an Index or an Arrow array, with dates in UTC; None for anything else."""
    library = library_of(column, "Series", "Index")
    if library is None:
        arrow = sys.modules.get("pyarrow")  # whose DLPack export refuses nulls
        return np.asarray(column) if arrow and isinstance(column, arrow.Array) else None
    if library == "pandas" and getattr(column.dtype, "tz", None):
        return column.to_numpy(column.dtype.base)
    return column.to_numpy()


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
            return module.DataFrame(dict(zip(self.columns, np.atleast_2d(results).T, strict=True)))
        if results.ndim == 1:
            return module.Series(results, self.rows if self.axis else self.columns, copy=False)
        return module.DataFrame(results, self.rows, self.columns, copy=False)


def labels_of(frame: Any, axis: int) -> Labels:
    if library_of(frame, "DataFrame") == "pandas":
        return Labels("pandas", frame.index, frame.columns, axis)
    return Labels("polars", None, frame.columns, axis)
