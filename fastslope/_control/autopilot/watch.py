"""The divergence detector, with what Autopilot needs beyond its public interface."""

from typing import ClassVar

from fastslope._control.divergence import DivergenceDetector


class Watch(DivergenceDetector):
    __slots__ = ()
    # A pilot takes on the options of the state that it loads.
    _saved: ClassVar = {n: f for n, f in DivergenceDetector._saved.items() if n != "window"}

    @property
    def rise(self) -> list[float]:
        """The latest losses, if they are over the threshold."""
        return self._rise

    def headroom(self) -> tuple[int, float]:
        """How many of the next losses can go to `take_calm`, and how high they may be."""
        busy = self._rise or self._plain is not None
        return 0 if busy else self._until_update - 1, self._threshold

    def take_calm(self, losses: list[float]) -> None:
        self._calm += losses
        self._until_update -= len(losses)

    def align(self, block: int) -> None:
        """Moves the threshold's next update to the end of a block, where there is work anyway."""
        if self._count >= 4 * self._window and self._window // 2 % block == 0:
            delay = -self._until_update % block
            self._until_update, self._count = self._until_update + delay, self._count + delay

    def begin(self, start: float) -> None:
        """Forgets all losses. A rise is measured against the fall from that level."""
        self.reset()
        self._highest = start

    def allow(self, loss: float) -> None:
        if loss > self._threshold:
            self.begin(self._highest)

    def forget_rise(self) -> None:
        """Keeps the threshold, as the run has been put back to before the rise."""
        self._rise, self._lasting = [], False
        if self._plain is not None:
            self._plain.reset()
