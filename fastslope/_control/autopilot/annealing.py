"""When the rate comes down and the run stops: by the budget, or by the plateau test."""

import numpy as np

from fastslope._control.autopilot import settings
from fastslope._control.autopilot.run import Run
from fastslope._control.plateau import after_plateau
from fastslope._stats.series import fit
from fastslope._stats.trend import Trend


def review(run: Run) -> None:
    """Runs after each block."""
    progress = run.progress
    if run.deadline < settings.NEVER:
        if run.phase == "train" and run.trained >= settings.HOLD_SHARE * (run.deadline - run.began):
            anneal_to_deadline(run)
    elif run.on_loss and run.phase != "warmup":
        blocks = window(run)
        at_this_rate = min(len(progress.levels), (run.steps - run.rate.ramp_end) // progress.size)
        if at_this_rate >= blocks and progress.blocks % (blocks // settings.TESTS or 1) == 0:
            drop_on_plateau(run, progress.levels[-blocks:])


def anneal_to_deadline(run: Run) -> None:
    run.rate.follow()
    run.rate.anneal(run.steps, run.steps_left, settings.DEPTH)
    run.phase = "anneal"
    _report(run, "the end is in sight", run.deadline)


def window(run: Run) -> int:
    """Of the plateau test, in blocks or validations.

    By default it grows with the run. It is shorter after a drop, which gains most at once.
    """
    patience = run.options.patience or settings.PATIENCE[run.options.monitor]
    if run.on_loss and not run.options.patience:
        grown = min(run.trained * settings.WINDOW_SHARE, settings.LONGEST_WINDOW)
        patience = int(max(patience, grown) * (settings.WINDOW_AFTER_DROP if run.drops else 1))
    return max(-(-patience // run.progress.size), 3) if run.on_loss else patience


def drop_on_plateau(run: Run, levels: list[float]) -> None:
    options, rate, size = run.options, run.rate, run.progress.size if run.on_loss else 1
    if not run.progress.is_plateau(levels, options):
        return
    subject, span = "loss" if run.on_loss else "validation loss", len(levels) * size
    cause = f"the {subject} has not improved over its last {span:,} values"
    trend = fit(np.array(levels) * (1 if options.mode == "min" else -1), x=np.arange(0, span, size))
    rate.follow()
    rate.raise_floor(settings.DEPTH)
    if not rate.peak or after_plateau(rate.at(run.steps), options.factor, rate.floor)[1]:
        run.stop(f"{cause}, and the rate is at its lowest", trend)
    elif run.on_loss:
        first = 0 if run.drops else int(run.trained * settings.FIRST_DROP_SHARE)
        run.phase, run.drops = "anneal", run.drops + 1
        rate.anneal(run.steps, max(first, window(run) * size), options.factor)
        _report(run, cause, rate.ramp_end, trend)
    else:
        rate.peak *= options.factor
        levels.clear()
        _report(run, cause, run.steps, trend)


def _report(run: Run, cause: str, end: int, trend: Trend | None = None) -> None:
    lr = run.rate.at(end)
    when = f" by step {end:,}" if end > run.steps else ""
    run.report("drop", f"{cause}; the rate falls to {lr:.3g}{when}", trend)
