"""One series of losses read from a log."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastslope._core import inputs

EVENTS = "TensorBoard events"
_LISTED = 40


class LogError(ValueError):
    """A log that cannot be read for certain. The message gives the cause."""


class NoSeries(LogError):
    """A file with no sign of the series, which in a folder is passed over."""


@dataclass(frozen=True, eq=False)
class Log:
    """`losses` holds every entry of the series in file order, NaN and infinities included.

    `steps` is the log's own counter, named `step_column`; if that is None it counts entries
    from 1. `restarts` holds the index of each entry at which the log's counter went back.
    `bad_gradients` says where the gradient's norm is not finite, if the log has one.
    """

    losses: np.ndarray = field(repr=False)
    steps: np.ndarray = field(repr=False)
    restarts: tuple[int, ...] = ()
    column: str = "loss"
    step_column: str | None = None
    format: str = "sequence"
    notes: tuple[str, ...] = ()
    bad_gradients: np.ndarray | None = field(default=None, repr=False)


def as_log(source: Any) -> Log:
    """A `Log` as it is, or one made from a sequence or array of losses."""
    if isinstance(source, Log):
        return source
    array, device = inputs.floats("source", source)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"source must be one series of losses, got shape {array.shape}")
    return Log(np.array(device.to_host(array), np.float64), np.arange(1.0, array.size + 1))


def missing_extra(error: ModuleNotFoundError) -> ImportError:
    return ImportError(
        f"{error.name} is missing: add the extra fastslope[cli], "
        'with pip install ".[cli]" in the checkout'
    )


def quoted(text: str, limit: int = 120) -> str:
    """A log's text, fit for a message."""
    return f"'{printable(text[:limit])}{'...' * (len(text) > limit)}'"


def listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(quoted, names[:_LISTED])) + more if names else "none"


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
