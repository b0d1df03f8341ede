"""Any other text. The lines of one kind, which hold the same fields, are the rows of one table."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any

import numpy as np
import polars as pl

from fastslope.logs._columns import names as meaning
from fastslope.logs._columns.names import is_anonymous, is_context, is_loss
from fastslope.logs._columns.table import NUMBER, Columns
from fastslope.logs._formats.fields import NamedValue, fields, headers, row
from fastslope.logs._formats.shapes import Shapes
from fastslope.logs._formats.text import Text
from fastslope.logs._log import LogError

_HELD_OUT_HEADING = re.compile(r"(?i)\W*(valid\w*|eval\w*|test(ing)?)( results| metrics| set)?\W*")
_BARE_LOSS = re.compile(r"(?i)\W*loss\b")
_OTHER_SCORE = re.compile(r"(?i)\W*(?!loss|epoch|step|iter)\w+ ?[:=] *0\.0%?\s*")
_ONE_WORD = re.compile(r'\s*"?([^\W\d][\w/]*)"?\s*')
_MOST_KINDS, _MOST_LEADS = 200, 8
_LIKE_A_ROW = re.compile(rf'\s*"?(?>{NUMBER})"?(?:[,;\t]|\s*$|\s+{NUMBER})')
_ROW = "row"  # the lead of fields that are named by their places


@dataclass(eq=False)
class _Kind:
    lines: np.ndarray
    names: list[str]
    is_rows: bool

    @functools.cached_property
    def counters(self) -> list[str]:
        return meaning.epoch_names(self.names)[:1] + meaning.step_names(self.names)[:1]


def read(text: Text) -> list[Columns]:
    """The tables, longest first. A name that an earlier one has is told apart by its line."""
    console = _Console(Shapes(text))
    kinds = sorted(console.kinds(), key=lambda kind: (-len(kind.lines), -len(kind.counters)))
    with_loss = [kind for kind in kinds[_MOST_KINDS:] if any(map(is_loss, kind.names))]
    kinds = kinds[:_MOST_KINDS] + with_loss[:_MOST_KINDS]
    tables = []
    taken: set[str] = set()
    for kind in kinds:
        mark = f" (from line {kind.lines[0] + 1})"
        names = {n + mark * (n in taken and not is_context(n)): n for n in kind.names}
        is_bare = kind.is_rows and is_anonymous(kind.names[0])
        # A few bare numbers among much prose, as in printed settings, are no series.
        if not is_bare or (
            kind.names[0] not in taken and 4 * len(kind.lines) >= console.lines_from(kind)
        ):
            tables.append(console.table(kind, names, kinds))
        taken.update(names)
    return tables


class _Console:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._of_line = shapes, shapes.of_line
        self._fields = _parsed(shapes.shapes)
        self._texts = list(shapes.shapes)
        # A bare loss under a line such as "Validation:" belongs to it, and so has another shape.
        marks = np.flatnonzero(~self._lines_where(_OTHER_SCORE.fullmatch))
        is_heading = self._lines_where(_HELD_OUT_HEADING.fullmatch)[marks[:-1]]
        headed = marks[1:][is_heading & self._lines_where(_BARE_LOSS.match)[marks[1:]]]
        originals, index = np.unique(self._of_line[headed], return_inverse=True)
        self._of_line[headed] = len(self._texts) + index
        self._texts += [self._texts[shape] for shape in originals]
        self._fields += [fields(self._texts[shape], "validation") for shape in originals]
        self._positions = functools.cache(self._positions)  # type: ignore[method-assign]

    def kinds(self) -> list[_Kind]:
        keys = [tuple((field.name, field.lead) for field in found) for found in self._fields]
        unled = {key: tuple((name, "") for name, _ in key) for key in keys}
        variants = Counter(unled.values())  # many are of a word that is data, such as a file's name
        keys = [unled[key] if variants[unled[key]] > _MOST_LEADS else key for key in keys]
        index = {key: at for at, key in enumerate(dict.fromkeys(keys))}
        of_shape = np.array([index[key] for key in keys], np.int32)
        of_line = of_shape[self._of_line]
        groups = np.split(np.argsort(of_line, kind="stable"), np.cumsum(np.bincount(of_line)))
        found = [
            _Kind(lines, [name for name, _ in key], key[0][1] == _ROW)
            for key, lines in zip(index, groups, strict=False)
            if key and len(lines)
        ]
        return self._merged(found)

    def _merged(self, found: list[_Kind]) -> list[_Kind]:
        """Lines with other fields join the most frequent kind if they carry on its count."""
        families: dict[_Kind, list[_Kind]] = {}
        leaders: dict[tuple[str, ...], _Kind] = {}
        for kind in sorted(found, key=lambda kind: -len(kind.lines)):
            series = list(filter(is_loss, kind.names)) or filterfalse(is_context, kind.names)
            keys = [(name, *kind.counters) for name in series if not is_anonymous(name)]
            leader = next((leaders[key] for key in keys if key in leaders), kind)
            leader = leader if leader is not kind and self._carries_on(leader, kind) else kind
            families.setdefault(leader, []).append(kind)
            for key in keys:
                leaders.setdefault(key, leader)
        return [
            _Kind(
                np.sort(np.concatenate([kind.lines for kind in family]), kind="stable"),
                list(dict.fromkeys(name for kind in family for name in kind.names)),
                leader.is_rows,
            )
            for leader, family in families.items()
        ]

    def lines_from(self, kind: _Kind) -> int:
        return int(np.sum(self._lines_where(str.strip)[kind.lines[0] :]))

    def table(self, kind: _Kind, names: dict[str, str], kinds: list[_Kind]) -> Columns:
        borrowed = _lenders(kind, kinds, is_first=list(names) == kind.names)

        def cells(name: str) -> pl.Series:
            if name in borrowed:
                return self._borrowed(kind, borrowed[name], name)
            if is_anonymous(name):
                self._refuse_broken_rows(kind)
            return self._cells(kind.lines, names[name])

        table = Columns("text", [*names, *borrowed], cells, lambda row: kind.lines[row] + 1)
        if not kind.is_rows:
            return table
        skipped = self.lines_from(kind) - len(kind.lines)
        notes = (f"Skipped {skipped:,} lines of text between the rows.",) * bool(skipped)
        format = "one number a line" if len(kind.names) == 1 else "columns"
        return replace(table, format=format, notes=notes)

    def _lines_where(self, test: Callable[[str], Any]) -> np.ndarray:
        return np.array([bool(test(shape)) for shape in self._texts], bool)[self._of_line]

    def _refuse_broken_rows(self, rows: _Kind) -> None:
        is_broken = self._lines_where(_LIKE_A_ROW.match)
        is_broken[rows.lines] = is_broken[: max(rows.lines[0] - 1, 0)] = False
        if is_broken.any():
            width = f"{len(rows.names)} number{'s' * (len(rows.names) > 1)}"
            raise LogError(f"line {is_broken.argmax() + 1:,} is not a row of {width}")

    def _cells(self, lines: np.ndarray, name: str) -> pl.Series:
        shapes = self._of_line[lines]
        spans = np.zeros((2, shapes.max() + 1), np.int32)
        for shape in np.flatnonzero(np.bincount(shapes)):
            for found in self._fields[shape]:
                if found.name == name:
                    spans[:, shape] = [len(self._texts[shape][:at].encode()) for at in found[1:3]]
        return self._shapes.cut(lines, *spans[:, shapes]).replace("", None)

    def _positions(self, kind: _Kind) -> np.ndarray:
        """Complex numbers, as they sort by their real part first: the epoch, then the step."""
        counts = [self._cells(kind.lines, name).cast(float, strict=False) for name in kind.counters]
        return counts[0].to_numpy() + 1j * counts[-1].to_numpy()

    @np.errstate(invalid="ignore")
    def _carries_on(self, leader: _Kind, kind: _Kind) -> bool:
        """Whether most lines fall between the leader's counts, or before or after all its lines."""
        after = np.searchsorted(leader.lines, kind.lines)
        fits = (after == 0) | (after == len(leader.lines))
        if not kind.counters:
            return 10 * len(kind.lines) > min(len(leader.lines), 20) and fits.mean() > 0.5
        theirs, ours = self._positions(leader), self._positions(kind)
        earlier, later = theirs.take(after - 1, mode="clip"), theirs.take(after, mode="clip")
        fits |= (earlier < ours) & (ours < later)
        fits |= (later < earlier) & ((earlier < ours) | (ours < later))
        return np.mean(fits & (ours != earlier) & (ours != later)) > 0.5

    def _borrowed(self, kind: _Kind, lender: _Kind, name: str) -> pl.Series:
        """A line such as "Epoch 3" speaks for the lines after it, or else for those before it."""
        counts = self._cells(lender.lines, name).cast(float, strict=False).to_numpy()
        is_heading = lender.lines[0] < kind.lines[0]
        index = np.searchsorted(lender.lines, kind.lines) - is_heading
        return pl.Series(np.append(counts, counts[-1] + 1)[index])


