"""What every reader returns, and how its cells become numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import polars as pl

from fastslope.logs._log import LogError, quoted

NONFINITE = r"(?i:[-+]?(?:nan|inf(?:inity)?))"
# Loose on purpose: it tells numbers from words, and `numbers` then reads them strictly.
NUMBER = rf"(?:[-+−]?(?:[0-9]+(?:(?:[.,][0-9]+)+|\.)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|{NONFINITE})"
ABSENT = ("", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "--")

# Of more columns than this, not all are read just to choose among them.
MOST_EXAMINED = 100

_GROUPED_BY_COMMAS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+$"
_GROUPED_INTEGER = r"^(0|[1-9]\d{0,2})([., \u00a0\u202f']\d{3})*$"


@dataclass(frozen=True)
class Columns:
    """Named columns of equal length, each made when asked for. A null is an absent entry.

    `line_of` gives a row's line. `notes` hold if a series of this table is read. One that
    `is_aside` is read only by name.
    """

    format: str
    names: list[str]
    cells: Callable[[str], pl.Series]
    line_of: Callable[[int], int] | None = None
    notes: tuple[str, ...] = ()
    comma_is_decimal: bool = False
    is_aside: bool = False

    def numbers(self, name: str, *, counter: bool = False) -> pl.Series:
        """A column as floats, or an error that names the first cell which is no number."""
        cells = self.cells(name)
        if cells.dtype != pl.String:
            return cells.cast(pl.Float64)
        if counter:
            cells = _ungrouped(cells, self.comma_is_decimal)
        values = cells.cast(pl.Float64, strict=False)
        if values.null_count() == cells.null_count():
            return values
        text = _tidied(cells)
        if text.str.contains(",", literal=True).any():
            text = self._without_commas(name, text)
        values = text.cast(pl.Float64, strict=False)
        self._refuse(name, values.is_null() & text.is_not_null(), "is not a number")
        return values

    def count(self, name: str) -> int:
        """How many cells of a column look like numbers."""
        cells = self.cells(name)
        if cells.dtype != pl.String or cells.cast(float, strict=False).count() == cells.count():
            return cells.count()
        return int(_tidied(cells).str.contains(f"^{NUMBER}$").sum())

    def role(self, name: str) -> Literal["clock", "counter", "constant", "measurement"]:
        """What a column with no name holds."""
        try:
            values = self.numbers(name, counter=True).drop_nulls()
        except LogError:
            return "measurement"
        if not len(values) or not values.is_finite().all():
            return "measurement"
        if values.min() > 1e9 and values.max() < 1.1 * values.min():  # since 1970, in any unit
            return "clock"
        if (values != values.round()).any():
            return "measurement"
        if (values.diff() > 0).sum() >= 0.8 * (len(values) - 1):
            return "counter"
        return "constant" if values.min() == values.max() else "measurement"

    def _without_commas(self, name: str, text: pl.Series) -> pl.Series:
        has_comma = text.str.contains(",", literal=True)
        if self.names == ["column 1"] and has_comma.sum() > 2:
            wholes = text.filter(has_comma).str.extract(r"^(\d+),").cast(float)
            if (wholes.diff() > 0).all():
                problem = "may be a step and a loss, or have a decimal comma; add a header line"
                self._refuse(name, has_comma, problem)
        if text.str.contains(r",\d{3}\.").any():
            return text.str.replace_all(r",(\d{3})\b", "$1")
        grouped = text.str.contains(_GROUPED_BY_COMMAS)
        if not self.comma_is_decimal and grouped.filter(has_comma).all():
            self._refuse(name, grouped, "may have a decimal comma or a thousands separator")
        if text.str.contains(r"\.\d{3},").any():
            text = text.str.replace_all(r"\.(\d{3})\b", "$1")
        points = text.str.contains(".", literal=True)
        self._refuse(name, points, "has a point where other entries have a decimal comma")
        return text.str.replace(",", ".", literal=True)

    def _refuse(self, name: str, bad: pl.Series, problem: str) -> None:
        if bad.any():
            row = bad.arg_true()[0]
            cell = quoted(self.cells(name)[row])
            place = f"line {self.line_of(row):,}" if self.line_of else f"entry {row + 1:,}"
            raise LogError(f"{place}: {cell} in {quoted(name)} {problem}")


def unique_names(names: list[str]) -> list[str]:
    """Names the unnamed by position and numbers the repeated, so that none hides another."""
    seen: dict[str, int] = {}
    result = []
    for position, given in enumerate(names, 1):
        name = given.strip() or f"column {position}"
        seen[name] = seen.get(name, 0) + 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return result


def _tidied(cells: pl.Series) -> pl.Series:
    text = cells.str.strip_chars().str.replace_all("−", "-", literal=True)
    return text.set(text.str.to_lowercase().is_in(ABSENT).fill_null(False), None)


def _ungrouped(cells: pl.Series, comma_is_decimal: bool) -> pl.Series:
    """Steps written as 1,000 or 1.000 are whole numbers when every entry reads that way."""
    separator = r"[., \u00a0\u202f']"
    if cells.str.contains(_GROUPED_INTEGER).all():
        grouped = cells.str.contains(separator)
        fixed_decimals = cells.str.contains(r"^0\D").any() or (
            grouped.all() and not comma_is_decimal
        )
        if grouped.any() and not (fixed_decimals and cells.str.contains(r"\.").any()):
            return cells.str.replace_all(separator, "")
    return cells
