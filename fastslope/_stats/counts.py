"""How long a series has gone without progress. The names and arguments are dlib's."""

import functools
from statistics import NormalDist
from typing import Any

from fastslope._core import checks
from fastslope._core.devices import CPU
from fastslope._core.inputs import floats
from fastslope._stats.rows import ON_CPU, Rows


def count_steps_without_decrease(
    time_series: Any, probability_of_decrease: float = 0.51, *, axis: int | None = None
) -> Any:
    """The length of the longest suffix whose `p_decreasing` is below the given probability.

    A suffix needs three finite values, but a run of NaN or infinities at the end always counts.

    >>> count_steps_without_decrease([9, 7, 5, 3, 3, 3, 3])
    4
    """
    score = _score("probability_of_decrease", probability_of_decrease)
    return _count(time_series, axis, score, 1.0, None)


def count_steps_without_decrease_robust(
    time_series: Any,
    probability_of_decrease: float = 0.51,
    quantile_discard: float = 0.10,
    *,
    axis: int | None = None,
) -> Any:
    """The same, without the values above one cut-off that is taken from the whole series.

    As in dlib, the kept values close ranks, and the length counts the dropped ones too.

    >>> count_steps_without_decrease_robust([9, 8, 7, 6, 5, 4, 3, 2, 1, 500])
    0
    """
    score = _score("probability_of_decrease", probability_of_decrease)
    quantile = 1 - checks.real("quantile_discard", quantile_discard, 0, 1)
    return _count(time_series, axis, score, 1.0, quantile)


def count_steps_without_increase(
    time_series: Any, probability_of_increase: float = 0.51, *, axis: int | None = None
) -> Any:
    """The mirror image of `count_steps_without_decrease`.

    >>> count_steps_without_increase([1, 2, 3, 3, 3])
    3
    """
    score = _score("probability_of_increase", probability_of_increase)
    return _count(time_series, axis, score, -1.0, None)


def _score(name: str, probability: float) -> float:
    if type(probability) is float and 0.5 < probability < 1:
        return _normal_quantile(probability)
    return _normal_quantile(checks.real(name, probability, 0.5, 1, "()"))


_normal_quantile = functools.lru_cache(NormalDist().inv_cdf)


def _count(
    time_series: Any, axis: int | None, score: float, sign: float, quantile: float | None
) -> Any:
    array, device = found = floats("time_series", time_series)
    if device is CPU and array.ndim == 1 and axis is None:
        return ON_CPU.count_one(array, score, sign, quantile)
    with device.active(time_series):
        rows = Rows("time_series", time_series, axis, found)
        counts = device.backend("_stats.series").count_stalled(
            device, rows.series, score, sign, quantile
        )
        return rows.per_series(counts)