def _parsed(shapes: list[str]) -> list[list[NamedValue]]:
    known: dict[int, list[str]] = {}
    parsed = []
    has_rows = False
    for shape in shapes:
        cells = [cell._replace(lead=_ROW) for cell in row(shape, known)]
        has_rows |= bool(cells)
        parsed.append(cells or fields(shape))
        if parsed[-1]:
            continue
        if not has_rows and (word := _ONE_WORD.fullmatch(shape)):
            known[1] = [word[1]]
        for names in headers(shape):
            if len(names) > 1 and (len(names) not in known or any(map(is_loss, names))):
                known[len(names)] = names
    return parsed


def _lenders(kind: _Kind, kinds: list[_Kind], is_first: bool) -> dict[str, _Kind]:
    """For a counter that a kind lacks, the most frequent other kind that has it.

    A step must come about once for each line, and goes only to the first kind with these names.
    """
    found = {}
    for counters, share in (
        (meaning.epoch_names, np.inf),
        (meaning.step_names, 1.5 if is_first else 1),
    ):
        if len(kind.lines) > 1 and not counters(kind.counters):
            for other in kinds:
                names = [name for name in counters(other.counters) if "counter" not in name]
                if names and 1 / share < len(other.lines) / len(kind.lines) < share:
                    found[names[0]] = other
                    break
    return found
