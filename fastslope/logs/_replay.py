"""What a default scheduler would have decided about losses that are all known.

The scheduler's own kernels, and the one behind `quantile_discard`, are built for speed at each
step. Compiling them would make the command's first run several times as long.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fastslope._control.events import Event
from fastslope._control.options import PlateauOptions
from fastslope._control.plateau import after_plateau
from fastslope._control.scheduler import TESTS_PER_WINDOW
from fastslope._stats.quantile import rank_position
from fastslope._stats.series import fit

_KEPT, _MIN_LR = 1 - PlateauOptions.quantile_discard, 1e-3
_BATCH = 1 << 18  # values


def plateaus(losses: np.ndarray, patience: int) -> list[Event]:
    """The events of `PlateauScheduler(1.0, patience=patience).extend(losses)`."""
    events: list[Event] = []
    lr, step, stop = 1.0, 0, False
    while not stop and (taken := _until_plateau(losses[step:], patience)):
        step += taken
        lr, stop = after_plateau(lr, PlateauOptions.factor, _MIN_LR)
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


def _until_plateau(losses: np.ndarray, patience: int) -> int | None:
    if len(losses) < patience:
        return None
    interval = max(patience // TESTS_PER_WINDOW, 1)
    windows, size = sliding_window_view(losses, patience)[::interval], 1 + _BATCH // patience
    for first in range(0, len(windows), size):
        stalled = first + _stalled(windows[first : first + size])
        if len(stalled):
            trimmed = np.where(is_kept(windows[stalled]), windows[stalled], np.nan)
            if len(stalled := stalled[_stalled(trimmed)]):
                return patience + interval * int(stalled[0])
    return None


def _stalled(windows: np.ndarray) -> np.ndarray:
    return np.flatnonzero(~(fit(windows, axis=1).p_decreasing >= PlateauOptions.probability))
