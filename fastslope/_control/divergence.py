"""Tells a lasting rise of the loss from noise, and from a spike that passes."""

import math
import sys
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fastslope._control.levels import floats, level_and_spread, median
from fastslope._core import checks, inputs
from fastslope._core.state import Commit, State, Stateful, same, together, value
from fastslope._stats.running_trend import RunningTrend

_LARGEST = sys.float_info.max
_FEWEST = 8  # losses from which a level is first measured
_IN_A_ROW = 3  # losses under the threshold that end a rise
_MAX_WINDOW = 10_000


class DivergenceDetector(Stateful):
    """`step(loss)` is true when the loss is not finite, or has gone up and stayed up.

    The threshold is `spreads` times the 10-to-90% spread of recent losses above their median. A
    rise is lasting when the loss has been over it for `patience` steps, or far over it for a third
    of that, and is not on course to come back within as many again. The threshold cannot climb far
    above the best level so far, so a slow rise is caught too. The answer stays true until the loss
    is back, or until `reset`.

    Args:
        window: How many losses give the level. A young run uses its latter half.
        patience: How many steps a moderate rise must last.
        spreads: The height of the threshold.
        probability: If given, the plain rule `p_increasing > probability` over a full window
            takes the place of all this. It raises false alarms on noise.

    >>> detector = DivergenceDetector()
    >>> detector.extend([2.0] * 100 + [20.0] + [2.0] * 99 + [6.0] * 100)
    [211]
    """

    __slots__ = (
        "_calm",
        "_ceiling",
        "_count",
        "_first",
        "_highest",
        "_lasting",
        "_options",
        "_patience",
        "_plain",
        "_probability",
        "_rise",
        "_second",
        "_spreads",
        "_steep_threshold",
        "_threshold",
        "_until_update",
        "_window",
    )
    _saved: ClassVar = {
        "window": same("_window"),
        "first": value("_first", checks.number),
        "second": value("_second", checks.number),
        "highest": value("_highest", checks.number),
        "ceiling": value("_ceiling", checks.number),
        "bar": value("_threshold", checks.number),
        "steep": value("_steep_threshold", checks.number),
        "count": value("_count", checks.integer),
        "left": value("_until_update", checks.integer, -_MAX_WINDOW, _MAX_WINDOW),
        "lasting": value("_lasting", checks.flag),
        "calm": floats("_calm", 2 * _MAX_WINDOW),
        "rise": floats("_rise", _MAX_WINDOW),
    }

    def __init__(
        self,
        *,
        window: int = 100,
        patience: int = 36,
        spreads: float = 2.0,
        probability: float | None = None,
    ) -> None:
        self._configure(_checked_options(window, patience, spreads, probability))
        self.reset()

    def reset(self) -> None:
        """Forgets all losses."""
        self._calm: list[float] = []  # the latest losses that are part of no rise
        self._rise: list[float] = []
        self._count = 0  # of calm losses, when the threshold is next set
        self._until_update = _FEWEST  # until then
        self._lasting = False
        self._first = self._second = self._highest = -math.inf
        self._ceiling = self._threshold = self._steep_threshold = _LARGEST
        self._plain = None if self._probability is None else RunningTrend(self._window)

    def step(self, loss: Any) -> bool:
        """Takes a loss, and says whether the run has diverged."""
        if type(loss) is not float:
            loss = checks.number("loss", loss)
        if -_LARGEST <= loss <= self._threshold and not self._rise and self._plain is None:
            self._calm.append(loss)
            self._until_update -= 1
            if self._until_update <= 0:
                self._set_threshold()
            return False
        if not math.isfinite(loss):
            return True
        if self._plain is not None:
            self._plain.push(loss)
            trend = self._plain.trend()
            self._lasting = trend.n == self._window and trend.p_increasing > self._probability
        else:
            self._follow_rise(loss)
        return self._lasting

    def extend(self, losses: Any) -> list[int]:
        """Takes each of `losses` in turn, and returns the indices at which an alarm begins."""
        array, device = inputs.floats("losses", losses)
        if array.ndim != 1:
            raise ValueError(f"losses must have shape (steps,), got {array.shape}")
        before = self._lasting
        alarms = np.fromiter(map(self.step, map(float, device.to_host(array))), bool, len(array))
        return np.flatnonzero(alarms & ~np.append(before, alarms[:-1])).tolist()

    def _follow_rise(self, loss: float) -> None:
        rise, threshold = self._rise, self._threshold
        rise.append(loss)
        del rise[: -self._patience]
        back = len(rise) >= _IN_A_ROW and max(rise[-_IN_A_ROW:]) <= threshold
        if back or (not self._lasting and median(rise) <= threshold):
            self._calm += rise
            self._until_update -= len(rise)
            self._rise, self._lasting = [], False
            if self._until_update <= 0:
                self._set_threshold()
        elif not self._lasting and len(rise) >= self._patience // 3:
            half = len(rise) // 2
            earlier, later = median(rise[:half]), median(rise[half:])
            needed = threshold if len(rise) == self._patience else self._steep_threshold
            forecast = later - (earlier - later) * self._patience / half
            self._lasting = (
                min(earlier, later, *rise[-_IN_A_ROW:]) > needed and forecast > threshold
            )

    def _set_threshold(self) -> None:
        calm, window = self._calm, self._window
        if not self._count:
            self._first, self._second, self._count = calm[0], calm[1], _FEWEST
        count = self._count - self._until_update
        del calm[: -min(max(count // 2, _FEWEST), window)]
        latter = sorted(calm[-(window // 2) :])
        recent, recent_spread = level_and_spread(latter)
        if count >= 4 * window:  # from here on halves leave whole, and sorted ones merge quickly
            calm[-len(latter) :] = latter
        middle, spread = level_and_spread(calm)
        # When the loss falls, the older half of the window raises both level and spread.
        level = middle - 2 * max(middle - recent, 0)
        spread = min(spread, 1.75 * recent_spread)
        spread *= 1 + _FEWEST / len(calm)  # a few losses understate it
        self._highest = max(self._highest, middle)
        fall = self._highest - middle
        # Once the noise has died out, rounding errors would look like a rise.
        spread = max(spread, 1e-5 * fall)
        margin = self._spreads * spread
        if 2 * count >= window:
            self._ceiling = min(self._ceiling, middle + 3 * margin)
        # A rise in the first steps leaves no quiet past. One low loss says less than two.
        start = min(self._first + 50 * margin, max(self._first, self._second) + 5 * margin)
        self._threshold = min(self._ceiling, level + margin, start)
        self._steep_threshold = self._threshold + max(3 * margin, fall / 4)
        self._until_update = min(max(count // 8, 4), window // 2)
        self._count = count + self._until_update

    def _configure(self, options: State) -> None:
        self._options = options
        self._window, self._patience, self._spreads, self._probability = options.values()

    def _state(self) -> State:
        plain = None if self._plain is None else self._plain.state_dict()
        return {**self._options, **super()._state(), "plain": plain}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        options, plain = _checked_options(*(state[name] for name in self._options)), None
        if options["probability"] is not None:
            plain = RunningTrend(options["window"])
            plain.load_state_dict(state["plain"])

        def commit() -> None:
            self._configure(options)
            self._plain = plain

        return together(super()._prepare(state), commit)

    def _arguments(self) -> dict[str, Any]:
        return dict(self._options)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"{type(self).__name__}({options})"


def _checked_options(window: Any, patience: Any, spreads: Any, probability: Any) -> State:
    if probability is not None:
        probability = checks.real("probability", probability, 0.5, 1, "()")
    return {
        "window": checks.integer("window", window, _FEWEST, _MAX_WINDOW),
        "patience": checks.integer("patience", patience, 6, _MAX_WINDOW),
        "spreads": checks.real("spreads", spreads, 0, ends="()"),
        "probability": probability,
    }
