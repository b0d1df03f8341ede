"""A file as lines of text, read a batch at a time so that a large one is never held whole."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from fastslope.logs._log import LogError

_SAMPLE = 400  # lines
_BATCH = 1 << 18  # bytes that stay in the processor's cache
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_WRAPPED = re.compile(
    r"(?:(?:tf\.)?[Tt]ensor|[Aa]rray|np\.float\d\d)\((\[)?([-+.\w]+)(?(1)\])"
    r"(?:,(?:[^()\n]|\([^()\n]{0,9}\)){0,99})?\)"
)


class Text:
    """`head` and `tail` are the first and last whole lines, and `last` is what follows them."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self.keeps_last = True
        lines = self._sample(0, 4 * _BATCH)
        self.head = lines[: min(_SAMPLE, max(len(lines) - 1, size > 4 * _BATCH))]
        if size > 4 * _BATCH:
            file.seek(size - _BATCH)
            line_break = re.search(rb"[\r\n]|\Z", file.read(_BATCH))
            lines = self._sample(size - _BATCH + (line_break.start() if line_break else 0), _BATCH)
        self.tail, self.last = lines[_SAMPLE * (size <= 4 * _BATCH) : -1], lines[-1]
        self.tail = self.tail[-_SAMPLE:]

    def batches(self) -> Iterator[str]:
        """Whole lines, with no line break after a batch's last."""
        pending: list[str] = []
        for piece in self._decoded(0, self._size):
            lines, found, rest = piece.rpartition("\n")
            if found:
                yield _plain("".join([*pending, lines]))
                pending = []
            pending.append(rest)
        if self.keeps_last and any(pending):
            yield _plain("".join(pending))

    def _sample(self, start: int, size: int) -> list[str]:
        return _plain("".join(self._decoded(start, min(start + size, self._size)))).split("\n")

    def _decoded(self, start: int, end: int) -> Iterator[str]:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), True)
        for at in range(start, end, _BATCH):
            self._file.seek(at)
            try:
                piece = decoder.decode(self._file.read(min(_BATCH, end - at)))
            except UnicodeDecodeError as error:
                raise LogError(
                    f"the file is not UTF-8 text (near byte {at + error.start:,}), a .npy array "
                    "or a TensorBoard event file; unpack it, or save it as UTF-8"
                ) from error
            # Progress bars rub out a line and write the next.
            yield re.sub("\b+", "\n", piece) if "\b" in piece else piece
        yield "\n" * (decoder.getstate()[1] & 1)  # a carriage return that was held back


def _plain(text: str) -> str:
    """Without colours, the NUL bytes that a crash leaves, and the tensor(...) around a number."""
    if "\x1b" in text:
        text = _TERMINAL_CODES.sub("", text)
    if "(" in text and any(sign in text for sign in ("ensor(", "rray(", "np.float")):
        text = _WRAPPED.sub(r"\2", text)
    return text.replace("\0", "")
