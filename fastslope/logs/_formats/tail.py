"""Tells a half-written last line from a whole one that only lacks its line break."""

import re

from fastslope.logs._columns.table import NONFINITE
from fastslope.logs._formats.text import Text

_LONGEST = 1 << 16
_TOKEN = re.compile(r"[\w.+-]+")


def is_cut_short(text: Text) -> bool:
    """Compares the last line with recent ones: their punctuation, then their final number."""
    last = text.last
    recent = [line for line in (text.head[1:] + text.tail)[-200:] if line.strip()]
    if len(last) > _LONGEST or not recent:
        return False
    shape = _shape(last)
    shapes = [_shape(line) for line in recent]
    alike = [line for line, other in zip(recent, shapes, strict=True) if other == shape]
    if not alike:
        return any(other.startswith(shape) for other in shapes)
    if re.search(rf"\b{NONFINITE}$", last):
        return False
    endings = [ending for line in alike[-50:] if (ending := _ending(line))]
    return 2 * len(endings) > len(alike[-50:]) and _is_shorter(_ending(last), endings)


def _shape(line: str) -> str:
    return " ".join(_TOKEN.sub("w", line).split())


def _ending(line: str) -> tuple[int, int] | None:
    """The digits after the point, and the exponent's length, of the number that ends a line."""
    token = re.search(r"[\w.+-]*$", line.rstrip()[-40:])
    number = token and re.fullmatch(r"[-+]?(\d*\.)?(\d+)([eE][-+]?\d+)?", token[0])
    if not number:
        return None
    return (len(number[2]) if number[1] else -len(number[2])), len(number[3] or "")


def _is_shorter(ours: tuple[int, int] | None, others: list[tuple[int, int]]) -> bool:
    if ours is None:
        return True
    digits, exponent = ours
    if exponent < min(length for _, length in others):
        return True
    widths = [width for width, _ in others]
    if max(widths) < 0:  # whole numbers, whose widths are negative
        return 0 > digits > max(widths)
    if exponent or min(widths) < 0:
        return False
    # Shortest round-trip printing varies the width by chance; a fixed format does not.
    fixed = len(widths) >= 5 and min(widths) == max(widths)
    return digits < (min(widths) if fixed else max(1, int(0.8 * min(widths))))
