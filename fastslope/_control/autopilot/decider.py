"""Takes each loss, validation and request to the rules of the run's phase."""

import math

from fastslope._control.autopilot import annealing, opening, recovery, settings
from fastslope._control.autopilot.run import Run
from fastslope._control.levels import median


def start(run: Run) -> None:
    run.snapshots.capture_start()
    run.rate.follow()
    run.rate.raise_floor(settings.SEARCH_DEPTH)
    # A loop that validates may never call `step`, so it keeps its rate until it has.
    waits = run.options.warmup or run.rate.warming_up or (run.options.restarts and not run.on_loss)
    if run.rate.peak and not waits:
        opening.take_over(run)
    run.steer()


def take(run: Run, losses: list[float]) -> None:
    """Takes losses whose updates have all been made."""
    known = len(run.events)
    run.steps, run.late = run.steps + len(losses), len(losses)
    for loss in losses:
        run.late -= 1
        _take_loss(run, loss)
        if len(run.events) > known:
            break  # the other losses are of weights that are gone
    run.late = 0
    if run.steps % run.progress.size == 0 and run.steps < run.deadline:
        _end_block(run)
    if len(run.events) == known:
        recovery.guard_against_bad_batches(run)
    if run.steps >= run.deadline and run.phase != "done":
        run.stop("the budget is spent")
    run.steer()


def _take_loss(run: Run, loss: float) -> None:
    failures, progress, signed = run.failures, run.progress, loss * run.sign
    run.remember([loss])
    if not abs(loss) <= settings.LARGEST:
        recovery.take_nonfinite(run, f"the loss is {loss}")
    elif run.phase == "search":
        opening.take(run, signed)
    else:
        if not progress.count:
            run.watch.allow(signed)  # good weights are back, and they may be from a higher level
        progress.take([signed])
        if run.watch.step(signed):
            cause = f"the loss has gone to {loss:.4g} and is not coming back"
            recovery.fail(run, cause, median(run.watch.rise or [signed]))
        elif failures.on_probation and len(progress.block) == settings.PROBATION:
            recovery.judge_rollback(run, median(progress.block))


def _end_block(run: Run) -> None:
    if run.phase == "warmup" and opening.warmup_is_over(run):
        opening.take_over(run)
    idle = run.phase in ("search", "done") or run.failures.on_probation
    if not idle and 2 * len(run.progress.block) >= run.progress.size:
        run.progress.close_block(annealing.window(run) * run.on_loss)
        run.watch.align(run.progress.size)
        if recovery.review(run):
            annealing.review(run)


def steps_until_due(run: Run) -> int:
    """No loss may be unread after that many more steps."""
    size, search = run.progress.size, run.search
    interval = min(run.failures.snapshot_interval(run.steps) or size, size)
    rung = search.length - len(search.losses) if run.phase == "search" else size
    return min(interval - run.steps % interval, run.deadline - run.steps, rung)


def headroom(run: Run) -> tuple[int, float]:
    """How many of the next losses can go to `take_calm`, and how high they may be."""
    if run.phase == "done" or run.failures.on_probation:
        return 0, 0.0
    count, threshold = run.watch.headroom()
    if run.phase == "search":
        count, threshold = settings.NEVER * bool(run.search.losses), settings.LARGEST
    due = min(steps_until_due(run), run.rate.next_change(run.steps) - run.steps)
    return min(count, due - 1), min(threshold, settings.LARGEST)


def take_calm(run: Run, losses: list[float]) -> None:
    run.steps += len(losses)
    run.remember(losses)
    losses = losses if run.sign > 0 else [-loss for loss in losses]
    if run.phase == "search":
        run.search.losses += losses
    else:
        run.progress.take(losses)
        run.watch.take_calm(losses)


def validate(run: Run, loss: float) -> None:
    validation, patience = run.validation, annealing.window(run)
    score = loss if run.options.mode == "min" else -loss
    if run.phase == "done":
        _choose_final_weights(run, keep=score <= validation.best)
        return
    if validation.take(score, run.steps, patience):
        run.capture("best")
        if not run.needs_first_weights:
            run.trust_spare()
    if not run.steps and validation.count == max(run.options.warmup, 2):
        run.rate.follow()  # a loop that never calls `step` cannot be searched
        run.rate.warm_up(run.rate.peak, 0, 0)
        run.phase = "train"
    if not math.isfinite(loss):
        recovery.fail(run, f"the validation loss is {loss}")
    elif run.phase in ("warmup", "search"):
        validation.window.clear()
    elif len(validation.window) == patience:
        annealing.drop_on_plateau(run, validation.window)
    run.steer()


def finish(run: Run, steps: int) -> None:
    cause = "it was told to finish"
    if run.phase == "done":
        _choose_final_weights(run, keep=False)
    elif not steps:
        rising = not run.search.is_calm() if run.phase == "search" else bool(run.watch.rise)
        run.stop(cause, failed=rising)
    else:
        run.deadline = min(run.deadline, run.steps + steps)
        if run.phase == "search":
            opening.cut_short(run, cause)
        else:
            annealing.anneal_to_deadline(run)
        run.steer()


def _choose_final_weights(run: Run, keep: bool) -> None:
    """If the stop left that to a last validation."""
    if run.validation.promising_step and not keep:
        run.restore(run.snapshots.spare == "best")
    run.validation.promising_step = 0
