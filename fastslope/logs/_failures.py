"""Tells whether a run has diverged, and says how."""

import math

import numpy as np

from fastslope.logs._log import Log
from fastslope.logs._smoothing import largest_outlier, starts_from_zero


def failure(log: Log, start: int) -> str | None:
    """Words for a run that ends in NaN, whether the log shows it or hides it."""
    run = log.losses[start:]
    if count := _final_spell(~np.isfinite(run)):
        return f"the loss ends with {count:,} NaN or infinite entries"
    # Hugging Face's Trainer logs a NaN loss as 0.
    zeros = _final_spell(run == 0)
    if log.bad_gradients is not None:
        bad = log.bad_gradients[start:]
        count = _final_spell(bad)
        # Mixed precision overflows for a few steps at a time, and recovers.
        if count and (run[-1] == 0 or 5 <= count < len(bad)):
            return f"the gradient norm ends with {count:,} NaN or infinite entries"
    before = run[: len(run) - zeros]
    if zeros >= 3 and len(before) and before.all() and before[-3:].min() > 0.05 * before[0] > 0:
        return f"the loss drops from {before[-1]:.4g} to exactly 0, as some trainers log a NaN"
    return None


def _final_spell(is_bad: np.ndarray) -> int:
    """How many bad entries end the run, unless such spells come all along."""
    if not is_bad[-1]:
        return 0
    spells = np.diff(np.flatnonzero(np.r_[True, ~is_bad, True])) - 1
    is_usual = np.count_nonzero(spells[:-1]) >= 3 and spells[-1] <= spells[:-1].max()
    return 0 if is_usual else int(spells[-1])


def unrecovered(run: np.ndarray, finite: np.ndarray, alarms: list[int]) -> str | None:
    """Words for a rise that set off the detector, if the loss has not come back from it."""
    lasting = [index for index in alarms if math.isfinite(run[index])]
    if not lasting:
        return None
    size = min(max(len(finite) // 20, 3), 100)
    blocks = finite[len(finite) % size :].reshape(-1, size)
    levels = np.median(blocks, axis=1)
    # A running mean that starts from zero has to climb first.
    first = int(np.append(np.diff(levels) <= 0, True).argmax()) * starts_from_zero(finite)
    best = first + int(levels[first:].argmin())
    noise = levels[best] - np.quantile(blocks[best], 0.1)
    now = float(np.median(finite[-min(size, 12) :]))
    excess, fall = now - levels[best], levels[: best + 1].max() - levels[best]
    after_best = np.isfinite(run[: lasting[-1]]).sum() >= len(finite) % size + best * size
    if not after_best or excess <= max(4 * noise, 0.1 * fall):
        return None
    # A steady climb is a rise. It takes a jump, or a manifold growth, to be a divergence.
    jump = np.diff(np.append(levels[best:], now))
    abrupt = max(jump.max(), (jump[1:] + jump[:-1]).max(initial=0)) > excess / 2
    # Smoothed noise sets off the detector too, but none of its moves stands out from the others.
    abrupt &= excess > 6 * np.quantile(abs(np.diff(levels)), 0.75)
    # A running mean turns one large raw value into a jump that takes long to fade.
    at = len(finite) % size + (best + int(jump.argmax())) * size
    span = max(3 * size, 20)
    sides = (finite[:at][-span:], finite[at + 2 * size :][:span])
    outlier = max((largest_outlier(side) for side in sides if len(side) > 4), default=0)
    abrupt &= excess > min(outlier, 0.6 * abs(now) - fall)
    if not abrupt and now < 10 * abs(levels[best]):
        return None
    return f"the loss went up from {levels[best]:.4g} to {now:.4g} and has not come back"
