"""The scheduler's policy, as arithmetic that both back ends compile."""

from statistics import NormalDist
from typing import NamedTuple

from fastslope._compile.jit import jitable
from fastslope._control.options import PlateauOptions
from fastslope._stats.line import Line, mean
from fastslope._stats.store import Design
from fastslope.ops import maximum, sqrt, where

DEFAULT_RANGE = 1000  # from the first rate to `min_lr`
_TESTS_PER_WINDOW = 200


class Policy(NamedTuple):
    """Tests fall on the window's value number `patience`, and then every `interval` values."""

    patience: int
    interval: int
    quantile: float  # of the values that the trimmed fit keeps
    score: float  # the standard errors by which the slope must be negative
    least_fall: float  # per step, relative to the mean loss
    factor: float
    min_lr: float
    sign: float  # the window holds sign * loss


class Plateau(NamedTuple):
    """What a back end records of a decision."""

    step: int
    lr: float  # from then on
    stop: bool
    line: Line  # the untrimmed fit
    origin: float  # the position of the window's first value


def policy_of(options: PlateauOptions) -> Policy:
    return Policy(
        patience=options.patience,
        interval=max(options.patience // _TESTS_PER_WINDOW, 1),
        quantile=1 - options.quantile_discard,
        score=NormalDist().inv_cdf(options.probability),
        least_fall=options.min_improvement / options.patience,
        factor=options.factor,
        min_lr=options.min_lr or 0.0,
        sign=1.0 if options.mode == "min" else -1.0,
    )


def window_design(patience: int) -> Design:
    """The quantile is the policy's, which can change."""
    return Design(1, patience, 1.0, ranked=True, fitted=False)


@jitable
def shows_progress(line: Line, score: float, least_fall: float) -> bool:
    """`Phi(fall / stderr) >= probability`, multiplied out. Uncompiled, it takes arrays too."""
    fall = -(line.slope + line.correction) - least_fall * abs(mean(line))
    freedom = abs(line.n - 2.0)
    return (line.n > 2) & (fall > 0) & (fall * sqrt(line.spread * freedom) >= score * line.norm)


@jitable
def least_favourable(line: Line, fewest: float, reach: float) -> Line:
    """A fit that shows progress only if every fit to `fewest` or more of the same points does.

    No point is further than `reach` from the centre. The residuals sum to zero, with or without
    weights of x, so those that stay weigh as much as those that go, which Cauchy-Schwarz bounds.
    """
    gone = line.n - fewest
    reach, pull = reach * line.n / fewest, sqrt(gone) * line.norm
    spread = maximum(line.spread - gone * reach * reach, 0.0)
    slope = line.slope + line.correction
    size = abs(mean(line)) + (abs(slope) * reach * gone + pull) / fewest
    return Line(fewest, 0.0, size, slope + reach * pull / spread, 0.0, 0.0, 0.0, spread, line.norm)


@jitable
def after_plateau(lr: float, factor: float, min_lr: float) -> tuple[float, bool]:
    """The next rate, and whether to stop instead."""
    # The slack lets three drops of 0.1 reach a thousandth, whichever way they round.
    stop = lr * factor < min_lr * (1 - 1e-9)
    return where(stop, lr, lr * factor), stop
