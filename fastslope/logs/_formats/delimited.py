"""CSV and TSV files with a header."""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from fastslope.logs._columns import names as meaning
from fastslope.logs._columns.names import TOTAL, is_context, is_known, loss_rank
from fastslope.logs._columns.table import MOST_EXAMINED, NONFINITE, NUMBER, Columns, unique_names
from fastslope.logs._formats.text import Text
from fastslope.logs._log import LogError, quoted

_FORMATS = {"\t": "TSV", ";": "CSV", ",": "CSV"}
_NUMBER = re.compile(rf'"*{NUMBER}"*')
_FIELD = re.compile(rf"[:=]\s*{NUMBER}")
_PIECE = 1 << 23  # characters that are worth Polars' threads


class Layout(NamedTuple):
    """`start` is the index of the first line of data. The counts are of the sampled lines."""

    losses: int
    rows: int
    separator: str
    start: int
    names: list[str]


def find_layout(text: Text) -> Layout | None:
    return max(filter(None, (_layout(text, separator) for separator in _FORMATS)), default=None)


def read(text: Text, layout: Layout) -> Columns:
    """Columns that are likely to be asked for together are read in one pass over the file."""
    names, columns = layout.names, {}

    def group(name: str) -> int | None:
        rank = loss_rank(name)
        return TOTAL if is_context(name) else rank if rank is None else max(rank, TOTAL)

    def cells(name: str) -> pl.Series:
        if name not in columns:
            wanted = [other for other in names if group(other) == group(name)]
            pieces = _frames(text, layout, wanted if len(wanted) <= MOST_EXAMINED else [name])
            columns.update(pl.concat(pieces, how="vertical_relaxed", rechunk=False).to_dict())
        return columns[name]

    format, line_of = _FORMATS[layout.separator], lambda row: layout.start + row + 1
    return Columns(format, names, cells, line_of, comma_is_decimal=layout.separator == ";")


def _frames(text: Text, layout: Layout, wanted: list[str]) -> Iterator[pl.DataFrame]:
    separator, width, line = layout.separator, len(layout.names), layout.start + 1
    # A made-up header keeps blank first lines, so that rows map to lines. Its spare name is for
    # the cell that a row should not have.
    header = separator.join(map(str, range(width + 1)))
    # Scripts add comments and remarks between the rows.
    remark = re.compile(
        rf'\n(?:#(?!N/A|[A-Z/0]+[!?]).*|[`=*-]{{3}}.*|(?!{NONFINITE}\b)[^\W\d](?:[^\d\n"{separator}]*'
        rf'|\w* [^\n"{separator}]*){separator}*(?=\n))'
    )
    for piece in _pieces(text, layout.start):
        try:
            *found, spare = pl.read_csv(
                (header + remark.sub("\n", f"\n{piece}\n")).encode(),
                separator=separator,
                columns=[*map(layout.names.index, wanted), width],
                infer_schema=False,
                truncate_ragged_lines=True,
            )
        except pl.exceptions.PolarsError as error:
            cause = quoted(str(error).splitlines()[0])
            raise LogError(f"the table is malformed, as by an unclosed quote: {cause}") from error
        if (long := spare.str.strip_chars() != "").any():
            raise LogError(f"line {line + long.arg_true()[0]:,} has more than {width} cells")
        line += len(spare)
        yield pl.DataFrame(dict(zip(wanted, map(_compact, wanted, found), strict=True)))


def _pieces(text: Text, skipped: int) -> Iterator[str]:
    """Whole rows after the first `skipped` lines. A quoted cell may hold line breaks."""
    held: list[str] = []
    size = quotes = 0
    for batch in text.batches():
        lines = batch.split("\n", skipped)
        if len(lines) > skipped:
            held.append(lines[-1])
            size, quotes = size + len(batch), quotes + lines[-1].count('"')
        skipped = max(skipped - len(lines), 0)
        if size > _PIECE and quotes % 2 == 0:
            yield "\n".join(held)
            held, size = [], 0
    yield "\n".join(held)


def _compact(name: str, cells: pl.Series) -> pl.Series:
    """Numbers in place of their text, which is larger, where they can be read only one way."""
    values = cells.cast(pl.Float64, strict=False)
    may_be_grouped = meaning.is_counter(name) and cells.str.contains(r"\.\d{3}$").any()
    if values.null_count() == cells.null_count() and not may_be_grouped:
        return values
    # Appending to a log often writes its header again.
    return cells.set((cells.str.strip_chars(' "\ufeff') == name).fill_null(False), None)


def _layout(text: Text, separator: str) -> Layout | None:
    """The first header that mostly data follow, or better the first that has a known name."""
    rows = [_split(line, separator) for line in text.head + text.tail]
    is_data = list(map(_is_data, rows))
    found = [
        (start, names)
        for start, names in _headers(rows[: len(text.head)])
        if 2 * sum(is_data[start:]) >= sum(map(bool, rows[start:]))
    ]
    if not found:
        return None
    start, names = max(found, key=lambda header: any(map(is_known, header[1])))
    columns = [at for at, name in enumerate(names) if meaning.is_loss(name)]
    losses = sum(any(_numeric(row[at : at + 1]) for at in columns) for row in rows[start:])
    return Layout(losses, sum(is_data[start:]), separator, start, unique_names(names))


def _headers(rows: list[list[str]]) -> Iterator[tuple[int, list[str]]]:
    """Each row of numbers that follows lines of names, with those lines, the nearest first."""
    above: list[list[str]] = []
    widths_of_data = set()
    for index, row in enumerate(rows):
        if row and (not _numeric(row) or row == ["", "0"]):  # pandas heads a Series with ",0"
            if len(row) not in widths_of_data:
                above.append([row[0].lstrip("#").strip(), *row[1:]])
        elif row and not row[0].startswith("#"):
            yield from ((index, names) for names in above[::-1] if row[1:] and _is_header(names))
            above.clear()
            if _numeric(row) == len(row):
                widths_of_data.add(len(row))


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells] if any(cells) else []


def _numeric(row: list[str]) -> int:
    return sum(_NUMBER.fullmatch(cell) is not None for cell in row)


def _is_header(names: list[str]) -> bool:
    is_named = (
        sum(map(bool, names)) > 1 or meaning.is_anonymous(names[-1]) or any(map(is_known, names))
    )
    return len(names) > 1 and is_named


def _is_data(row: list[str]) -> bool:
    named = sum(bool(_FIELD.search(cell)) and not cell[0].isdigit() for cell in row)
    return len(row) > 1 and _numeric(row) >= max(named, 1)
