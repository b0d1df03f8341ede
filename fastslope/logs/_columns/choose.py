"""Picks the series to read: the one named, or else the obvious training loss."""

import dataclasses
import functools
import operator

from fastslope.logs._columns import names as meaning
from fastslope.logs._columns.labels import separated
from fastslope.logs._columns.names import is_anonymous, is_counter, loss_rank, words
from fastslope.logs._columns.table import MOST_EXAMINED, Columns
from fastslope.logs._log import LogError, NoSeries, listing, quoted

Owners = dict[str, Columns]

_STRAY = 2  # entries, as of a setting or a closing summary
_SERIES = 10


def choose(tables: list[Columns], column: str | None, notes: list[str]) -> tuple[Columns, str]:
    owners: Owners = {}
    for table in tables:
        for part in separated(table):
            if column is not None or not part.is_aside:
                owners |= {name: part for name in part.names if name not in owners}
    if column is not None:
        found = _named(owners, column)
    else:
        found = _losses(owners, notes) or [_only_series(owners)]
    return (owners[found[0]], found[0]) if len(found) == 1 else _sum(owners, found)


def _named(owners: Owners, column: str) -> list[str]:
    """The column of that name, or the terms of a sum such as `a + b`."""
    if column in owners:
        return [column]
    wanted = column.strip().rstrip(":=").casefold()
    found = [name for name in owners if name.casefold() in (wanted, f"column {wanted}")]
    if not found and "+" in column:
        return [name for term in column.split("+") for name in _named(owners, term.strip())]
    if len(found) > 1:
        raise LogError(f"several columns match {quoted(column)}: {listing(found)}")
    if not found:
        candidates = listing(_numeric(owners, list(owners)))
        raise NoSeries(f"there is no column {quoted(column)}; the candidates are {candidates}")
    return found


def _losses(owners: Owners, notes: list[str]) -> list[str]:
    """The most plainly named loss that is a series, or else the terms that add up to one."""
    count = functools.cache(lambda name: owners[name].count(name))
    ranks = {name: rank for name in owners if (rank := loss_rank(name)) is not None}
    tiers: dict[int, list[str]] = {}
    for name in sorted(ranks, key=ranks.__getitem__):
        is_total = ranks[name] % meaning.HELD_OUT == meaning.TOTAL
        tiers.setdefault(ranks[name] - is_total, []).append(name)
    for tier, found in tiers.items():
        if len(found) > MOST_EXAMINED:
            raise _ambiguous(found)
        most = max(map(count, found))
        others = list(ranks)[:MOST_EXAMINED]
        if not most or (most <= _STRAY and any(count(name) >= _SERIES for name in others)):
            continue
        found = [name for name in found if count(name) > _STRAY * (most >= _SERIES)]
        rivals = found
        if tier % meaning.HELD_OUT == meaning.PLAIN and not any(" - " in name for name in found):
            # Frequency first: the loss of each step goes before a summary of an epoch.
            found = [name for name in found if 5 * count(name) > most]
            found = [name for name in found if ranks[name] == ranks[found[0]]]
            most = max(map(count, found))
            found = [name for name in found if 3 * count(name) > 2 * most]
            found = [name for name in found if _has_steps(owners[name])] or found
        found = [name for name in found if "epoch" not in words(name)] or found
        if all(owners[name].cells(name).equals(owners[found[0]].cells(found[0])) for name in found):
            found = found[:1]  # as when two handlers print each line
        if len(found) > 1:
            if not meaning.add_up(found) or len(set(map(count, found))) > 1:
                raise _ambiguous(found)
            means = {name: owners[name].numbers(name).mean() for name in found}
            half = sum(means.values()) / 2
            totals = [name for name in found if abs(means[name] - half) < 1e-3 * abs(half)]
            if len(totals) == 1 < len(found) - 1:
                return totals
            notes.append(f"The log has no total, so its {len(found)} loss terms are added up.")
        elif twins := [name for name in rivals if name != found[0] and "(from line" in name]:
            notes.append(f"Left out the losses on other kinds of line: {listing(twins)}.")
        if tier >= meaning.HELD_OUT:
            notes.append("The log has no training loss, so its held-out loss is used.")
        return found
    # Reading a loss that holds no number gives an error which names the cell.
    return [name for name in ranks if owners[name].cells(name).count()][:1]


def _only_series(owners: Owners) -> str:
    found = _numeric(owners, [name for name in owners if not is_counter(name)])
    unnamed = [name for name in found if is_anonymous(name)]
    if len(unnamed) > 1:
        unnamed = [name for name in unnamed if owners[name].role(name) == "measurement"]
    if not found:
        raise NoSeries("found no losses: no rows of numbers, and no fields such as loss=0.5")
    if len(unnamed) != 1:
        raise _ambiguous(found, NoSeries)
    most = owners[unnamed[0]].count(unnamed[0])
    named = [name for name in found if not is_anonymous(name) and words(name) != ("wall", "time")]
    if len(named) > MOST_EXAMINED or any(owners[name].count(name) >= most for name in named):
        raise _ambiguous(found, NoSeries)
    return unnamed[0]


def _sum(owners: Owners, terms: list[str]) -> tuple[Columns, str]:
    table, total = owners[terms[0]], " + ".join(terms)
    columns = [owners[name].numbers(name) for name in terms]
    if not all(column.is_null().equals(columns[0].is_null()) for column in columns):
        raise LogError(f"cannot add up {listing(terms)}, as they are not on the same rows")
    values = functools.reduce(operator.add, columns)
    return dataclasses.replace(
        table, cells=lambda name: values if name == total else table.cells(name)
    ), total


def _has_steps(table: Columns) -> bool:
    return any(table.cells(name).n_unique() > 1 for name in meaning.step_names(table.names))


def _numeric(owners: Owners, names: list[str]) -> list[str]:
    return names if len(names) > MOST_EXAMINED else [n for n in names if owners[n].count(n)]


def _ambiguous(names: list[str], kind: type[LogError] = LogError) -> LogError:
    choice = f"choose with --column from {listing(names)}"
    return kind(f"no column is plainly the training loss; {choice}")
