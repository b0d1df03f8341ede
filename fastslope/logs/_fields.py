"""Free text with name:value or name=value fields.

Lines that differ only in their digits have their fields in the same places, so each such shape
is parsed once and the values are cut out of all its lines together.
"""

import itertools
import re
import string
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from fastslope.logs._names import is_counter, is_held_out, is_known, is_phase, loss_rank
from fastslope.logs._table import NUMBER, Table, batches, line_place, split_lines, unique_names

Span = tuple[int, int, int]  # a shape's first row, and the start and length of a value

_LONGEST_LINE = 1 << 16
_WORD = r"[^\W\d](?:\w|[/.@-](?=\w)){0,99}"
_TOKEN = re.compile(
    rf"(?<![\w.])(?P<word>{_WORD}(?:\([A-Za-z]{{1,20}}\))?)"
    r"(?:(?P<sign>['\"\]]? {0,20}[:=：][ \t]{0,40}|[ \t]{1,20}|(?=\[))"
    r"(?:(?:tensor|Tensor|tf\.Tensor|Array|array|np\.float\d\d)\()?[\['\"]? {0,9}"
    rf"(?P<value>(?>{NUMBER})(?:(?<![a-zA-Z])\w+)?)(?![\w]|:\d))?"
)
_HEADING = r"^[^\w\n]*(valid\w*|eval\w*|test(?:ing)?)(?: results| metrics| set)?[^\w\n]*$"
_HEADED_LOSS = re.compile(rf"{_HEADING}\n[^\w\n]*(?=loss\b)", re.IGNORECASE | re.MULTILINE)
_NOT_NAMES = {"info", "debug", "warning", "and", "with", "the", "at", "done", "finished"}

_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_DIGIT, _LETTER, _JOINER = 1, 2, 3
_KINDS = bytes(
    _DIGIT * (c in string.digits) + _LETTER * (c.isalpha() or c == "_") + _JOINER * (c in "/.@-")
    for c in map(chr, range(256))
)


def fields(line: str) -> Iterator[tuple[str, int, int]]:
    """The name, start and end of each value in a line.

    >>> [name for name, *_ in fields("iter 3: train loss: 0.5 | Val: loss=0.7")]
    ['iter', 'train loss', 'Val loss']
    """
    phase = ""
    before: list[str] = []
    end = 0
    for token in _TOKEN.finditer(line[:_LONGEST_LINE]):
        word = token["word"]
        if line[end : token.start()] != " " or line[end - 1 : end].isdigit():
            before = []
        end = token.end()
        signed = token["value"] and token["sign"].strip()
        spaced = token["value"] and is_known(word)
        tag = re.sub(r"^\w+\((\w+)\)$", r"\1", word)  # as in Epoch(val)
        phase = tag if is_phase(tag) else phase
        if signed or spaced:
            name = " ".join([*_qualifiers(before, word), word])
            # Validation lines often reuse the training lines' names.
            if is_held_out(phase) and not is_held_out(name) and not is_counter(name):
                name = f"{phase} {name}"
            if before and is_phase(before[-1]) and not is_counter(word):
                phase = ""  # "val loss: 1, lr: 2" qualifies one field, not the line
            yield name, *token.span("value")
            before = []
        elif word.lower() in _NOT_NAMES or token["value"] or line[: token.start()].endswith("="):
            before = []
        else:
            before = [*before[-1:], word]


def _qualifiers(before: list[str], word: str) -> list[str]:
    if is_counter(word):
        return [
            other for other in before[-1:] if other.lower() in ("global", "total", "max", "per")
        ]
    return before


def read_fields(text: str) -> Table:
    lines = split_lines(text)
    shapes = (shape for batch in batches(text) for shape in _digits_hidden(batch).split(b"\n"))
    seen: dict[bytes, int] = {}
    first_row = pl.Series(np.fromiter(map(seen.setdefault, shapes, itertools.count()), np.int64))
    examples = list(seen.values())
    if lines.gather(examples).str.contains(f"(?i){_HEADING}").any():
        # A bare loss under a line such as "Validation:" belongs to it. Lines keep their numbers.
        joined, found_any = _HEADED_LOSS.subn("\nvalidation ", text)
        if found_any:
            return read_fields(joined)
    kinds: dict[str, dict[Any, list[Span]]] = {}
    for row, line in zip(examples, lines.gather(examples), strict=True):
        found = list(fields(line))
        names = unique_names([name for name, *_ in found])
        counters = frozenset(name.lower() for name in names if is_counter(name))
        for name, (_, start, end) in zip(names, found, strict=True):
            signed = not line[:start].rstrip()[-1].isalnum()
            kind = None if loss_rank(name) is None else (counters, signed)
            kinds.setdefault(name, {}).setdefault(kind, []).append((row, start, end - start))
    spans = _kept_apart(kinds, np.bincount(first_row))

    def cells(name: str) -> pl.Series:
        rows, starts, lengths = map(list, zip(*spans[name], strict=True))
        start, length = (
            first_row.replace_strict(rows, new, default=None) for new in (starts, lengths)
        )
        return pl.select(pl.lit(lines).str.slice(start, length)).to_series()

    return Table(list(spans), cells, line_place(1))


def _kept_apart(
    kinds: dict[str, dict[Any, list[Span]]], repeats: np.ndarray
) -> dict[str, list[Span]]:
    """A loss on another kind of line, such as an epoch's summary, is another series."""

    def count(spans: list[Span]) -> int:
        return sum(repeats[row] for row, *_ in spans)

    named = {}
    for name, by_kind in kinds.items():
        named[name], *others = sorted(by_kind.values(), key=count, reverse=True)
        for spans in others:
            is_minor = count(named[name]) >= 2 * count(spans)
            named[f"{'other ' * int(is_minor)}{name} (from line {spans[0][0] + 1})"] = spans
    return named


def _digits_hidden(text: str) -> bytes:
    """Turns each digit into 0, but for those in names such as loss2 or top-5."""
    data = bytearray(f"  {text} ".encode())
    hidden = data.translate(_ZEROS)
    kind = np.frombuffer(data.translate(_KINDS), np.uint8)
    starts = np.flatnonzero((kind[1:] == _DIGIT) & (kind[:-1] > _DIGIT)) + 1
    kept = starts[(kind[starts - 1] == _LETTER) | (kind[starts - 2] == _LETTER)]
    for _ in range(3):  # longer runs are identifiers, which would each make a shape
        np.asarray(hidden)[kept] = np.asarray(data)[kept]
        kept = kept[kind[kept + 1] == _DIGIT] + 1
    return bytes(hidden[2:-1])
