"""Lines that differ only in their digits have one shape, so each shape need be parsed only once."""

import collections
import itertools
import string

import numpy as np
import polars as pl

from fastslope.logs._formats.text import Text

_LONGEST_VALUE = 64
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_SPACE, _DIGIT, _LETTER, _JOINER = 1, 2, 3, 4
_CLASSES = bytes(
    _SPACE * (c == " ")
    + _DIGIT * (c in string.digits)
    + _LETTER * (c in string.ascii_letters + "_")
    + _JOINER * (c in "/@-")
    for c in map(chr, range(256))
)
_MARGIN = b"\n\n\n"  # lets each byte look back


class Shapes:
    """`shapes` lists them as they first appear, and `of_line` is each line's index among them."""

    def __init__(self, text: Text) -> None:
        index: dict[bytes, int] = collections.defaultdict(itertools.count().__next__)
        self._batches: list[tuple[bytes, np.ndarray]] = []
        found = []
        for batch in text.batches():
            data = _MARGIN + batch.encode() + b"\n" * _LONGEST_VALUE
            hidden = _digits_hidden(data)
            lines = hidden.tobytes().translate(None, b"\0")[len(_MARGIN) : -_LONGEST_VALUE]
            found.append(np.fromiter(map(index.__getitem__, lines.split(b"\n")), np.int32))
            self._batches.append((data, np.packbits(hidden)))
        self.shapes = [shape.decode() for shape in index]
        self.of_line = np.concatenate([np.empty(0, np.int32), *found])
        self._firsts = np.cumsum([0, *map(len, found)])
        sizes = np.array([len(shape) + 1 for shape in index], np.int64)
        self._offsets = np.r_[0, np.cumsum(sizes[self.of_line])]

    def cut(self, lines: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> pl.Series:
        """The text of each of the ascending `lines` that lies at those bytes of its shape."""
        pieces = [pl.Series(dtype=pl.String)]
        bounds = np.searchsorted(lines, self._firsts)
        for batch in np.flatnonzero(np.diff(bounds)):
            data, shown = self._batches[batch]
            part = slice(bounds[batch], bounds[batch + 1])
            places = np.flatnonzero(np.unpackbits(shown).view(bool))[len(_MARGIN) :]
            offsets = self._offsets[lines[part]] - self._offsets[self._firsts[batch]]
            first = places[offsets + starts[part]]
            lengths = places[offsets + ends[part]] - first
            width = min(max(lengths.max(), 1), _LONGEST_VALUE)
            windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(data, "u1"), width)
            values = windows[first] * (np.arange(width) < lengths[:, None])
            values[lengths > width] = ord("#")  # no number, where a part of one would pass for it
            pieces.append(pl.Series(values.view(f"S{width}").ravel()).cast(pl.String))
        return pl.concat(pieces)


def _digits_hidden(data: bytes) -> np.ndarray:
    """Each run of digits as one 0 and each run of spaces as two at most, with NUL for the rest.

    The digits in names such as loss2 or top-5 stay.
    """
    kind = np.frombuffer(data.translate(_CLASSES), np.uint8)
    is_digit, is_space = kind == _DIGIT, kind == _SPACE
    hidden = np.frombuffer(bytearray(data.translate(_ZEROS)), np.uint8)
    hidden[2:] *= ~(is_digit[2:] & is_digit[1:-1] | is_space[2:] & is_space[1:-1] & is_space[:-2])
    starts = np.flatnonzero(is_digit[1:] & (kind[:-1] > _DIGIT)) + 1
    is_joined = (kind[starts - 2] == _LETTER) & ~is_digit[starts - 3]  # but not as in 1e-05
    kept = starts[(kind[starts - 1] == _LETTER) | is_joined]
    for _ in range(3):  # longer runs are identifiers, which would each make a shape
        hidden[kept] = np.frombuffer(data, np.uint8)[kept]
        kept = kept[is_digit[kept + 1]] + 1
    return hidden
