"""Tells a log's format from its content, since names of files say little."""

from typing import BinaryIO

import numpy as np

from fastslope.logs._columns.names import is_loss
from fastslope.logs._columns.table import Columns
from fastslope.logs._formats import array, console, delimited, events, json
from fastslope.logs._formats.fields import fields
from fastslope.logs._formats.tail import is_cut_short
from fastslope.logs._formats.text import Text
from fastslope.logs._log import NoSeries, quoted

_FEW = 2  # lines that hold a loss, as a title or a summary may


def read_tables(file: BinaryIO, size: int, growing: bool, notes: list[str]) -> list[Columns]:
    """The tables in a file's first `size` bytes. They read from it for as long as they are used."""
    opening = file.read(12)
    file.seek(0)
    if opening.startswith(np.lib.format.MAGIC_PREFIX):
        return [array.read(file)]
    if events.is_event_file(opening):
        return events.read(file.read(size), notes)
    text = Text(file, size)
    lines = [line.strip() for line in (*text.head, *text.tail, text.last) if line.strip()]
    if not lines:
        raise NoSeries("the log is empty")
    if document := json.find_document(text, lines):
        return json.read_document(document)

    records = [line for line in lines if json.is_record(line)]
    others = [line for line in lines if not json.starts_record(line)]
    # Printed settings look like anything, so the format is that of the lines which hold a loss.
    printed = sum(any(is_loss(it.name) for it in fields(line)) for line in others)
    with_loss = sum("loss" in record.lower() for record in records)
    is_json = with_loss > printed / 2 or (printed <= _FEW and 2 * len(records) >= len(lines))
    if text.last.strip():
        cut = not json.is_record(text.last) if is_json else growing or is_cut_short(text)
        if cut:
            text.keeps_last = False
            notes.append(f"Ignored a half-written last line: {quoted(text.last, 40)}.")
    if is_json:
        return [json.read_lines(text, notes)]
    layout = delimited.find_layout(text)
    if layout and printed <= max(layout.losses, _FEW):
        return [delimited.read(text, layout)]
    return console.read(text)
