"""Finds the step of each loss, the entries that only repeat one, and where a run started again."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from fastslope.logs._columns import names as meaning
from fastslope.logs._columns.table import Columns
from fastslope.logs._log import Log, LogError, quoted

_GUESSED = (meaning.LINE_COUNTER, meaning.OUTER_COUNTER)


@dataclass
class _Entries:
    """Columns with one value for each loss. The log may lack any of them but the losses."""

    losses: np.ndarray
    steps: np.ndarray | None
    epochs: np.ndarray | None
    bad_gradients: np.ndarray | None

    def keep(self, index: np.ndarray | slice) -> None:
        vars(self).update({k: v[index] for k, v in vars(self).items() if v is not None})

    def moves(self) -> tuple[np.ndarray, bool]:
        """The sign of each move of the counters, and whether the steps count within epochs."""
        by_step, by_epoch = (c if c is None else _signs(c) for c in (self.steps, self.epochs))
        if by_step is None:
            return np.ones(len(self.losses) - 1, np.int8) if by_epoch is None else by_epoch, False
        if by_epoch is not None and np.any((by_step < 0) & (by_epoch > 0)):
            return np.where(by_epoch != 0, by_epoch, by_step), True
        return by_step, False


def series(table: Columns, column: str, notes: list[str]) -> Log:
    values = table.numbers(column)
    rows = values.is_not_null()
    if not rows.any():
        raise LogError(f"{quoted(column)} holds no numbers")
    names = [name for name in table.names if name != column]
    candidates = meaning.step_names(names)
    if not candidates + meaning.epoch_names(names):
        unnamed = filter(meaning.is_anonymous, names)
        candidates = [name for name in unnamed if table.role(name) == "counter"]
    step, steps = _first_usable(table, candidates, rows, whole=True)
    epoch, epochs = _first_usable(table, meaning.epoch_names(names), rows, whole=False)
    losses = values.drop_nulls().to_numpy(writable=True)
    entries = _Entries(losses, steps, epochs, _bad_gradients(table, rows))
    if meaning.BAR_COUNTER in names:
        drawn = table.numbers(meaning.BAR_COUNTER).filter(rows).to_numpy()
        entries.keep(_first_drawn(entries, drawn))
    if entries.moves()[0].min(initial=0) < 0:
        _untangle(entries, table.format == "text", notes)

    moves, within_epochs = entries.moves()
    restarts = np.flatnonzero(moves < 0) + 1
    if entries.epochs is None and (is_epoch := _are_epochs(entries.losses, restarts)).any():
        notes.append("The steps start again while the loss goes on, which is read as new epochs.")
        restarts, within_epochs = restarts[~is_epoch], True
    if _is_disorderly(len(restarts), len(entries.losses)):
        raise LogError(
            f"the steps go back {len(restarts):,} times in {len(entries.losses):,} entries: "
            "the rows are out of order, or several runs are interleaved"
        )
    counter, places = (step, entries.steps) if step else (epoch, entries.epochs)
    # An epoch that labels many entries still shows restarts, but cannot place the entries.
    if places is None or within_epochs or 0 < len(moves) >= 2 * np.count_nonzero(moves):
        counter, places = None, np.arange(1.0, len(entries.losses) + 1)
    return Log(
        entries.losses,
        places,
        tuple(restarts.tolist()),
        column,
        counter,
        table.format,
        (*table.notes, *notes),
        entries.bad_gradients,
    )


def _first_usable(
    table: Columns, names: list[str], rows: pl.Series, whole: bool
) -> tuple[str | None, np.ndarray | None]:
    for name in names:
        try:
            values = table.numbers(name, counter=True)
        except LogError:
            if 2 * table.count(name) <= table.cells(name).count():
                continue  # labels, such as 3/10 or 2k
            raise
        if values.has_nulls() or values.is_nan().any() or not rows.all():
            values = values.fill_nan(None).forward_fill().filter(rows).backward_fill()
        steps = values.to_numpy(writable=True)
        if np.isinf(steps).any():
            raise LogError(f"{quoted(name)} holds an infinite step")
        if whole and np.any(steps != np.floor(steps)):
            continue  # a duration, as in "step: 0.31"
        if name in _GUESSED and _is_disorderly(int(np.sum(_signs(steps) < 0)), 1.5 * len(steps)):
            continue  # a score, as in "correct 45/64"
        if not values.has_nulls() and (len(steps) == 1 or steps.min() < steps.max()):
            return name, steps
    return None, None


def _bad_gradients(table: Columns, rows: pl.Series) -> np.ndarray | None:
    for name in filter(meaning.is_gradient_norm, table.names):
        norms = table.cells(name).filter(rows).cast(pl.Float64, strict=False)
        return (~norms.is_finite()).fill_null(False).to_numpy()
    return None


def _first_drawn(entries: _Entries, counter: np.ndarray) -> np.ndarray:
    """Which of a progress bar's draws show a new step's loss."""
    losses = entries.losses
    moved = _signs(counter) != 0
    for other in (entries.steps, entries.epochs):
        if other is not None:
            moved |= _signs(other) != 0
    is_last = np.r_[moved, True]
    if np.sum(_is_new(losses)) > 1.5 * np.sum(is_last):  # the counter lags in a fast loop
        return np.flatnonzero(_is_new(losses))
    # A bar opens or closes with the loss that it showed last.
    kept = np.flatnonzero(is_last)
    wraps = _signs(counter[kept]) < 0
    at_an_end = np.r_[False, wraps] | np.r_[wraps, True]
    return kept[_is_new(losses[kept]) | ~at_an_end]


def _untangle(entries: _Entries, is_console: bool, notes: list[str]) -> None:
    """Explains those steps back that are no restarts."""
    moves, _ = entries.moves()
    if len(moves) > 1 and moves.max() <= 0:
        notes.append("The log lists the newest entry first, so it was read backwards.")
        entries.keep(slice(None, None, -1))
    elif is_console and entries.steps is not None:
        counters = {k: v for k in ("steps", "epochs") if (v := getattr(entries, k)) is not None}
        turn = pl.DataFrame(counters).select(pl.int_range(pl.len()).over(*counters)).to_series()
        writers, is_first = turn.max() + 1, (turn == 0).to_numpy()
        is_even = len(turn) > 0.9 * writers * is_first.sum()
        if is_even and np.sum(_signs(is_first[np.r_[True, moves != 0]]) > 0) > 2:
            notes.append(f"Each step is there {writers} times, as from ranks; the first is read.")
            entries.keep(is_first)
            return
        # Early stopping ends a fit by printing its best step again.
        is_recap = np.r_[False, moves <= 0] & np.r_[moves < 0, True]
        is_recap &= entries.steps > entries.steps[0]
        if is_recap.any() and 2 * np.count_nonzero(moves) > len(moves):
            notes.append(f"Left out {is_recap.sum():,} lone entries that recall an earlier step.")
            entries.keep(~is_recap)


def _are_epochs(losses: np.ndarray, wraps: np.ndarray) -> np.ndarray:
    """Where passes of one length follow each other, and the loss mostly does not start afresh."""
    lengths = np.diff(wraps, prepend=0)
    if len(wraps) < 2 or np.median(abs(lengths - lengths[0])) > 1 or lengths[0] < 3:
        return np.zeros(len(wraps), bool)
    few = np.arange(np.clip(lengths[0] // 5, 1, 20))
    before, after = (
        np.median(losses.take(wraps[:, None] + offsets, mode="clip"), axis=1)
        for offsets in (-1 - few, few)
    )
    fall = np.median(losses[few]) - before
    goes_on = after - before < np.maximum(fall, np.median(fall)) / 2
    return goes_on & (np.median(fall) > 0) & (goes_on.mean() > 0.5)


def _is_disorderly(steps_back: int, entries: float) -> bool:
    return steps_back > max(5, entries // 4)


def _is_new(losses: np.ndarray) -> np.ndarray:
    return np.r_[True, losses[1:] != losses[:-1]]


def _signs(values: np.ndarray) -> np.ndarray:
    return (values[1:] > values[:-1]).view(np.int8) - (values[1:] < values[:-1]).view(np.int8)
