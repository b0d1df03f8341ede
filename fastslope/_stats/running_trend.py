"""The trend of a stream."""

from typing import Any, ClassVar, Self

import numpy as np

from fastslope._compile.bound import declined
from fastslope._core import checks
from fastslope._core.atomic import uninterrupted
from fastslope._core.checks import HOST_SCALARS
from fastslope._core.devices import CPU, Array
from fastslope._core.inputs import scalar
from fastslope._core.state import same
from fastslope._stats import trend
from fastslope._stats.positions import ZERO, Origin, check_finite, position, positions
from fastslope._stats.store import origin_of
from fastslope._stats.stream import Stream
from fastslope._stats.trend import ALL_FIELDS, Trend, from_tables, trend_of

FIELDS = {
    "slope": trend.SLOPE,
    "stderr": trend.STDERR,
    "p_decreasing": trend.P_DECREASING,
    "p_increasing": trend.P_INCREASING,
}


def _field(name: str) -> Any:
    field = FIELDS[name]

    def value(self: "RunningTrend") -> Any:
        if read := self._read or self._bind_read():
            return read(field)
        with self._device.active():
            return self._store.trends()[1][field - trend.SLOPE].reshape(self._shape)

    return property(value, doc=f"`trend().{name}`, without building a `Trend`.")


class RunningTrend(Stream):
    """Fits a line to values as they arrive: to all so far, or to the last `window`.

    Args:
        window: From 3 to 1e8, or None for the whole stream.
        quantile_discard: The share of the largest values to leave out. Ties at the cut-off stay.
        correlated: Has `stderr` and the probabilities allow for noise that is smoothed. It needs
            a window, and each read takes a pass over that.
        series: Follows this many streams at once.
        device: "cpu", "cuda" or "cuda:N".

    >>> running = RunningTrend(window=3)
    >>> running.extend([1e17, 1, 2, 3])
    >>> running.trend().slope
    1.0
    """

    __slots__ = ("_discard", "_push_at")
    _saved: ClassVar = {
        **Stream._saved,
        "quantile_discard": same("_discard"),
        "correlated": same("correlated"),
    }

    def __init__(
        self,
        window: int | None = None,
        *,
        quantile_discard: float = 0.0,
        correlated: bool = False,
        series: int | None = None,
        device: Any = "cpu",
    ) -> None:
        self._discard = checks.real("quantile_discard", quantile_discard, 0, 1, "[)")
        correlated = checks.flag("correlated", correlated)
        if correlated and window is None:
            raise ValueError("correlated needs a window, whose values it goes over at each read")
        trimming = {"quantile": 1 - self._discard, "ranked": self._discard > 0}
        super().__init__(window, 3, series, device, correlated=correlated, **trimming)
        self._push_at: Any = declined

    def push(self, y: Any, x: Any = None) -> None:
        """Takes one value, or one for each series. Give every value a position `x`, or none."""
        push = self._push
        if type(y) is not float and type(y) not in HOST_SCALARS and push is not declined:
            y = scalar("y", y, CPU)
        if x is None:
            if not push(y):
                return
        elif type(x) in HOST_SCALARS and self._store.origin is ZERO and not self._push_at(y, x):
            return
        self._push_otherwise(y, x)

    def _push_otherwise(self, y: Any, x: Any) -> None:
        value, origin = self._one_step(y), None
        if x is not None:
            x, origin = position(x, self._store.origin)
            if self._direct and self._push_at is declined:
                self._push_at = self._store.bound("push_at")
            if origin is self._store.origin and not self._push_at(value, x):
                return
        with self._device.active(y):
            self._count_from(origin)
            self._store.push(value, x)

    def extend(self, ys: Any, x: Any = None) -> None:
        """Pushes each item of `ys`, whose shape is (steps,) or, with series, (steps, series)."""
        values, origin = self._many_steps(ys), None
        with self._device.active(ys):
            if x is not None:
                x, origin = self._positions(x, values.shape[1])
            if values.size:
                self._count_from(origin)
                self._store.extend(values, x)

    def trend(self) -> Trend:
        """The current fit, which is what `fit` gives for the same values."""
        store = self._store
        if read := self._read or self._bind_read():
            read(ALL_FIELDS)
            values = store.last_trend
            return trend_of(values(), store.origin or ZERO)
        with self._device.active():
            return trend_of(from_tables(store.trends(), self._shape), store.origin or ZERO)

    slope, stderr, p_decreasing, p_increasing = map(_field, FIELDS)

    @property
    def quantile_discard(self) -> float:
        return self._discard

    @property
    def correlated(self) -> bool:
        return self._store.design.correlated

    def merge(self, later: "RunningTrend") -> Self:
        """Continues this stream with the values that `later` has seen, and returns itself."""
        if not isinstance(later, RunningTrend):
            raise TypeError(f"later must be a RunningTrend, got {type(later).__name__}")
        design = self._store.design
        if not (design.totals and later._store.design.totals):
            raise ValueError("merge needs two pieces with no window and no quantile_discard")
        if (later.series, later.device) != (self.series, self.device):
            raise ValueError(f"later must have the same series and device: {later} after {self}")
        ours, theirs = self._state(), later._state()
        if ours["count"] and theirs["count"]:
            _require_alike(origin_of(ours), origin_of(theirs))
            theirs |= CPU.backend("_stats.streams").joined(design, ours, theirs)
        if theirs["count"]:
            uninterrupted(self._prepare(theirs))()
        return self

    def _positions(self, x: Any, steps: int) -> tuple[Array, Origin]:
        array, device, origin = positions(x, self._store.origin)
        if device not in (CPU, self._device):
            raise ValueError(f"x is on {device}, but this object is on {self._device}")
        if array.shape != (steps,):
            raise ValueError(f"x must have shape ({steps},), one for each step, got {array.shape}")
        if device is not CPU:  # worth a wait, as a bad one would spoil every later fit
            check_finite(array)
        return self._device.xp.asarray(array, np.float64), origin

    def _count_from(self, origin: Origin | None) -> None:
        """An empty stream takes on the kind of positions that it is first given."""
        store = self._store
        if origin != store.origin:
            if store.count():
                _require_alike(store.origin, origin)
            store.clear(origin)

    def _make_room(self) -> None:
        """For a compiled push."""
        self._count_from(None)
        self._store.make_room()

    def _make_room_at(self) -> None:
        """For a compiled push with a position, which among dates is in seconds since 1970."""
        self._count_from(self._store.origin or ZERO)
        self._store.make_room()


def _require_alike(earlier: Origin | None, later: Origin | None) -> None:
    old, new = (origin.kind if origin else "no positions" for origin in (earlier, later))
    if old != new:
        raise ValueError(
            f"x must be of one kind until a reset: earlier values had {old}, and these have {new}"
        )
