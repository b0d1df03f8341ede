"""How good Autopilot's decisions are: python -m bench.quality [--alone] [problem ...]"""

import argparse
import functools
import itertools
import statistics
import sys
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from bench.quality import methods
from bench.quality.problems import HELD_ASIDE, PROBLEMS

SEEDS = (0, 1, 2)
HIGH, LOW = (1, 10, 100, 1000), (0.1, 0.01)
GRIDS = {"SGD": np.logspace(-2.5, 0.5, 7), "Adam": np.logspace(-3.5, -0.5, 7)}
PATIENCES = (3, 10, 30)
DEFAULT, BEST = "ReduceLROnPlateau, patience 10", "ReduceLROnPlateau, best patience"
METHODS = {
    "Autopilot": methods.autopilot,
    "dlib's rule": methods.dlib_rule,
    **{
        f"ReduceLROnPlateau, patience {n}": functools.partial(methods.reduce_on_plateau, patience=n)
        for n in PATIENCES
    },
    "schedule-free": methods.schedule_free,
}


class Run(NamedTuple):
    method: str
    problem: str
    kind: str
    start: float  # times the tuned rate
    ratio: float  # of the final loss to the reference's with the same seed
    steps: int
    stopped: bool


def tuned(problem, kind):
    """The grid's best rate over all seeds, and its losses."""
    losses = {
        lr: [methods.cosine(problem, kind, lr, seed).loss for seed in SEEDS]
        for lr in GRIDS[kind].tolist()
    }
    best = min(losses, key=lambda lr: sum(losses[lr]))
    assert GRIDS[kind][0] < best < GRIDS[kind][-1], "the best rate is at the grid's edge"
    return best, losses[best]


def measure(name, kind, names):
    problem = PROBLEMS[name]()
    lr, references = tuned(problem, kind)
    print(f"{name}, {kind}: tuned rate {lr:.3g}", file=sys.stderr)
    runs = []
    for method, start, seed in itertools.product(names, HIGH + LOW, SEEDS):
        loss, *ending = METHODS[method](problem, kind, lr * start, seed)
        runs.append(Run(method, name, kind, start, loss / references[seed], *ending))
    plateaus = [select(runs, method=method) for method in names if method.startswith("Reduce")]
    best = max(plateaus, key=merit, default=[])
    return runs + [run._replace(method=BEST) for run in best]


def merit(runs):
    high = [run for run in runs if run.start in HIGH]
    return within(high, 5), -statistics.median(run.ratio for run in high)


def select(runs, starts=HIGH + LOW, **fields):
    return [
        run
        for run in runs
        if run.start in starts and all(getattr(run, name) == v for name, v in fields.items())
    ]


def within(runs, percent):
    return sum(run.ratio <= 1 + percent / 100 for run in runs)


def share(runs, percent=5):
    return f"{within(runs, percent)}/{len(runs)}"


def summary(runs):
    ratios = [run.ratio for run in runs]
    steps = [run.steps for run in runs if run.stopped]
    return [
        share(runs),
        share(runs, 10),
        f"{statistics.median(ratios):.3f}",
        f"{max(ratios):.2f}" if max(ratios) < 1000 else "diverged",
        f"{len(steps)}/{len(runs)}",
        f"{statistics.median(steps):,.0f}" if steps else "",
    ]


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def report(runs, problems):
    shown = ("Autopilot", "dlib's rule", DEFAULT, BEST, "schedule-free")
    by_method = {name: found for name in shown if (found := select(runs, method=name))}
    columns = ["within 5%", "within 10%", "median ratio", "worst", "stopped", "median steps"]
    table(
        "Started at 1, 10, 100 and 1,000 times the tuned rate:",
        ["method", *columns],
        [[name, *summary(select(found, HIGH))] for name, found in by_method.items()],
    )
    starts = sorted(HIGH + LOW)
    table(
        "Within 5%, by starting rate:",
        ["method", *(f"{start:,}×" for start in starts)],
        [
            [name, *(share(select(found, [start])) for start in starts)]
            for name, found in by_method.items()
        ],
    )
    aside = [make.__name__ for make in HELD_ASIDE]
    table(
        "Autopilot by problem, started at 1 to 1,000 times:",
        ["problem", "optimizer", *columns],
        [
            [
                name + " (held aside)" * (name in aside),
                kind,
                *summary(select(by_method["Autopilot"], HIGH, problem=name, kind=kind)),
            ]
            for name, kind in itertools.product(problems, GRIDS)
        ],
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    parser.add_argument("problems", nargs="*", help=f"by default all of {', '.join(PROBLEMS)}")
    parser.add_argument("--alone", action="store_true", help="leave out the other methods")
    arguments = parser.parse_args()
    problems = arguments.problems or list(PROBLEMS)
    if unknown := set(problems) - set(PROBLEMS):
        parser.error(f"there is no problem named {', '.join(sorted(unknown))}")
    names = ["Autopilot"] if arguments.alone else list(METHODS)
    with threadpool_limits(1):
        methods.check_schedule_free(PROBLEMS["digits_linear"]())
        pairs = itertools.product(problems, GRIDS)
        report([run for name, kind in pairs for run in measure(name, kind, names)], problems)


if __name__ == "__main__":
    main()
