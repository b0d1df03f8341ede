"""The divergence detector, with what Autopilot needs beyond its public interface."""

from typing import Any

from fastslope._control.divergence import DivergenceDetector


class Watch(DivergenceDetector):
    _kind = "DivergenceDetector"

    @classmethod
    def from_state(cls, state: Any) -> "Watch":
        watch = cls(window=state["window"])
        watch.load_state_dict(state)
        return watch

    def headroom(self) -> tuple[int, float]:
        """How many of the next losses can go to `take_calm`, and how high they may be."""
        return 0 if self._rise or self._plain is not None else self._left - 1, self._bar

    def take_calm(self, losses: list[float]) -> None:
        self._calm += losses
        self._left -= len(losses)

    def rise_length(self) -> int:
        return len(self._rise)

    def forget_rise(self) -> None:
        """Keeps the bar, as the run has been put back to before the rise."""
        self._rise, self._lasting = [], False
        if self._plain is not None:
            self._plain.reset()
