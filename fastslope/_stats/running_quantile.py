"""An exact quantile of a stream."""

from typing import Any, ClassVar

from fastslope._compile.bound import declined
from fastslope._core import checks
from fastslope._core.checks import HOST_SCALARS
from fastslope._core.devices import CPU
from fastslope._core.inputs import scalar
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
    _saved: ClassVar = {"q": same("q"), **Stream._saved}

    def __init__(
        self, q: float, window: int | None = None, *, series: int | None = None, device: Any = "cpu"
    ) -> None:
        q = checks.real("q", q, 0, 1)
        super().__init__(window, 1, series, device, quantile=q, ranked=True, fitted=False)

    def push(self, y: Any) -> None:
        """Takes one value, or one for each series."""
        push = self._push
        if type(y) is not float and type(y) not in HOST_SCALARS and push is not declined:
            y = scalar("y", y, CPU)
        if push(y):
            value = self._one_step(y)
            with self._device.active(y):
                self._store.push(value, None)

    def extend(self, ys: Any) -> None:
        """Pushes each item of `ys`, whose shape is (steps,) or, with series, (steps, series)."""
        values = self._many_steps(ys)
        if values.size:
            with self._device.active(ys):
                self._store.extend(values, None)

    @property
    def q(self) -> float:
        return self._store.design.quantile

    @property
    def value(self) -> Any:
        """The quantile, or NaN while there is no finite value."""
        if read := self._read or self._bind_read():
            return read(0)
        with self._device.active():
            return shaped(self._store.cutoffs(), self._shape)

    def _make_room(self) -> None:
        """For a compiled push."""
        self._store.make_room()
