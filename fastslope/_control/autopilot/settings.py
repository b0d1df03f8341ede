"""Autopilot's options, and every threshold of its rules."""

import dataclasses
from typing import NamedTuple

from fastslope._control.options import PlateauOptions, _option
from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW

NEVER = 2**53  # a step
LARGEST = 1e300  # above which a loss counts as infinite, so that sums stay finite


class Pace(NamedTuple):
    """How a search raises the rate."""

    depth: float  # decades from the estimate down to the first rung
    rise: float  # decades from one rung to the next
    fall: float  # standard errors that are a clear fall of the loss
    turn: float  # ties that are a clear rise of the loss
    fewest: int  # rungs that can show one
    earliest: int  # a bottom before this rung says that the first was too high


# The search.
SWEEP, CLIMB = Pace(4.0, 1 / 4, 5.0, 5.5, 8, 2), Pace(1.2, 1 / 8, 12.0, 2.0, 4, 6)
HORIZON = 2.5  # patiences, which stand in for a budget that is not given
LEAST_BUDGET, SEARCH_SHARE = 72, 0.45  # that has a search, and the most of one that it may take
RUNG_SHARE, RUNG_POWER = 1 / 9, 2 / 3  # a climb's rung is that share of that power of the budget
LONGEST_RUNG, MOST_RUNGS = 2048, 64
FIRST_LOSSES, NOISE_LOSSES = 6, 24  # that give the start; earlier ones that help give the noise
FEW_LOSSES = 5  # whose noise is taken for twice what they show
TIE_SHARE, TIE_ERRORS = 0.02, 1.7  # levels tie within this share of the fall, or standard errors
WIDEST_TIE, WIDEST_SHARE = 5.0, 0.25  # standard errors, and of a clear fall, to place the bottom
SETTLED_RUNGS, VALLEY_RUNGS = 12, 3  # at one level after a fall, which are a turn; those that count
PREFERENCE = 1.0  # for higher rates without one, in ties a decade
MARGIN, MARGIN_STEPS = 3.1, 12  # decades under the bottom, times the root of at least those steps
LEEWAY = 1.7  # times the chosen rate, from which weights can be kept without a new low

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
BLOCK, BLOCKS = 64, 64  # the most losses in one, and the fewest blocks in a budget
RECENT = 5  # blocks that give the present level
CLEAR = 4.5  # deviations of a level that are not noise
RELAPSE = 0.5  # the share of its fall that a run may not lose
YOUTH = 0.25  # the share of the budget in which weights worse than the first are not trusted
LEARNT = 2.0  # standard errors of a clear fall
SNAPSHOT_BLOCKS, SNAPSHOT_STEPS = 8, 256  # the most between snapshots
UNREAD = 32  # the most losses that wait on a GPU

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
