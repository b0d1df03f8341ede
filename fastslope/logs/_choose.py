"""Picks the series to read: the one named, or else the obvious training loss."""

import dataclasses
import functools

import polars as pl

from fastslope.logs._log import LogError, quoted
from fastslope.logs._names import (
    is_anonymous,
    is_counter,
    is_held_out,
    label_kind,
    loss_rank,
    words,
)
from fastslope.logs._table import MOST_EXAMINED, Table

_LISTED = 40


def choose(tables: list[Table], column: str | None, notes: list[str]) -> tuple[Table, str]:
    tables = [part for table in tables for part in _separated(_cached(table))]
    owner = {name: table for table in reversed(tables) for name in table.names}
    names = list(dict.fromkeys(name for table in tables for name in table.names))

    def numeric(candidates: list[str]) -> list[str]:
        if len(candidates) > MOST_EXAMINED:
            return candidates
        return [name for name in candidates if owner[name].count(name)]

    if column is not None:
        found = _named(names, column)
        if len(found) != 1:
            problem = "several columns match" if found else "there is no column"
            listed = _listing(found or numeric(names))
            raise LogError(f"{problem} {quoted(column)}; the candidates are {listed}")
        return owner[found[0]], found[0]

    ranks = {name: rank for name in names if (rank := loss_rank(name)) is not None}
    for rank in sorted(set(ranks.values())):
        found = [name for name in ranks if ranks[name] == rank]
        if 1 < len(found) <= MOST_EXAMINED:
            found = _most_detailed({name: owner[name].count(name) for name in found})
        elif len(found) == 1 and owner[found[0]].cells(found[0]).count() == 0:
            found = []
        if len(found) > 1:
            raise _ambiguous(found)
        if found:
            if is_held_out(found[0]):
                notes.append("The log has no training loss, so its held-out loss is used.")
            return owner[found[0]], found[0]

    found = numeric([name for name in names if not is_counter(name)])
    found = [name for name in found if name.lower().replace("_", " ") != "wall time"]
    if len(found) > 1 and is_anonymous(found[0]) and counts_up(owner[found[0]], found[0]):
        found = found[1:]
    if not found:
        raise LogError(
            "found no losses: no rows of numbers, and no name:value or name=value fields"
        )
    if len(found) > 1 or not is_anonymous(found[0]):
        raise _ambiguous(found)
    return owner[found[0]], found[0]


def counts_up(table: Table, name: str) -> bool:
    """Whether an unnamed column is a counter: whole numbers that nearly always grow."""
    try:
        values = table.numbers(name, counter=True).drop_nulls()
    except LogError:
        return False
    whole = values.is_finite().all() and (values == values.round()).all()
    return bool(whole and (values.diff() > 0).sum() >= 0.8 * (len(values) - 1))


def _named(names: list[str], column: str) -> list[str]:
    if column in names:
        return [column]
    wanted = column.strip().rstrip(":=").casefold()
    return [name for name in names if name.casefold() in (wanted, f"column {wanted}")]


def _most_detailed(counts: dict[str, int]) -> list[str]:
    """Leaves out summaries: the mean of an epoch or a run, beside the loss of each step."""
    names = [name for name, count in counts.items() if count]
    if len({tuple(words(name)) for name in names}) < len(names):
        return names  # one metric of several runs
    most = max(counts.values())
    if all(loss_rank(name) == 0 for name in names):
        names = [name for name in names if counts[name] == most or 5 * counts[name] > most > 1]
        names = [name for name in names if counts[name] > 1] or names
        return [name for name in names if "epoch" not in words(name)] or names
    per_step = {tuple(words(name)[:-1]) for name in names if words(name)[-1] == "step"}
    return [n for n in names if words(n)[-1] != "epoch" or tuple(words(n)[:-1]) not in per_step]


def _ambiguous(names: list[str]) -> LogError:
    return LogError(
        f"no column is plainly the training loss; choose with --column from {_listing(names)}"
    )


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(quoted, names[:_LISTED])) + more if names else "none"


def _cached(table: Table) -> Table:
    return dataclasses.replace(table, cells=functools.cache(table.cells))


def _separated(table: Table) -> list[Table]:
    """Splits a table whose rows belong to several metrics, phases or interleaved runs."""
    has_value = any(name.lower() == "value" for name in table.names)
    for name in table.names:
        kind = label_kind(name)
        is_metric = kind == "metric"
        if kind is None or (is_metric and not has_value):
            continue
        labels = table.cells(name).cast(pl.String).str.strip_chars().str.strip_suffix(".0")
        groups = labels.drop_nulls().unique(maintain_order=True).to_list()
        if len(groups) > 1000:
            continue
        if kind == "phase":
            split = len(groups) > 1 and any(map(is_held_out, groups))
        else:
            split = is_metric or labels.drop_nulls().rle_id().n_unique() > 2 * len(groups)
        if split and groups:
            prefix = f"{name} {{}} - " if kind == "run" else "{}/"
            parts = [
                _part(table, name, labels == group, prefix.replace("{}", group), is_metric)
                for group in groups
            ]
            if labels.has_nulls():
                parts.append(_part(table, name, labels.is_null(), "", False))
            return [piece for part in parts for piece in _separated(_cached(part))]
    return [table]


def _part(table: Table, label: str, rows: pl.Series, prefix: str, is_metric: bool) -> Table:
    def renamed(name: str) -> str:
        if is_metric and name.lower() == "value":
            return prefix[:-1]
        keeps = is_metric or is_counter(name) or label_kind(name)
        if keeps or name.lower() == "value":
            return name
        return prefix + name

    original = {renamed(name): name for name in table.names if name != label}
    others = ~rows.fill_null(False)
    return dataclasses.replace(
        table,
        names=list(original),
        cells=lambda name: table.cells(original[name]).clone().set(others, None),
    )
