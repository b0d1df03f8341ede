"""Whole series. Each peer's last result is compared with ours before they are timed."""

from functools import partial

import dlib
import numpy as np
import polars as pl
import talib
from scipy import ndimage, special

import fastslope as fs
from bench import by_hand
from bench.sweep.kinds import MANY_SERIES, ONE_SERIES, Work

SIZES = (43, 2_311, 130_003)
WINDOW = 29


def curve(size, count=1):
    """A noisy loss that falls so little that the probabilities are not 0 or 1."""
    noise = np.random.default_rng(size).normal(0, 0.1, size if count == 1 else (count, size))
    return 2 + noise - np.linspace(0, 0.3 / size**0.5, size)


def on_array(function):
    def peer(kind, y):
        array, labelled = kind.array, kind.labelled
        return (
            (lambda: function(array(y)))
            if kind.count == 1
            else lambda: labelled(function(array(y)), y)
        )

    return peer


def on_each_row(function):
    def peer(kind, y):
        def each(rows):
            return np.array([function(row) for row in np.ascontiguousarray(rows)])

        return on_array(function if kind.count == 1 else each)(kind, y)

    return peer


def on_list(function):
    def peer(kind, y):
        if (listed := kind.listed) is not None:
            return lambda: function(listed(y))
        return on_each_row(lambda row: function(row.tolist()))(kind, y)

    return peer


def work(ours, peers, sizes=SIZES, compared=True):
    """`ours` takes the input and `axis`."""

    def contestants(kind, size):
        y = kind.make(curve(max(size // kind.count, sizes[0]), kind.count))
        mine = partial(ours, y) if kind.axis is None else partial(ours, y, axis=kind.axis)
        theirs = {name: peer(kind, y) for name, peer in peers.items()}
        for name, peer in theirs.items() if compared else ():
            last, their_last = (np.asarray(function()).flat[-1] for function in (mine, peer))
            np.testing.assert_allclose(last, their_last, 1e-3, 1e-6, err_msg=name)
        return mine, theirs

    return Work(contestants, ONE_SERIES | MANY_SERIES, sizes)


def fit(**options):
    return lambda y, axis=None: fs.fit(y, axis=axis, **options).p_decreasing


def as_in_dlib(name, **more):
    return work(getattr(fs, name), {"dlib": on_list(getattr(dlib, name)), **more})


def rolling_quantiles(y):
    rank = int((WINDOW - 1) * 0.9 + 0.5)
    return ndimage.rank_filter(y, rank, WINDOW, origin=WINDOW // 2)


def at_positions(ours, name, peer):
    """The kind is that of both `y` and `x`."""

    def contestants(kind, size):
        y, x = kind.make(curve(size)), kind.make(np.cumsum(curve(size)))
        mine, array = partial(ours, y, x), kind.array
        np.testing.assert_allclose(
            np.ravel(mine())[-1], np.ravel(peer(array(y), array(x)))[-1], 1e-2
        )
        return mine, {name: lambda: peer(array(y), array(x))}

    return Work(contestants, ONE_SERIES, SIZES)


def predictions(kind, size):
    trend, x = fs.fit(curve(100)), kind.make(curve(size))
    level, slope, stderr, noise = (
        trend.predict(49.5)[0],
        trend.slope,
        trend.stderr,
        trend.sigma / 10,
    )

    def peer():
        dx = kind.array(x) - 49.5
        return level + slope * dx, (noise**2 + (stderr * dx) ** 2) ** 0.5

    np.testing.assert_allclose(trend.predict(x), peer())
    return partial(trend.predict, x), {"NumPy": peer}


def thresholds(kind, count):
    trend = fs.fit(curve(SIZES[0], count))
    return partial(trend.probability_slope_below, -0.001), {
        "SciPy": lambda: special.ndtr((-0.001 - trend.slope) / trend.stderr)
    }


WORK = {
    "`fit`": work(fit(), {"NumPy": on_array(by_hand.fit)}),
    "`fit` with `x`": at_positions(lambda y, x: fs.fit(y, x=x).p_decreasing, "NumPy", by_hand.fit),
    "`fit`, trimmed": work(fit(quantile_discard=0.1), {"NumPy": on_array(by_hand.trimmed_fit)}),
    "`fit`, correlated": work(
        fit(correlated=True),
        {"NumPy": on_array(lambda y: by_hand.fit_of_blocks(y)[0])},
        compared=False,
    ),
    "`Trend.predict`": Work(predictions, ONE_SERIES, SIZES),
    "`Trend.probability_slope_below`": Work(thresholds, {"series": None}, (1, *SIZES[:2])),
    "`probability_that_sequence_is_increasing`": as_in_dlib(
        "probability_that_sequence_is_increasing", NumPy=on_array(lambda y: 1 - by_hand.fit(y))
    ),
    "`count_steps_without_decrease`": as_in_dlib("count_steps_without_decrease"),
    "`count_steps_without_decrease_robust`": as_in_dlib("count_steps_without_decrease_robust"),
    "`count_steps_without_increase`": work(
        fs.count_steps_without_increase,
        {"dlib": on_each_row(lambda y: dlib.count_steps_without_decrease((-y).tolist()))},
    ),
    "`rolling_slope`": work(
        lambda y, axis=None: fs.rolling_slope(y, WINDOW, axis=axis),
        {"TA-Lib": on_each_row(lambda y: talib.LINEARREG_SLOPE(y, WINDOW))},
    ),
    "`rolling_fit`": work(
        lambda y, axis=None: fs.rolling_fit(y, WINDOW, axis=axis).p_decreasing,
        {"TA-Lib": on_each_row(lambda y: by_hand.rolling_fit(y, WINDOW))},
    ),
    "`rolling_fit` with `x`": at_positions(
        lambda y, x: fs.rolling_fit(y, WINDOW, x).p_decreasing,
        "TA-Lib",
        lambda y, x: by_hand.rolling_fit_at(y, x, WINDOW),
    ),
    "`rolling_fit`, trimmed": work(
        lambda y, axis=None: (
            fs.rolling_fit(y, WINDOW, quantile_discard=0.1, axis=axis).p_decreasing
        ),
        {
            "NumPy": on_each_row(
                lambda y: np.append(np.zeros(WINDOW - 1), by_hand.rolling_trimmed_fit(y, WINDOW))
            )
        },
        (*SIZES[:2], 30_011),
    ),
    "`rolling_quantile`": work(
        lambda y, axis=None: fs.rolling_quantile(y, WINDOW, 0.9, axis=axis),
        {
            "SciPy": on_each_row(rolling_quantiles),
            "polars": on_each_row(
                lambda y: pl.Series(y).rolling_quantile(0.9, "nearest", WINDOW).to_numpy()
            ),
        },
    ),
}
