"""Rows of cells: CSV, TSV, columns set apart by spaces, and one number a line."""

import csv
import re
from dataclasses import dataclass

import polars as pl

from fastslope.logs._log import LogError, quoted
from fastslope.logs._names import is_anonymous, is_counter, is_known
from fastslope.logs._table import (
    ABSENT,
    NUMBER,
    Table,
    is_number,
    line_place,
    split_lines,
    unique_names,
)

_FORMATS = {"\t": "TSV", ";": "CSV", ",": "CSV", "|": "columns", " ": "columns"}
_SPARE = " spare"  # no name of a column starts with a space
_DECIMAL_COMMA = re.compile(r"-?\d+(,\d+([eE][-+]?\d+)?)?")
_FIELD = re.compile(rf"[:=]\s*{NUMBER}")


@dataclass(frozen=True)
class Layout:
    """`start` is the index of the first line of data, and `names` is None without a header."""

    separator: str
    width: int
    start: int
    names: list[str] | None
    rows: int

    @property
    def format(self) -> str:
        return "one number a line" if self.width == 1 else _FORMATS[self.separator]


def find_layout(head: list[str]) -> Layout | None:
    """The best reading of a file's first lines as a table: one with a header, else the longest."""
    layouts = []
    for separator in _FORMATS:
        rows = [_split(line, separator) for line in head]
        layouts += [_with_header(rows, separator), _without_header(rows, separator)]
    found = [layout for layout in layouts if layout]
    most = max((layout.rows for layout in found), default=0)
    found = [layout for layout in found if 2 * layout.rows >= most]
    best = max(found, key=lambda it: (it.names is not None, it.rows), default=None)
    if best and best.width == 1 and best.names is None:
        _refuse_steps_that_look_like_numbers(head)
    return best


def read_rows(text: str, layout: Layout, notes: list[str]) -> Table:
    body = text.split("\n", layout.start)[-1]
    separator, place = layout.separator, line_place(layout.start + 1)
    names = layout.names or unique_names([""] * layout.width)
    if layout.names is None or layout.width == 1 or separator == " ":
        body = _numeric_lines(body, layout, notes)
    elif "#" in body:
        body = re.sub(r"\n#(?!N/A|[A-Z/0]+[!?]).*", "\n", f"\n{body}")[1:]
    columns = [*names, _SPARE]
    try:
        frame = pl.read_csv(
            # The made-up header keeps blank first lines, so that rows map to lines.
            f"{separator.join(map(str, range(len(columns))))}\n{body}".encode(),
            separator=separator,
            new_columns=columns,
            infer_schema=False,
            truncate_ragged_lines=True,
        )
    except pl.exceptions.PolarsError as error:
        cause = quoted(str(error).splitlines()[0])
        raise LogError(f"the table is malformed, as by an unclosed quote: {cause}") from error
    long = frame[_SPARE].str.strip_chars() != ""
    if long.any():
        raise LogError(f"{place(long.arg_true()[0])} has more than {len(names)} cells")
    # Appending to a log often writes its header again, and scripts add remarks.
    first, *others = (pl.nth(index) for index in range(layout.width))
    is_header = (pl.nth(layout.width - 1) == names[-1]).fill_null(False)
    again = frame.select(is_header).to_series()
    for row in frame.filter(again).unique().iter_rows():
        if unique_names([cell or "" for cell in row[:-1]]) != names:
            raise LogError("the header is repeated with other columns; split the file there")
    if others:
        is_alone = pl.all_horizontal(other.is_null() for other in others)
        remarks = frame.select(is_alone & first.str.contains(r"^\D*$|^\D\S* ")).to_series()
        again |= remarks.fill_null(False) & frame.to_series().cast(float, strict=False).is_null()

    def cells(name: str) -> pl.Series:
        column = frame.get_column(name)
        return column.clone().set(again, None) if again.any() else column

    return Table(names, cells, place, comma_is_decimal=separator == ";")


