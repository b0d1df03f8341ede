"""The trend of a stream."""

from typing import Any, ClassVar, Self

from fastslope._core import checks
from fastslope._core.state import same
from fastslope._stats.cpu.streams import joined
from fastslope._stats.stream import Stream
from fastslope._stats.trend import Trend, from_tables, trend_of


class RunningTrend(Stream):
    """Fits a line to values as they arrive: to all so far, or to the last `window`.

    Args:
        window: From 3 to 1e8, or None for the whole stream.
        quantile_discard: The share of the largest values to leave out. Ties at the cut-off stay.
        series: Follows this many streams at once.
        device: "cpu", "cuda" or "cuda:N".

    >>> running = RunningTrend(window=3)
    >>> running.extend([1e17, 1, 2, 3])
    >>> running.trend().slope
    1.0
    """

    __slots__ = ("_discard",)
    _saved: ClassVar = {**Stream._saved, "quantile_discard": same("_discard")}

    def __init__(
        self,
        window: int | None = None,
        *,
        quantile_discard: float = 0.0,
        series: int | None = None,
        device: Any = "cpu",
    ) -> None:
        self._discard = checks.real("quantile_discard", quantile_discard, 0, 1, "[)")
        super().__init__(window, 3, series, device, 1 - self._discard)

    @property
    def quantile_discard(self) -> float:
        return self._discard

    @property
    def _keeps_values(self) -> bool:
        return self._window is not None or self._discard > 0

    def trend(self) -> Trend:
        """The current fit, which is what `fit` gives for the same values."""
        with self._device.active():
            return trend_of(from_tables(self._store.trends(), self._shape))

    def merge(self, later: "RunningTrend") -> Self:
        """Continues this stream with the values that `later` has seen, and returns itself."""
        if not isinstance(later, RunningTrend):
            raise TypeError(f"later must be a RunningTrend, got {type(later).__name__}")
        if self._keeps_values or later._keeps_values:
            raise ValueError("merge needs two pieces with no window and no quantile_discard")
        if (later.series, later.device) != (self.series, self.device):
            raise ValueError(f"later must have the same series and device: {later} after {self}")
        self._adopt(joined(self._state(), later._state()))
        return self
