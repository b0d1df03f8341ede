"""Picks the series to read: the one named, or else the obvious training loss."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from itertools import groupby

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
    losses = sorted(filter(meaning.is_loss, owners), key=_rank)
    # A total competes with a plain loss, as either may be the one of each step.
    for tier, group in groupby(losses, lambda name: _rank(name) - (_kind(name) == meaning.TOTAL)):
        if len(rivals := list(group)) > MOST_EXAMINED:
            raise _ambiguous(rivals)
        most = max(map(count, rivals))
        has_series = most >= _SERIES or max(map(count, losses[:MOST_EXAMINED])) >= _SERIES
        if most <= _STRAY * has_series:
            continue
        rivals = [name for name in rivals if count(name) > _STRAY * (most >= _SERIES)]
        found = _likeliest(owners, rivals, count)
        if len(found) > 1:
            found = _terms(owners, found, notes)
        elif twins := [name for name in rivals if name != found[0] and "(from line" in name]:
            notes.append(f"Left out the losses on other kinds of line: {listing(twins)}.")
        if tier >= meaning.HELD_OUT:
            notes.append("The log has no training loss, so its held-out loss is used.")
        return found
    # Reading a loss that holds no number gives an error which names the cell.
    return [name for name in losses if owners[name].cells(name).count()][:1]


def _likeliest(owners: Owners, found: list[str], count: Callable[[str], int]) -> list[str]:
    """Of losses that are named as plainly, the one of each step goes before a summary."""
    if _kind(found[0]) != meaning.TERM and not any(" - " in name for name in found):
        with_steps = [name for name in found if _has_steps(owners[name])]
        # Losses of single layers come more often than steps do, and under names of their own.
        if with_steps and count(with_steps[0]) >= _SERIES and _kind(found[0]) == meaning.TOTAL:
            found = with_steps
        most = max(map(count, found))
        found = [name for name in found if 5 * count(name) > most]
        found = [name for name in found if _rank(name) == _rank(found[0])]
        most = max(map(count, found))
        found = [name for name in found if 3 * count(name) > 2 * most]
        found = [name for name in found if name in with_steps] or found
    found = [name for name in found if "epoch" not in words(name)] or found
    first = owners[found[0]].cells(found[0])  # two handlers may print each line
    return found[:1] if all(owners[name].cells(name).equals(first) for name in found) else found


def _terms(owners: Owners, found: list[str], notes: list[str]) -> list[str]:
    """Losses that add up to the objective, or the one among them that is the sum of the others."""
    if not meaning.add_up(found) or len({owners[name].count(name) for name in found}) > 1:
        raise _ambiguous(found)
    means = {name: owners[name].numbers(name).mean() for name in found}
    half = sum(means.values()) / 2
    totals = [name for name in found if abs(means[name] - half) < 1e-3 * abs(half)]
    if len(totals) == 1 < len(found) - 1:
        return totals
    notes.append(f"The log has no total, so its {len(found)} loss terms are added up.")
    return found


def _rank(name: str) -> int:
    return loss_rank(name) or 0


def _kind(name: str) -> int:
    return _rank(name) % meaning.HELD_OUT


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
