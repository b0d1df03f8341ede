"""Tells a log's format from its content, since names of files say little."""

import io
import re

import numpy as np
import polars as pl

from fastslope.logs import _delimited, _events, _fields, _json
from fastslope.logs._log import LogError, quoted
from fastslope.logs._names import loss_rank
from fastslope.logs._table import Table, entry_place, unique_names
from fastslope.logs._tail import is_cut_short

_HEAD_LINES = 400
_HEAD_CHARACTERS = 1 << 20
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def read_tables(data: bytes, growing: bool, notes: list[str]) -> tuple[str, list[Table]]:
    """The name of the format, and the tables in the file."""
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return "NumPy array", [_read_array(data)]
    if _events.is_event_file(data):
        return "TensorBoard events", _events.read_events(data, notes)
    if b"\0" in data[:4096]:
        raise LogError(
            "the file is neither UTF-8 text, a .npy array nor a TensorBoard event file; "
            "unpack it, or save it as UTF-8"
        )
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()
    head = text[:_HEAD_CHARACTERS].split("\n", _HEAD_LINES)[:_HEAD_LINES]
    filled = [line.strip() for line in head if line.strip()]
    if not filled:
        raise LogError("the log is empty")
    if document := _json.find_document(text, filled):
        return "JSON", _json.read_document(document, notes)
    records = [line for line in filled if _json.starts_record(line)]
    whole_records = sum(map(_json.is_valid, records))
    is_json = whole_records > 0 and any("loss" in line.lower() for line in records)
    is_json |= 2 * whole_records >= len(filled)
    text = _without_unfinished_line(text, is_json, growing, notes)
    if is_json:
        return "JSON Lines", [_json.read_lines(text, notes)]
    return _read_text(text, notes)


def _read_text(text: str, notes: list[str]) -> tuple[str, list[Table]]:
    if "\x1b" in text:
        text = _TERMINAL_CODES.sub("", text)
    if "\b" in text:  # progress bars rub out a line and write the next
        text = re.sub("\b+", "\n", text)
    head = text[:_HEAD_CHARACTERS].split("\n", _HEAD_LINES)[:_HEAD_LINES]
    layout = _delimited.find_layout(head)
    with_loss = sum(
        any(loss_rank(name) is not None for name, *_ in _fields.fields(line)) for line in head
    )
    if layout and (layout.rows > with_loss or _has_loss(layout.names or [])):
        table = _delimited.read_rows(text, layout, notes) if _prevails(layout, head) else None
        if table:
            return layout.format, [table]
    return "text", [_fields.read_fields(text)]


def _has_loss(names: list[str]) -> bool:
    return len(names) > 1 and any(loss_rank(name) is not None for name in names)


def _prevails(layout: _delimited.Layout, head: list[str]) -> bool:
    """A few numbers among much prose, as in printed settings, are not the log's series."""
    return _has_loss(layout.names or []) or 4 * layout.rows >= sum(map(bool, head))


def _without_unfinished_line(text: str, is_json: bool, growing: bool, notes: list[str]) -> str:
    cut = text.rfind("\n") + 1
    last = text[cut:]
    if not last.strip():
        return text
    if is_json:
        unfinished = not _json.is_valid(last)
    else:
        unfinished = growing or is_cut_short(text[max(0, cut - 200_000) : cut], last)
    if unfinished:
        notes.append(f"Ignored a half-written last line: {quoted(last, 40)}.")
    return text[:cut] if unfinished else text


def _read_array(data: bytes) -> Table:
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # a damaged header surfaces as many types
        raise LogError(f"cannot read the .npy array: {quoted(str(error))}") from error
    if array.dtype.names:
        columns = {name: array[name] for name in array.dtype.names if array[name].ndim == 1}
    else:
        array = np.atleast_1d(array.squeeze())
        if array.ndim > 2 or (array.ndim == 2 and array.shape[1] > min(len(array), 1000)):
            raise LogError(f"the array has shape {array.shape}; save one row for each step")
        rows = array.T if array.ndim == 2 else [array]
        columns = dict(zip(unique_names([""] * len(rows)), rows, strict=True))
    numeric = {name: column for name, column in columns.items() if column.dtype.kind in "fiu"}
    if not numeric:
        raise LogError(f"the array holds {quoted(str(array.dtype))}, not real numbers")
    return Table(list(numeric), lambda name: pl.Series(numeric[name].astype(float)), entry_place)
