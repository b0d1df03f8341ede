"""The `race` fixture, which times us and the peers in turns, and the table of ratios."""

import statistics
import time
from dataclasses import dataclass

import pytest

TURN_SECONDS = 0.02
# Thread pools spin for a while after their work, and would slow whoever runs next.
REST_SECONDS = 0.01


@dataclass
class Row:
    label: str
    ours: float
    peers: dict
    target: float | None


ROWS = []
HEADING = ("| work | fastslope | ratio | target | peers |", "| --- | --- | --- | --- | --- |")


def repeated(function, count):
    for _ in range(count):
        function()


def seconds(function, count=1):
    start = time.perf_counter()
    repeated(function, count)
    return (time.perf_counter() - start) / count


def calls_per_turn(function):
    function()  # compiles
    return max(1, int(TURN_SECONDS / seconds(function)))


@pytest.fixture
def race(benchmark):
    """race(label, ours, {name: peer}, target=None, per=1): medians of seconds a call, over `per`.

    The ratio is to the fastest peer. A peer named in brackets is shown but left out of it.
    """

    def run(label, ours, peers, *, target=None, per=1, rounds=9, rest=REST_SECONDS):
        counts = {name: calls_per_turn(peer) for name, peer in peers.items()}
        our_count = calls_per_turn(ours)
        times = {name: [] for name in peers}

        def settle(function, count):
            time.sleep(rest)
            repeated(function, count // 2)

        def peers_turn():
            for name, peer in peers.items():
                settle(peer, counts[name])
                times[name].append(seconds(peer, counts[name]) / per)
            settle(ours, our_count)

        benchmark.pedantic(lambda: repeated(ours, our_count), setup=peers_turn, rounds=rounds)
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        row = Row(label, benchmark.stats["median"] / our_count / per, medians, target)
        benchmark.extra_info.update(vars(row))
        ROWS.append(row)
        return row

    return run


def duration(value):
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if value >= scale:
            return f"{value / scale:.3g} {unit}"
    return f"{value / 1e-9:.3g} ns"


def describe(row):
    ratio = min(taken for name, taken in row.peers.items() if name[0] != "(") / row.ours
    target = "" if row.target is None else f"{row.target:g}x{' MISSED' * (ratio < row.target)}"
    peers = ", ".join(
        f"{name} {duration(taken)} ({taken / row.ours:.2f}x)" for name, taken in row.peers.items()
    )
    return f"| {row.label} | {duration(row.ours)} | {ratio:.2f}x | {target} | {peers} |"


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if ROWS:
        terminalreporter.section("ratio to the fastest peer (above 1 is faster)")
        for line in (*HEADING, *map(describe, ROWS)):
            terminalreporter.line(line)
