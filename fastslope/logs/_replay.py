"""What a default scheduler would have decided about losses that are all known.

The scheduler's kernels are built for speed at each step, and compiling them would more than double
the command's first run. So its policy runs uncompiled here, on the fits of many windows at once.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastslope._control.events import Event
from fastslope._control.options import PlateauOptions
from fastslope._control.plateau import (
    DEFAULT_RANGE,
    Policy,
    after_plateau,
    policy_of,
    shows_progress,
)
from fastslope._stats.line import EMPTY
from fastslope._stats.quantile import rank_position
from fastslope._stats.series import fit

_KEPT = 1 - PlateauOptions.quantile_discard
_BATCH = 1 << 18  # values


def plateaus(losses: np.ndarray, patience: int) -> list[Event]:
    """The events of `PlateauScheduler(1.0, patience=patience).extend(losses)`."""
    policy = policy_of(PlateauOptions(patience=patience, min_lr=1 / DEFAULT_RANGE))
    events: list[Event] = []
    lr, step, stop = 1.0, 0, False
    while not stop and (taken := _until_plateau(losses[step:], policy)):
        step += taken
        lr, stop = after_plateau(lr, policy.factor, policy.min_lr)
        trend = fit(losses[step - patience : step], axis=-1)
        reason = f"the loss shows no fall over the last {patience:,} entries"
        events.append(Event("stop" if stop else "drop", step, lr, trend, reason))
    return events


def is_kept(losses: np.ndarray) -> np.ndarray:
    """Along the last axis, the finite values but for their largest tenth."""
    is_finite = np.isfinite(losses)
    ordered = np.where(is_finite, losses, np.inf)
    ordered.sort()
    ranks = np.asarray(rank_position(is_finite.sum(-1, keepdims=True), _KEPT), int)
    return is_finite & (losses <= np.take_along_axis(ordered, ranks, -1))


def _until_plateau(losses: np.ndarray, policy: Policy) -> int | None:
    if len(losses) < policy.patience:
        return None
    windows = sliding_window_view(losses, policy.patience)[:: policy.interval]
    size = 1 + _BATCH // policy.patience
    for first in range(0, len(windows), size):
        stalled = first + _stalled(windows[first : first + size], policy)
        if len(stalled):
            trimmed = np.where(is_kept(windows[stalled]), windows[stalled], np.nan)
            if len(stalled := stalled[_stalled(trimmed, policy)]):
                return policy.patience + policy.interval * int(stalled[0])
    return None


@np.errstate(all="ignore")
def _stalled(windows: np.ndarray, policy: Policy) -> np.ndarray:
    trend = fit(windows, axis=1)
    # A line with the same slope and error, which are all that the default policy reads.
    norm = trend.stderr * np.sqrt(trend.n - 2)
    line = EMPTY._replace(n=trend.n, slope=trend.slope, spread=1.0, norm=norm)
    return np.flatnonzero(np.logical_not(shows_progress(line, policy.score, policy.least_fall)))
