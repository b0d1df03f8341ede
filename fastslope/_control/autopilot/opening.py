"""The first phases: the user's own warm-up, if any, and the search."""

import math

from fastslope._control.autopilot import settings
from fastslope._control.autopilot.run import Run


def warmup_is_over(run: Run) -> bool:
    """It lasts for as long as the user says, or goes on raising the rate."""
    seen = run.steps if run.on_loss else run.validation.count
    rising = (run.rate.follow() > 0 or run.rate.warming_up) and 2 * run.steps < run.horizon
    return (seen >= run.options.warmup and not rising) or 2 * run.steps >= run.deadline


def take_over(run: Run) -> None:
    run.rate.raise_floor(settings.SEARCH_DEPTH)
    affordable = run.steps_left >= settings.LEAST_BUDGET and _restarts_left(run) > bool(run.steps)
    if run.rate.peak and affordable:
        run.phase, run.began, run.search.estimate = "search", run.steps, run.rate.at(run.steps)
        _set_out(run, "the warm-up is over", sweep=True)
    elif run.steps:
        run.phase = "train"
    else:
        run.begin_training([])


def take(run: Run, loss: float) -> None:
    search = run.search
    search.losses.append(loss)
    if len(search.losses) == 1 and run.snapshots.at_start and run.rate.follow():
        run.rate.warm_up(run.rate.optimizer.lr, run.steps, 0)  # the user is still ramping it
        run.phase, search.losses = "warmup", []
    elif len(search.losses) == search.length:
        _end_rung(run)


def _end_rung(run: Run) -> None:
    search, snapshots = run.search, run.snapshots
    search.close_rung()
    verdict = search.verdict()
    if verdict.has_turned:
        turn_back(run, "the loss has stopped falling")
    elif len(search.levels) == settings.MOST_RUNGS or _share_spent(run) >= settings.SEARCH_SHARE:
        cut_short(run, f"no rate up to {run.rate.peak:.3g} has done harm")
    else:
        if not search.sweeping and snapshots.spare != "nothing" and verdict.proves_spare:
            run.trust_spare()
        # Once there has been a validation, only the best one's weights are kept.
        if not search.sweeping and snapshots.spare == "nothing" and not run.validation.count:
            run.capture()
        run.rate.peak = search.rate


def turn_back(run: Run, cause: str) -> None:
    """The rate has become too high."""
    search, verdict = run.search, run.search.verdict()
    search.estimate, cause = verdict.lr, f"{cause} at a rate of {run.rate.peak:.3g}"
    early = run.snapshots.at_start and _share_spent(run) < settings.SEARCH_SHARE / 2
    again = verdict.began_too_high and early and verdict.lr > run.rate.floor
    if (again or search.sweeping) and _restarts_left(run) > 1:
        _set_out(run, cause, sweep=again and search.sweeping)
    else:
        _begin_training(run, cause)


def cut_short(run: Run, cause: str) -> None:
    """A climb has shown its rates to be safe. A sweep that has not turned has shown nothing."""
    if not run.search.sweeping:
        run.search.estimate = max(run.search.estimate, run.search.verdict().lr)
    _begin_training(run, cause)


def _set_out(run: Run, cause: str, sweep: bool) -> None:
    run.restarts += bool(run.steps)
    if sweep and _restarts_left(run) > 1:  # as a climb must follow
        run.search.sweep(run.rate.floor)
    else:
        run.search.climb(run.rate.floor, run.steps_left)
    run.rate.warm_up(run.search.rate, run.steps, 0)
    if run.steps:
        run.roll_back(f"{cause}; back to the first weights, to climb from")


def _begin_training(run: Run, cause: str) -> None:
    search, at_start = run.search, run.snapshots.at_start
    run.restarts, run.searched = run.restarts + 1, True
    run.rate.peak = max(search.estimate, run.rate.floor)
    warm = not (at_start or run.validation.count)
    run.begin_training(search.first_losses, search.verdict().level if warm else math.inf)
    run.roll_back(f"{cause}; back to the {'first' if at_start else 'best'} weights, to train at")


def _share_spent(run: Run) -> float:
    return run.trained / (run.trained + run.steps_left)


def _restarts_left(run: Run) -> int:
    return run.options.restarts - run.restarts
