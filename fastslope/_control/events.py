"""What the controllers report."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from fastslope._stats.trend import Trend, saved_trend

_logger = logging.getLogger("fastslope")


@dataclass(frozen=True, slots=True)
class Event:
    """A decision about the run.

    Attributes:
        kind: "drop", "rollback" or "stop".
        step: How many losses had been seen, the deciding one included.
        lr: The learning rate of the next step.
        trend: The fit behind the decision.
        reason: The decision in words.
    """

    kind: Literal["drop", "rollback", "stop"]
    step: int
    lr: float
    trend: Trend
    reason: str

    def __str__(self) -> str:
        return f"step {self.step}: {self.kind}: {self.reason}"


def event_state(event: Event) -> dict[str, Any]:
    """Unlike `dataclasses.asdict`, this keeps what the trend needs to predict."""
    return {**asdict(event), "trend": saved_trend(event.trend)}


def saved_event(state: Mapping[str, Any]) -> Event:
    """The inverse of `event_state`, and of `dataclasses.asdict`."""
    return Event(**{**state, "trend": Trend(**state["trend"])})


def announce(event: Event) -> Event:
    """Sends the event to the "fastslope" logger, at level INFO, and returns it."""
    _logger.info("%s", event, extra={"event": event})
    return event
