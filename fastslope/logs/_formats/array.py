"""NumPy's .npy files."""

from typing import BinaryIO

import numpy as np
import polars as pl

from fastslope.logs._columns.table import Columns, unique_names
from fastslope.logs._log import LogError, quoted


def read(file: BinaryIO) -> Columns:
    try:
        array = np.load(file, allow_pickle=False)
    except Exception as error:  # a damaged header surfaces as many types
        raise LogError(f"cannot read the .npy array: {quoted(str(error))}") from error
    if array.dtype.names:
        columns = {name: array[name] for name in array.dtype.names if array[name].ndim == 1}
    else:
        array = np.atleast_1d(array.squeeze())
        if array.ndim > 2 or (array.ndim == 2 and array.shape[1] > min(len(array), 1000)):
            raise LogError(f"the array has shape {array.shape}; save one row for each step")
        rows = array.T if array.ndim == 2 else [array]
        columns = dict(zip(unique_names([""] * len(rows)), rows, strict=True))
    numeric = {name: column for name, column in columns.items() if column.dtype.kind in "fiu"}
    if not numeric:
        raise LogError(f"the array holds {quoted(str(array.dtype))}, not real numbers")
    return Columns(
        "NumPy array", list(numeric), lambda name: pl.Series(numeric[name].astype(float))
    )
