"""Finds the step number of each loss, and the places where the run started again."""

import numpy as np
import polars as pl

from fastslope.logs._choose import counts_up
from fastslope.logs._log import LogError, quoted
from fastslope.logs._names import epoch_names, is_anonymous, step_names
from fastslope.logs._table import Table

Counter = tuple[str, np.ndarray]


def find_counter(table: Table, column: str, rows: pl.Series) -> tuple[Counter | None, np.ndarray]:
    """A counter fit to be the x axis, if any, and the sign of the move between its entries."""
    names = [name for name in table.names if name != column]
    candidates = step_names(names)
    if names and names[0] == table.names[0] and not candidates + epoch_names(names):
        candidates = [n for n in names[:1] if is_anonymous(n) and counts_up(table, n)]
    step = _first_usable(table, candidates, rows, whole=True)
    epoch = _first_usable(table, epoch_names(names), rows, whole=False)
    counter = step or epoch
    if counter is None:
        return None, np.ones(max(int(rows.sum()) - 1, 0))
    moves = np.sign(np.diff(counter[1]))
    if step and epoch:
        epoch_moves = np.sign(np.diff(epoch[1]))
        if np.any((moves < 0) & (epoch_moves > 0)):  # the step counts within an epoch
            return None, np.where(epoch_moves != 0, epoch_moves, moves)
    # An epoch that labels many entries still shows restarts, but cannot place the entries.
    return (counter if 2 * np.count_nonzero(moves) > len(moves) else None), moves


def _first_usable(table: Table, names: list[str], rows: pl.Series, whole: bool) -> Counter | None:
    for name in names:
        try:
            values = table.numbers(name, counter=True)
        except LogError:
            if 2 * table.count(name) <= table.cells(name).count():
                continue  # labels, such as 3/10 or 2k
            raise
        # A line such as "Epoch 3" speaks for the lines after it.
        filled = values.fill_nan(None).forward_fill().filter(rows).backward_fill()
        steps = filled.to_numpy()
        if np.isinf(steps).any():
            raise LogError(f"{quoted(name)} holds an infinite step")
        if whole and np.any(steps != np.floor(steps)):
            continue  # a duration, as in "step: 0.31"
        if not filled.has_nulls() and (len(steps) == 1 or steps.min() < steps.max()):
            return name, steps
    return None
