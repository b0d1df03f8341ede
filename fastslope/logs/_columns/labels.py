"""Splits a table whose rows belong to several metrics, phases, processes or interleaved runs."""

import dataclasses
import functools

import polars as pl

from fastslope.logs._columns.names import is_counter, is_held_out, label_kind
from fastslope.logs._columns.table import Columns

_MOST_GROUPS = 1000


def separated(table: Columns) -> list[Columns]:
    table = dataclasses.replace(table, cells=functools.cache(table.cells))
    has_value = any(name.lower() == "value" for name in table.names)
    for name in table.names:
        kind = label_kind(name)
        if kind is None or (kind == "metric" and not has_value):
            continue
        labels = table.cells(name).cast(pl.String).str.strip_chars().str.strip_suffix(".0")
        groups = labels.drop_nulls().unique(maintain_order=True).to_list()
        if not (kind != "metric") < len(groups) <= _MOST_GROUPS:
            continue
        main, notes = None, table.notes
        is_split = kind == "metric" or labels.drop_nulls().rle_id().n_unique() > 2 * len(groups)
        if kind == "phase":
            is_split = any(map(is_held_out, groups))
        elif kind == "rank" and "0" in groups:
            main, is_split = "0", True
            notes += (f"{len(groups):,} ranks wrote this log, and rank 0 is read.",)
        elif kind == "loop":  # unmarked validation loops are shorter than the training loop
            main = max(groups, key=lambda end: (len(end), end))
            notes += (f"Loops of several lengths take turns, and those of {main} are read.",)
        if not is_split:
            continue
        parts = []
        for group in [*groups, *[None] * labels.has_nulls()]:
            prefix = f"{group}/" if kind in ("metric", "phase") else f"{name} {group} - "
            rows = labels.eq_missing(group)
            if group is None and main is not None:
                prefix = f"no {name} - "
            elif group == main or group is None:
                prefix = ""
            part = _part(table, name, rows, prefix, kind == "metric" and group is not None)
            is_aside = table.is_aside or main not in (None, group)
            part = dataclasses.replace(part, is_aside=is_aside, notes=() if is_aside else notes)
            parts += separated(part)
        return parts
    return [table]


def _part(table: Columns, label: str, rows: pl.Series, prefix: str, is_metric: bool) -> Columns:
    def renamed(name: str) -> str:
        if name.lower() == "value":
            return prefix[:-1] if is_metric else name
        return name if is_metric or is_counter(name) or label_kind(name) else prefix + name

    original = {renamed(name): name for name in table.names if name != label}
    return dataclasses.replace(
        table,
        names=list(original),
        cells=lambda name: table.cells(original[name]).clone().set(~rows, None),
    )
