"""Tells a half-written last line from a whole one that only lacks its line break."""

import re

from fastslope.logs._columns.table import NONFINITE
from fastslope.logs._formats.text import Text

_LONGEST = 1 << 16
_TOKEN = re.compile(r"[\w.+-]+")
_ENDING = re.compile(
    r"(?<![\w.+-])[-+]?(?P<point>\d*\.)?(?P<digits>\d+)(?P<exponent>[eE][-+]?\d+|)\s*$"
)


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
    endings = [ending for line in alike[-50:] if (ending := _ENDING.search(line[-40:]))]
    if re.search(rf"\b{NONFINITE}$", last) or 2 * len(endings) <= len(alike[-50:]):
        return False
    ours = _ENDING.search(last[-40:])
    if not ours or len(ours["exponent"]) < min(len(it["exponent"]) for it in endings):
        return True
    widths = [len(it["digits"]) for it in endings if bool(it["point"]) == bool(ours["point"])]
    if len(widths) < len(endings) or ours["exponent"]:
        return not widths and not ours["point"]
    # Shortest round-trip printing varies the width by chance; a fixed format does not.
    is_fixed = not ours["point"] or (len(widths) >= 5 and min(widths) == max(widths))
    return len(ours["digits"]) < (min(widths) if is_fixed else int(0.8 * min(widths)))


def _shape(line: str) -> str:
    return " ".join(_TOKEN.sub("w", line).split())
