"""Times every public function through each kind of input, beside the fastest peer."""

import argparse
import re
import time
from typing import NamedTuple

from bench.conftest import REST_SECONDS, duration, seconds
from bench.sweep import monitors, series, weights

TURN_SECONDS = 0.002
ROUNDS = 5


class Cell(NamedTuple):
    ratio: float
    kind: str
    size: int
    ours: float
    peer: str


def timed(contestants, rest):
    """The least seconds for a call of each. They take turns, and those far behind drop out."""
    for function in contestants.values():
        function()  # compiles
    first = {name: seconds(function) for name, function in contestants.items()}
    best_peer = min(taken for name, taken in first.items() if name != "ours")
    times = {name: [] for name in first if name == "ours" or first[name] < 10 * best_peer}
    for _ in range(ROUNDS):
        for name, taken in times.items():
            if rest:
                time.sleep(REST_SECONDS)
                contestants[name]()
            calls = int(TURN_SECONDS / min([first[name], *taken])) + 1
            taken.append(seconds(contestants[name], calls))
    return {name: min(taken) for name, taken in times.items()}


def cell(work, kind, size):
    ours, peers = work.contestants(work.kinds[kind], size)
    times = timed({"ours": ours, **peers}, size >= work.threaded_from)
    taken, peer = times.pop("ours"), min(times, key=times.get)
    return Cell(times[peer] / taken, kind, size, taken / work.calls, peer)


def shown(ratio):
    figure = f"{ratio:.{2 if ratio < 1.1 else 1 if ratio < 10 else 0}f}x"
    return f"**{figure}**" if ratio < 1 else figure


def summary(label, cells):
    plain, worst = [each for each in cells if each.kind == cells[0].kind], min(cells)
    peers = ", ".join(dict.fromkeys(each.peer for each in plain))
    ends = dict.fromkeys((plain[0], plain[-1]))
    ratios = "; ".join(f"{shown(each.ratio)} ({duration(each.ours)})" for each in ends)
    return f"| {label} | {peers} | {ratios} | {shown(worst.ratio)}: {worst.kind}, {worst.size:,} |"


def main():
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("work", nargs="?", default="", help="a pattern for the rows to time")
    parser.add_argument("--kind", default="", help="a pattern for the kinds of input to time")
    parser.add_argument("--cells", action="store_true", help="print every kind and size too")
    options = parser.parse_args()
    print("| work | peer | plain input: small; large | worst input and size |")
    print("| --- | --- | --- | --- |")
    for label, work in (series.WORK | monitors.WORK | weights.WORK).items():
        kinds = [kind for kind in work.kinds if re.search(options.kind, kind)]
        if kinds and re.search(options.work, label):
            rows = {kind: [cell(work, kind, size) for size in work.sizes] for kind in kinds}
            print(summary(label, [each for row in rows.values() for each in row]))
            for kind, row in rows.items() if options.cells else ():
                print(f"| | {kind} | {'; '.join(map(in_full, row))} | |")


def in_full(cell):
    return f"{cell.size:,}: {shown(cell.ratio)} {cell.peer} ({duration(cell.ours)})"


if __name__ == "__main__":
    main()
