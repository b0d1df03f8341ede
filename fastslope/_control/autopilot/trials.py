"""The first phases: the user's own warm-up, if any, and the trials of the search."""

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
    run.search.begin(run.rate.at(run.steps), run.steps_left)
    if run.rate.peak and run.needs_first_weights and run.search.affords(settings.TRIALS[0]):
        run.phase = "search"
        _begin_trial(run, "the warm-up is over")
    elif run.steps:
        run.phase = "train"
    else:
        run.begin_training([])


def take(run: Run, loss: float) -> None:
    search = run.search
    search.losses.append(loss * run.sign)
    if len(search.losses) == 1 and run.rate.follow():  # the user is still ramping it by hand
        run.rate.warm_up(run.rate.optimizer.lr, run.steps, 0)
        run.phase, search.losses = "warmup", []
    elif search.is_over():
        end_trial(run, f"threw the loss to {loss:.4g}")


def end_trial(run: Run, failure: str) -> None:
    lr, score = run.search.rate, run.search.record() * run.sign
    outcome = f"reached a loss of {score:.4g}" if math.isfinite(score) else failure
    run.failures.nonfinite = 0
    more = _may_restart_twice(run) and run.search.advance(run.rate.floor)
    (_begin_trial if more else end_search)(run, f"a trial at a rate of {lr:.3g} {outcome}")


def repeat_trial(run: Run, cause: str) -> None:
    (_begin_trial if _may_restart_twice(run) else end_search)(run, cause)


def end_search(run: Run, cause: str) -> None:
    run.may_retry = run.on_loss and _may_restart_twice(run)
    run.restarts, run.searched, run.search.losses = run.restarts + 1, True, []
    run.rate.peak = max(run.search.choice(), run.rate.floor)
    run.begin_training(run.search.first_losses)
    run.roll_back(f"{cause}; back to the first weights, to train at")


def _begin_trial(run: Run, cause: str) -> None:
    search = run.search
    search.losses, warmup = [], math.ceil(search.length * settings.TRIAL_WARMUP)
    run.rate.warm_up(search.rate, run.steps, warmup)
    if run.steps:
        run.restarts += 1
        run.roll_back(f"{cause}; back to the first weights, to try")


def _may_restart_twice(run: Run) -> bool:
    return run.restarts + 2 <= run.options.restarts
