"""Autopilot's options, and every threshold of its rules."""

import dataclasses

from fastslope._control.options import PlateauOptions, _option
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW

NEVER = 2**53  # a step
LARGEST = 1e300  # above which a loss counts as infinite, so that sums stay finite

# The search. Shares are of the budget.
HORIZON = 2.5  # patiences, which stand in for a budget that is not given
SEARCH_SHARE = 1 / 3  # the most that trials may take
COARSE_SHARE, COARSE_STEPS = 1 / 40, (8, 16)  # a trial of rates a decade apart, and its limits
FINE_SHARE, FINE_STEPS = 1 / 125, (24, 500)  # a trial of rates half a decade apart
FINE_BUDGET = 1000  # the least that affords the second round
TRIALS = (3, 8)  # the fewest that are worth a search, and the most in a round
TRIAL_WARMUP = 1 / 6  # of a trial
THROWN = (3.0, 20.0)  # a rise that fails a trial, in the best one's falls and in its deviations
TIE_SHARE, TIE_ERRORS = 0.06, 4.0  # trials tie within this share of the fall, or standard errors
BRACKET = 2.0  # ties that make a trial clearly worse
PLAIN_FALL = 4.0  # deviations of a loss; the next two go from no fall to a plain one
PREFERENCE = (1.3, 0.65)  # for higher rates, in ties a decade
MARGIN = (0.25, 0.5)  # decades from the trials' choice down to the rate for a long run
EXACT_MARGIN = 0.15  # the same, for a loss with no batch noise
EXACT_SPREAD = 1e-4  # which its first losses show, over its fall

# The schedule.
WARMUP_SHARE, HOLD_SHARE = 0.05, 0.5  # of the steps left after the search
FIRST_DROP_SHARE = 0.5  # with no budget: the length of the first drop, over the steps trained
DEPTH = 1e-3  # the lowest rate, over the highest that has worked
SEARCH_DEPTH = 1e-12  # and over the given one, until one has
PATIENCE = {"loss": 2000, "validation": 10}
WINDOW_SHARE, LONGEST_WINDOW = 1 / 8, 100_000  # the default one grows with the steps trained
WINDOW_AFTER_DROP = 0.25  # of that
TESTS = 16  # in a window
NEGLIGIBLE = 5e-3  # a window's fall, over the fall since the first window

# Judging a run, by the levels of blocks of losses.
BLOCK, BLOCKS = 32, 64  # the most losses in one, and the fewest blocks in a budget
RECENT = 5  # blocks that give the present level
CLEAR = 4.5  # deviations of a level that are not noise
RELAPSE = 0.5  # the share of its fall that a run may not lose
YOUTH = 0.25  # the share of the budget within which a run must learn something
LEARNT = (0.5, 2.0, 8.0)  # standard errors of a fall that is likely, clear, and beyond doubt
RETRY_CUT = 5.0
SNAPSHOT_BLOCKS = 8  # between snapshots

# Failures.
LARGEST_CUT = 10.0
CALM_STEPS = 256  # after which a failure is a first one again
PROBATION = 5  # losses that show whether a rollback has helped
SUDDEN_AFTER = 8  # calm losses after which a NaN may be a bad batch's doing
BAD_IN_A_ROW = 2  # NaNs that bad batches can explain; twice as many if they are skipped
BAD_BATCH_COST = 1 / 16  # the steps between snapshots, over those between bad batches


@dataclasses.dataclass(frozen=True)
class PilotOptions(PlateauOptions):
    """Checked when made. `Autopilot` says what each means."""

    patience: int | None = _option(None, checks.integer, 3, MAX_WINDOW)  # type: ignore[assignment]
    steps: int | None = _option(None, checks.integer, 1)
    restarts: int = _option(20, checks.integer)
    monitor: str = _option("loss", checks.choice, tuple(PATIENCE))


def power_of_two(most: float, limit: int = BLOCK) -> int:
    """Such intervals end together, so few steps have any work to do."""
    return 1 << int(min(max(most, 1), limit)).bit_length() - 1
