"""An exact quantile of a stream."""

from typing import Any, ClassVar

from fastslope._core import checks
from fastslope._core.state import same
from fastslope._stats.rows import shaped
from fastslope._stats.stream import Stream


class RunningQuantile(Stream):
    """The element at index floor((n - 1)q + 0.5) of the n finite values, in ascending order.

    Args:
        q: From 0, the smallest, to 1, the largest.
        window: From 1 to 1e8, or None to keep the whole stream.
        series: Follows this many streams at once.
        device: "cpu", "cuda" or "cuda:N".

    >>> median = RunningQuantile(0.5, window=3)
    >>> median.extend([9, 1, 5, 2])
    >>> median.value
    2.0
    """

    __slots__ = ()
    _saved: ClassVar = {"q": same("_quantile"), **Stream._saved}

    def __init__(
        self, q: float, window: int | None = None, *, series: int | None = None, device: Any = "cpu"
    ) -> None:
        super().__init__(window, 1, series, device, checks.real("q", q, 0, 1))

    @property
    def q(self) -> float:
        return self._quantile

    @property
    def value(self) -> Any:
        """The quantile, or NaN while there is no finite value."""
        with self._device.active():
            return shaped(self._store.cutoffs(), self._shape)
