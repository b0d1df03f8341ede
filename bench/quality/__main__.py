"""How good Autopilot's decisions are: python -m bench.quality [options] [suite ...]

The networks need Debian's dataset-fashion-mnist and fortunes, and download a small BERT.
"""

import argparse
import functools
import itertools
import statistics
import sys
from typing import NamedTuple

import joblib
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from bench.quality import methods, networks, small

MAKERS = {m.__name__: m for m in networks.DEVELOPMENT + networks.HELD_ASIDE + small.PROBLEMS}
HELD_ASIDE = [make.__name__ for make in networks.HELD_ASIDE]
NETWORKS = [
    make.__name__ for make in networks.DEVELOPMENT if make is not networks.bert
] + HELD_ASIDE
CASES = list(itertools.product(NETWORKS, ("AdamW", "SGD")))
LONG_CASES = [(name, "AdamW") for name in ("recurrent", "autoencoder", "row_reader", "residual")]
SMALL_CASES = list(itertools.product([make.__name__ for make in small.PROBLEMS], ("Adam", "SGD")))
# Times the tuned rate. They are not whole decades apart, so each search tries other rates.
STARTS = np.logspace(-2, 3, 7).tolist()
PEER_STARTS = STARTS[1::2]
PEERS = ("prodigy", "schedule_free", "dlib_rule", "reduce_on_plateau")


class Suite(NamedTuple):
    cases: list
    steps: int
    pilot: str
    peers: tuple = ()
    reference: str = "linear"
    starts: list = STARTS
    seeds: tuple = (0,)


SUITES = {
    "500": Suite([*CASES, ("bert", "AdamW")], 500, "with_budget", PEERS[:2]),
    "5000": Suite(CASES, 5000, "with_budget", PEERS),
    "30000": Suite(LONG_CASES, 30_000, "with_budget", PEERS[:1]),
    "open": Suite(CASES, 5000, "told_to_finish"),
    "small": Suite(
        SMALL_CASES, 10_000, "piloted", (), "cosine", [0.01, 0.1, 1, 10, 100, 1000], (0, 1, 2)
    ),
}


class Run(NamedTuple):
    method: str
    problem: str
    optimizer: str
    start: float
    ratio: float  # of the final loss to the reference's with the same seed
    steps: int


@functools.cache
def problem_named(name):
    return MAKERS[name]()


def result(method, name, *setting):
    return getattr(methods, method)(methods.Setting(problem_named(name), *setting))


def tuned(losses_at, spacing):
    """The best rate of a grid, which has worse ones two places to either side, and its losses."""
    tried, best = {}, round(-2 / spacing)
    while untried := {best - 2, best - 1, best, best + 1, best + 2} - tried.keys():
        tried |= {place: losses_at(10 ** (place * spacing)) for place in untried}
        best = min(tried, key=lambda place: (sum(tried[place]), place))
    return 10 ** (best * spacing), tried[best]


def measure(suite, name, optimizer, chosen, cached):
    def losses_at(lr):
        return [
            cached(suite.reference, name, optimizer, lr, suite.steps, s)[0] for s in suite.seeds
        ]

    lr, references = tuned(losses_at, 0.25 if suite.reference == "linear" else 0.5)
    print(f"{name}, {optimizer}, {suite.steps:,} steps: tuned rate {lr:.2g}", file=sys.stderr)
    for method in chosen:
        starts = suite.starts if method == suite.pilot else PEER_STARTS
        if method == "prodigy":
            starts = [1] * (optimizer == "AdamW")
        for start, seed in itertools.product(starts, suite.seeds):
            run = result if method == suite.pilot else cached
            loss, steps = run(method, name, optimizer, lr * start, suite.steps, seed)
            yield Run(method, name, optimizer, start, loss / references[seed], steps)


def summary(runs):
    ratios = [run.ratio for run in runs]
    shares = [f"{sum(r <= limit for r in ratios)}/{len(ratios)}" for limit in (1.05, 1.1, 1.15)]
    figures = [
        f"{r:.3f}" if r < 100 else "diverged" for r in (statistics.median(ratios), max(ratios))
    ]
    return [*shares, *figures, f"{statistics.median(run.steps for run in runs):,.0f}"]


def report(title, suite, runs):
    ours = [run for run in runs if run.method == suite.pilot]
    groups = {
        "Autopilot": ours,
        "held aside": [run for run in ours if run.problem in HELD_ASIDE],
        "without burgers": [run for run in ours if run.problem != "burgers"],
        "with AdamW": [run for run in ours if run.optimizer == "AdamW"],
        "from the tuned rate or above": [run for run in ours if run.start >= 1],
        **{peer: [run for run in runs if run.method == peer] for peer in suite.peers},
    }
    for run in ours:
        groups.setdefault(f"{run.problem}, {run.optimizer}", []).append(run)
    header = [title, "within 5%", "10%", "15%", "median", "worst", "median steps"]
    rows = [[label, *summary(group)] for label, group in groups.items() if group]
    print(
        "",
        *(f"| {' | '.join(row)} |" for row in [header, ["---"] * 7, *rows]),
        sep="\n",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"by default all of {', '.join(SUITES)}")
    parser.add_argument("--problems", nargs="+", choices=MAKERS, default=MAKERS, metavar="NAME")
    parser.add_argument("--only", choices=("autopilot", "peers"))
    parser.add_argument("--cache", help="a folder that keeps the references' and peers' results")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite named {', '.join(sorted(unknown))}")
    cached = joblib.Memory(arguments.cache, verbose=0).cache(result)
    torch.set_num_threads(1)
    for title in arguments.suites or SUITES:
        suite = SUITES[title]
        chosen = [suite.pilot] * (arguments.only != "peers")
        chosen += suite.peers * (arguments.only != "autopilot")
        cases = [case for case in suite.cases if case[0] in arguments.problems]
        with threadpool_limits(1), np.errstate(all="ignore"):
            runs = [run for case in cases for run in measure(suite, *case, chosen, cached)]
        report(title, suite, runs)


if __name__ == "__main__":
    main()