def _numeric_lines(body: str, layout: Layout, notes: list[str]) -> str:
    """Blanks the lines of words between the rows, and evens out spacing."""
    lines = split_lines(body).str.strip_chars(" ")
    separator = layout.separator
    if separator == " " and ("  " in body or "\t" in body):
        lines = lines.str.strip_chars().str.replace_all(r"\s{2,}|\t", " ")
    is_row = lines.str.contains(rf'^"?{NUMBER}"?\s*(?:[{separator}]|$)')
    words = ~is_row & (lines != "")
    garbled = words & lines.str.contains(r"^[-+]?\.?\d\S*$")
    if layout.width > 1:
        cells = lines.str.count_matches(separator, literal=True) + 1
        garbled |= is_row & (cells < layout.width)
        if layout.names:  # a row may start with a date or a label
            is_row |= (cells == layout.width) & lines.str.contains(rf" {NUMBER}(?: |$)")
            words, garbled = words & ~is_row, garbled & (cells < layout.width)
    if garbled.any():
        row = garbled.arg_true()[0]
        raise LogError(
            f"line {layout.start + row + 1:,}: {quoted(lines[row])} "
            f"is not a row of {layout.width} number{'s' * (layout.width > 1)}"
        )
    if words.any():
        example = quoted(lines.filter(words)[0], 40)
        notes.append(f"Skipped {int(words.sum()):,} lines of text, such as {example}.")
        lines = lines.set(words, "")
    return lines.str.join("\n").item()


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells] if any(cells) else []


def _numeric(row: list[str]) -> int:
    return sum(is_number(cell.strip('"')) is not None for cell in row)


def _with_header(rows: list[list[str]], separator: str) -> Layout | None:
    """The first line of names that numbers follow; titles, settings and units may surround it."""
    unfamiliar = None
    headers: list[list[str]] = []
    widths_of_data = set()
    for index, row in enumerate(rows):
        if row and (not _numeric(row) or row == ["", "0"]):  # pandas heads a Series with ",0"
            cells = [row[0].lstrip("#").strip(), *row[1:]]
            if len(cells) not in widths_of_data:
                headers.append(cells[1:] if separator == " " and not cells[0] else cells)
        elif row and not row[0].startswith("#"):
            fitting = [names for names in headers if _heads(names, row, separator)]
            known = list(filter(_is_known, fitting))
            if fitting and (known or not unfamiliar):
                names = (known or fitting)[-1]
                data = [r for r in rows[index:] if r]
                count = sum(_is_data(r, len(names), separator) for r in data)
                if 2 * count >= len(data):
                    unfamiliar = Layout(separator, len(names), index, unique_names(names), count)
                    if known:
                        return unfamiliar
            headers.clear()
            if _numeric(row) == len(row):
                widths_of_data.add(len(row))
    return unfamiliar


def _is_known(names: list[str]) -> bool:
    return any(map(is_known, names))


def _heads(names: list[str], row: list[str], separator: str) -> bool:
    if len(names) == 1:
        return separator == " " and len(row) == 1 and not set(names[0]) & set(",;|")
    if separator == " ":  # any title is a row of words, so ask for more
        return len(names) == len(row) and any(map(is_counter, names))
    named = sum(map(bool, names))
    return (named > 1 or is_anonymous(names[-1]) or _is_known(names)) and len(row) > 1


def _is_data(row: list[str], width: int, separator: str) -> bool:
    if separator == " ":
        return len(row) == width and 2 * _numeric(row) >= width
    fields = sum(bool(_FIELD.search(cell)) and not cell[0].isdigit() for cell in row)
    return len(row) > 1 and _numeric(row) > 0 and _numeric(row) >= fields


def _without_header(rows: list[list[str]], separator: str) -> Layout | None:
    data = [
        (index, row)
        for index, row in enumerate(rows)
        if _numeric(row[:1]) and _numeric(row) + sum(c.lower() in ABSENT for c in row) == len(row)
    ]
    if not data:
        return None
    widths = [len(row) for _, row in data]
    width = max(set(widths), key=widths.count)
    start = next(index for index, row in data if len(row) == width or len(row) > 1)
    if (width == 1 and separator != " ") or 3 * len(data) < sum(map(bool, rows[start:])):
        return None
    if separator == "," and all(_DECIMAL_COMMA.fullmatch(",".join(row)) for _, row in data):
        return None  # taken as one number a line
    return Layout(separator, width, start, None, len(data))


def _refuse_steps_that_look_like_numbers(lines: list[str]) -> None:
    pairs = [
        line.strip() for line in lines if "," in line and _DECIMAL_COMMA.fullmatch(line.strip())
    ]
    first = [float(pair.split(",")[0]) for pair in pairs]
    if len(pairs) > 2 and first == sorted(set(first)):
        raise LogError(
            f"lines such as {quoted(pairs[0])} may be a step and a loss, or one number "
            "with a decimal comma; add a header line"
        )
