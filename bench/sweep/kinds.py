"""The kinds of input, each with the quickest way for a user to hand it to a peer."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch


class Work(NamedTuple):
    """A row of the table. The first of its `kinds` is the plain one."""

    contestants: Callable  # of a kind and a size: our function, and the peers' by name
    kinds: dict
    sizes: tuple
    calls: int = 1  # that each function makes
    threaded_from: float = math.inf  # the size from which a peer leaves threads spinning


class Series(NamedTuple):
    make: Callable  # from a float64 array
    array: Callable = lambda y: np.asarray(y, np.float64)  # with a row for each series
    listed: Callable | None = None
    labelled: Callable = lambda results, y: results
    count: int = 1
    axis: int | None = None


def _from_items(y):
    return np.fromiter(y, np.float64, len(y))


def _from_tensor(y):
    return y.detach().numpy().astype(np.float64)


def _as_pandas(results, y):
    if results.ndim == 1:
        return pd.Series(results, y.columns, copy=False)
    return pd.DataFrame(results.T, y.index, y.columns, copy=False)


def _as_polars(results, y):
    return pl.DataFrame(results.reshape(y.width, -1).T, y.columns, orient="row")


def _same(y):
    return y


ONE_SERIES = {
    "float64": Series(_same, _same),
    "float32": Series(lambda y: y.astype(np.float32)),
    "int64": Series(lambda y: (1000 * y).astype(np.int64)),
    "strided": Series(lambda y: np.repeat(y, 3)[::3], np.ascontiguousarray),
    "list": Series(np.ndarray.tolist, _from_items, _same),
    "list of ints": Series(lambda y: (1000 * y).astype(int).tolist(), _from_items, _same),
    "list of NumPy scalars": Series(lambda y: list(y.astype(np.float32)), _from_items, _same),
    "tuple": Series(lambda y: tuple(y.tolist()), _from_items, list),
    "deque": Series(lambda y: deque(y.tolist()), _from_items, list),
    "pandas": Series(pd.Series, pd.Series.to_numpy),
    "polars": Series(pl.Series, pl.Series.to_numpy),
    "Arrow": Series(pa.array, lambda y: y.to_numpy()),
    "torch": Series(torch.tensor, torch.Tensor.numpy),
    "torch with grad": Series(lambda y: torch.tensor(y).float().requires_grad_(), _from_tensor),
    "JAX": Series(jnp.asarray),
}
MANY_SERIES = {
    "rows": Series(_same, _same, count=11),
    "columns": Series(lambda y: y.T.copy(), np.transpose, count=11, axis=0),
    "pandas frame": Series(
        lambda y: pd.DataFrame(y.T), lambda y: y.to_numpy().T, labelled=_as_pandas, count=11
    ),
    "polars frame": Series(
        lambda y: pl.DataFrame(y.T), lambda y: y.to_numpy().T, labelled=_as_polars, count=11
    ),
}


class Scalar(NamedTuple):
    make: Callable  # from a float
    number: Callable | None  # None where a peer takes it as it is


SCALARS = {
    "float": Scalar(float, None),
    "int": Scalar(lambda y: int(1e4 * y), None),
    "NumPy float64": Scalar(np.float64, float),
    "NumPy float32": Scalar(np.float32, float),
    "0-d array": Scalar(np.array, float),
    "torch": Scalar(torch.tensor, torch.Tensor.item),
    "torch with grad": Scalar(lambda y: torch.tensor(y, requires_grad=True), torch.Tensor.item),
    "JAX": Scalar(lambda y: jnp.asarray(np.float32(y)), float),
}
