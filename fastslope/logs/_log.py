"""One series of losses read from a log."""

from dataclasses import dataclass, field

import numpy as np


class LogError(ValueError):
    """A log that cannot be read for certain. The message gives the cause."""


@dataclass(frozen=True, eq=False)
class Log:
    """`losses` holds every entry of the series in file order, NaN and infinities included.

    `steps` is the log's own counter, named `step_column`; if that is None it counts entries
    from 1. `restarts` holds the index of each entry at which the log's counter went back.
    """

    losses: np.ndarray = field(repr=False)
    steps: np.ndarray = field(repr=False)
    restarts: tuple[int, ...] = ()
    column: str = "loss"
    step_column: str | None = None
    format: str = "sequence"
    notes: tuple[str, ...] = ()


def quoted(text: str, limit: int = 120) -> str:
    """A log's text, fit for a message."""
    return f"'{printable(text[:limit])}{'...' * (len(text) > limit)}'"


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
