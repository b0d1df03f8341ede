"""Which weights to keep, and what to do when a run fails. A rollback is an experiment."""

import math

from fastslope._control.autopilot import opening, settings
from fastslope._control.autopilot.run import Run


def review(run: Run) -> bool:
    """Runs after each block, and says whether the run goes on."""
    progress, failures = run.progress, run.failures
    if run.options.restarts and run.phase != "warmup" and progress.has_relapsed(run.latest):
        level = progress.level
        fail(run, f"the loss has risen to {level * run.sign:.4g} and stays there", level)
        return False
    if failures.cut > 1 and progress.blocks >= settings.RECENT:  # that NaN was a bad batch's
        run.rate.peak *= failures.forgive()
    if run.on_loss and not run.needs_first_weights:
        _review_snapshots(run)
    return True


def _review_snapshots(run: Run) -> None:
    """A candidate is trusted when the block after it is as low as any before."""
    progress, snapshots = run.progress, run.snapshots
    longest = min(settings.SNAPSHOT_BLOCKS, settings.SNAPSHOT_STEPS // progress.size)
    interval = settings.power_of_two(progress.blocks, longest)
    if snapshots.spare != "candidate" and progress.blocks % interval:
        return
    young = run.trained < settings.YOUTH * run.horizon
    worse_than_start = young and snapshots.at_start and progress.levels[-1] > progress.start
    if worse_than_start or run.watch.rise or not progress.is_near_best():
        snapshots.spare = "nothing"
    elif snapshots.spare == "candidate":
        run.trust_spare()
    else:
        run.capture()


def guard_against_bad_batches(run: Run) -> None:
    interval = run.failures.snapshot_interval(run.steps)
    due = interval and run.steps % interval == 0 and not run.watch.rise
    if due and run.snapshots.weights_are_finite():
        if run.snapshots.spare == "best":
            run.validation.best = math.inf
        run.capture()


def take_nonfinite(run: Run, cause: str) -> None:
    """Out of a calm run it may be a bad batch's doing. The first halves the rate awhile."""
    failures, searching = run.failures, run.phase == "search"
    skipped = getattr(run.rate.optimizer, "skip_nonfinite", False)
    explicable = failures.add_nonfinite(run.steps - run.late) <= settings.BAD_IN_A_ROW * (
        1 + skipped
    )
    if skipped and explicable:
        return
    settled = run.progress.count >= settings.SUDDEN_AFTER or failures.bad_batches > 0
    sudden = explicable and (run.search.is_calm() if searching else settled and not run.watch.rise)
    failures.bad_batches += sudden
    if not sudden or (failures.bad_batches == 1 and not searching):
        fail(run, cause, sudden=sudden)
        return
    run.rate.follow()
    run.rate.peak *= failures.forgive() if failures.nonfinite == 1 else 1
    cause += ", as if from a bad batch"
    if run.snapshots.spare == "candidate":
        run.roll_back(f"{cause}; back to recent weights, at", spare=True)
    else:
        _go_back(run, cause)


def fail(run: Run, cause: str, level: float = math.inf, *, sudden: bool = False) -> None:
    """`level` is where a finite loss has risen to."""
    if run.phase == "search":
        opening.turn_back(run, cause)
        return
    failures, rate, at_start = run.failures, run.rate, run.snapshots.at_start
    rate.follow()
    excused = sudden or run.phase == "warmup"  # where the user's ramp overwrites our cuts
    if excused:
        failures.forgive()
    cut = failures.add(run.steps)
    if rate.peak <= rate.floor * (1 + 1e-9) and not excused:
        run.stop(f"{cause}, and the rate is at its lowest", failed=True)
    else:
        cut = rate.cut(settings.LARGEST_CUT if at_start and not (run.searched or sudden) else cut)
        if level < math.inf and not at_start:
            failures.telling_level = level / 2 + min(run.progress.best, level) / 2
        failures.cut = cut if sudden or failures.on_probation else 1.0
        _go_back(run, cause)


def judge_rollback(run: Run, level: float) -> None:
    """If good weights are as bad at a lower rate, it is the data that has changed."""
    failures = run.failures
    if level > failures.telling_level:
        run.rate.peak *= failures.forgive()
        run.progress.accept(level)
        run.watch.reset()
    failures.cut, failures.telling_level = 1.0, math.inf


def _go_back(run: Run, cause: str) -> None:
    at_start = run.snapshots.at_start
    run.validation.window.clear()
    if not at_start:
        run.progress.resume()
        run.watch.forget_rise()
    elif run.phase == "warmup":
        run.progress.begin([], 0)
        run.watch.reset()
    elif run.phase != "search":
        run.begin_training([])
    run.roll_back(f"{cause}; back to the {'first' if at_start else 'last good'} weights, at")
