"""JSON Lines, and JSON documents that hold lists of records or of numbers."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jiter
import polars as pl

from fastslope.logs._columns.names import is_context, is_known
from fastslope.logs._columns.table import MOST_EXAMINED, Columns, unique_names
from fastslope.logs._formats.text import Text
from fastslope.logs._log import LogError

Record = dict[str, Any]

_BATCH = 1 << 18
_AROUND = 4  # lines of other text, such as a title, that may stand before or after a document
_OPENING = re.compile(r"\{\s*$|\[\s*($|\{|\[\s*[-\d]|[-+.,\s\deENanulIfity]++\]?$)")
_RECORD_LINE = re.compile(r'^[ \t]*\{[ \t]*"', re.MULTILINE)


def parse(text: str) -> Any:
    return jiter.from_json(text.encode(), allow_inf_nan=True, cache_mode="keys")


def is_record(line: str) -> bool:
    try:
        return starts_record(line) and bool(parse(line.rstrip().removesuffix(",")))
    except ValueError:
        return False


def starts_record(line: str) -> bool:
    return _RECORD_LINE.match(line) is not None


def find_document(lines: Text, head: list[str]) -> str | None:
    """The one JSON document that a text consists of, as opposed to a record on each line."""
    for index, line in enumerate(head[: _AROUND + 1]):
        is_nested = len(head) <= 2 * _AROUND and re.search(r'":\s*(\[|\{.*\{)', line)
        if starts_record(line):
            others = any(map(starts_record, head[index + 1 :]))
            unclosed = len(head) > index + 1 and line.endswith((",", "[", "{"))
            if (others and not line.endswith(("[", "{"))) or not (is_nested or unclosed):
                return None
        elif not _OPENING.match(line):
            continue
        text, start = "\n".join(lines.batches()), 0
        for earlier in head[:index]:
            start = text.index(earlier, start) + len(earlier)
        start = text.index(line, start)
        closing = "}" if line[0] == "{" else "]"
        if line.endswith(closing):
            end = start + len(line)
        else:
            end = text.rfind(f"\n{closing}", start) + 2
            end = end if end > 1 else len(text)
        # Printed settings may open a log of another kind.
        rest = text[end : end + 4096].strip()
        return (
            None if rest.count("\n") >= _AROUND - 1 or "loss" in rest.lower() else text[start:end]
        )
    return None


def read_lines(text: Text, notes: list[str]) -> Columns:
    """One record a line. Other lines, such as a title, count as empty records."""
    skipped: set[int] = set()

    def parsed() -> Iterator[list[Record]]:
        line_number = 1
        for batch in text.batches():
            records = _whole_batch(batch) or [
                _record(line.strip(), number, skipped)
                for number, line in enumerate(batch.split("\n"), line_number)
            ]
            line_number += len(records)
            yield records

    table = replace(_records(parsed), format="JSON Lines", line_of=lambda row: row + 1)
    if skipped:
        notes.append(f"Skipped {len(skipped):,} lines that are not JSON, from line {min(skipped)}.")
    return table


def _whole_batch(batch: str) -> list[Record] | None:
    try:
        records = parse("[" + batch.replace("\n", ",") + "]")
    except ValueError:
        return None
    whole = len(records) == batch.count("\n") + 1 and set(map(type, records)) == {dict}
    return records if whole else None


def _record(line: str, number: int, skipped: set[int]) -> Record:
    if line.startswith("{"):
        try:
            return parse(line.removesuffix(","))
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise LogError(f"line {number:,} is not valid JSON: {cause}") from error
    if line:
        skipped.add(number)
    return {}


def read_document(text: str) -> list[Columns]:
    with contextlib.suppress(ValueError):
        return [_trainer_history(text)]
    try:
        return list(_tables(parse(text), ""))
    except ValueError as error:
        raise LogError(f"invalid or unfinished JSON: {error}") from error


def _trainer_history(text: str) -> Columns:
    """Reads a trainer_state.json in batches, which takes half the time and far less memory.

    Raises ValueError unless the text is laid out as the Trainer writes it.
    """
    opening = '\n  "log_history": ['
    start = text.index(opening) + len(opening)
    end = text.rindex("\n  ]", start)
    parse(text[:start] + text[end:])

    def parsed() -> Iterator[list[Record]]:
        first = start
        while first < end:
            cut = text.find(",\n    {", first + _BATCH, end)
            records = parse(f"[{text[first : end if cut < 0 else cut]}]")
            first = end if cut < 0 else cut + 1
            if set(map(type, records)) != {dict}:
                raise ValueError("log_history does not hold records")
            yield records

    return _records(parsed)


def _tables(node: Any, path: str) -> Iterator[Columns]:
    if isinstance(node, list):
        kinds = set(map(type, node))
        if kinds == {dict}:
            prefix = "" if path in ("", "log_history") else f"{path}/"
            yield _records(lambda: [node], prefix)
        elif kinds == {list} and len(set(map(len, node))) == 1:
            names = [f"{path}/" * bool(path) + name for name in unique_names([""] * len(node[0]))]
            yield _columns(dict(zip(names, zip(*node, strict=True), strict=True)))
        elif kinds and not kinds & {dict, list}:
            yield _columns({path or "value": node})
    elif isinstance(node, dict):
        if "step_interval" in node and isinstance(values := node.get("values"), dict):
            # Megatron's golden values list every step, with "nan" where none was recorded.
            kept = {step: value for step, value in values.items() if value != "nan"}
            note = 'Steps whose entry is the text "nan" count as not recorded.'
            table = _columns({"step": list(kept), path: list(kept.values())})
            yield replace(table, notes=(note,) * (len(kept) < len(values)))
            return
        by_length: dict[int, dict[str, list[Any]]] = {}
        for key, child in node.items():
            name = f"{path}/{key}" if path else key
            if isinstance(child, list) and child and not isinstance(child[0], dict | list):
                by_length.setdefault(len(child), {})[name] = child
            else:
                yield from _tables(child, name)
        yield from (_columns(columns) for columns in by_length.values())


def _columns(columns: Mapping[str, Sequence[Any]]) -> Columns:
    return Columns("JSON", list(columns), lambda name: _series(columns[name]))


def _records(source: Callable[[], Iterable[list[Record]]], prefix: str = "") -> Columns:
    """Keeps the columns that are likely to be asked for; the rest cost a second pass."""
    names, columns = _gathered(source(), lambda name: is_known(name) or is_context(name))

    def cells(name: str) -> pl.Series:
        key = name.removeprefix(prefix)
        if key not in columns:
            columns.update(
                _gathered(source(), lambda other: other == key or len(names) <= MOST_EXAMINED)[1]
            )
        return _series(columns[key])

    return Columns("JSON", [prefix + name for name in names], cells)


def _gathered(
    source: Iterable[list[Record]], wanted: Callable[[str], Any]
) -> tuple[list[str], dict[str, list[Any]]]:
    names: dict[str, None] = {}
    columns: dict[str, list[Any]] = {}
    nested: set[str] = set()
    rows = 0
    for records in source:
        keys = set().union(*records)
        for key in keys - names.keys() - nested:
            if isinstance(next(r[key] for r in records if key in r), dict):
                nested.add(key)
        if keys & nested:
            records = [dict(_flattened(record)) for record in records]
            keys = set().union(*records)
        if not keys <= names.keys():
            for name in dict.fromkeys(itertools.chain.from_iterable(records)):
                if name not in names and len(columns) < MOST_EXAMINED and wanted(name):
                    columns[name] = [None] * rows
                names[name] = None
        for name, values in columns.items():
            values.extend(map(dict.get, records, itertools.repeat(name)))
        rows += len(records)
    return list(names), columns


def _flattened(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _series(values: Sequence[Any]) -> pl.Series:
    kinds = set(map(type, values)) - {type(None)}
    if kinds <= {float, int}:
        return pl.Series(values, dtype=pl.Float64, strict=False)
    return pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)
