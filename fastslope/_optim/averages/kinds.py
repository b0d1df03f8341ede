"""Averages of the weights over training, which often score better than the last ones."""

from typing import Any

from fastslope._core import checks
from fastslope._optim.averages.accumulator import Weighting
from fastslope._optim.averages.base import Average

MAX_SNAPSHOTS = 100_000


def _read_only(name: str) -> Any:
    return property(lambda average: average._options[name])


def _settable(name: str) -> Any:
    return _read_only(name).setter(lambda average, value: average._configure(**{name: value}))


class EMA(Average):
    """The exponential moving average from zero, divided by `1 - decay^t`.

    Without `bias_correction` it starts from the first weights instead, as torch's does.
    `decay` may be set between updates.

    >>> import numpy as np
    >>> average = EMA(0.5)
    >>> for value in (1.0, 4.0):
    ...     average.update(np.array([value]))
    >>> average.value
    array([3.])
    """

    _always_due = True
    decay, bias_correction = _settable("decay"), _read_only("bias_correction")

    def __init__(self, decay: float, *, bias_correction: bool = True) -> None:
        super().__init__(decay=decay, bias_correction=bias_correction)

    @staticmethod
    def _checked_options(*, decay: Any, bias_correction: Any) -> dict[str, Any]:  # type: ignore[override]
        return {
            "decay": checks.real("decay", decay, 0.0, 1.0, "[)"),
            "bias_correction": checks.flag("bias_correction", bias_correction),
        }

    def _weighting(self) -> Weighting:
        later = 1 - self.decay
        return Weighting(0, 1, self.decay, later if self.bias_correction else 1.0, later)


class Polyak(Average):
    """The mean of all weights after the first `warmup` (Ruppert, 1988; Polyak, 1990).

    >>> import numpy as np
    >>> average = Polyak(warmup=1)
    >>> for value in (100.0, 1.0, 2.0):
    ...     average.update(np.array([value]))
    >>> average.value
    array([1.5])
    """

    warmup = _read_only("warmup")

    def __init__(self, *, warmup: int = 0) -> None:
        super().__init__(warmup=warmup)

    @staticmethod
    def _checked_options(*, warmup: Any) -> dict[str, Any]:  # type: ignore[override]
        return {"warmup": checks.integer("warmup", warmup)}

    def _weighting(self) -> Weighting:
        return Weighting(start=self.warmup)


class SWA(Average):
    """The mean of snapshots at steps `start + every`, `start + 2*every`... (Izmailov et al., 2018).

    With `decay`, each counts that much less than the next. With `window`, only the last so many
    count, and that many copies of the weights are kept.

    >>> import numpy as np
    >>> average = SWA(every=2, window=2)
    >>> for step in range(1, 8):
    ...     average.update(np.array([float(step)]))
    >>> average.value
    array([5.])
    """

    start, every = _read_only("start"), _read_only("every")
    window, decay = _read_only("window"), _settable("decay")

    def __init__(
        self,
        *,
        start: int = 0,
        every: int = 1,
        window: int | None = None,
        decay: float | None = None,
    ) -> None:
        super().__init__(start=start, every=every, window=window, decay=decay)

    @staticmethod
    def _checked_options(*, start: Any, every: Any, window: Any, decay: Any) -> dict[str, Any]:  # type: ignore[override]
        return {
            "start": checks.integer("start", start),
            "every": checks.integer("every", every, 1),
            "window": None
            if window is None
            else checks.integer("window", window, 1, MAX_SNAPSHOTS),
            "decay": None if decay is None else checks.real("decay", decay, 0.0, 1.0),
        }

    def _weighting(self) -> Weighting:
        return Weighting(self.start, self.every, 1.0 if self.decay is None else self.decay)
