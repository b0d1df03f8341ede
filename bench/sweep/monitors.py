"""Streams and controllers. A size is a window, or how many values come at once."""

import itertools
from functools import partial

import numpy as np
import torch
from river import stats

import fastslope as fs
from bench import by_hand
from bench.by_hand import RawSums
from bench.sweep.kinds import ONE_SERIES, SCALARS, Work
from bench.sweep.series import SIZES, curve

STEPS = 257
WINDOWS = (23, 1_409, 30_011)


def stepping(contestants, sizes=WINDOWS, kinds=SCALARS):
    """`contestants(size)` gives loops over values. A peer's are first made floats, as it goes."""

    def loops(kind, size):
        ours, peers = contestants(size)
        values = list(map(kind.make, curve(STEPS).tolist()))
        floats = (lambda: values) if kind.number is None else partial(map, kind.number, values)
        return partial(ours, values), {n: lambda p=p: p(floats()) for n, p in peers.items()}

    return Work(loops, kinds, sizes, STEPS)


def filled(running):
    running.extend(curve(running.window))
    return running


def pushes(push):
    def loop(values):
        for value in values:
            push(value)

    return loop


def probabilities(running, values):
    for value in values:
        running.push(value)
        _ = running.p_decreasing


def raw_sums(running, values):
    for value in values:
        running.push(value)
        running.p_decreasing()


def push_alone(window):
    return pushes(fs.RunningTrend(window).push), {"raw sums": pushes(RawSums().push)}


def push_and_read(window):
    ours = partial(probabilities, filled(fs.RunningTrend(window)))
    return ours, {"raw sums": partial(raw_sums, RawSums())}


def push_and_trend(window):
    running = filled(fs.RunningTrend(window))

    def ours(values):
        for value in values:
            running.push(value)
            running.trend()

    return ours, {"raw sums": partial(raw_sums, RawSums())}


def push_at(window):
    running, sums, clock = fs.RunningTrend(window), RawSums(), itertools.count(0.0, 0.37)
    running.extend(curve(window), np.arange(-window, 0))

    def ours(values):
        for value, x in zip(values, clock, strict=False):
            running.push(value, x)
            _ = running.p_decreasing

    def peer(values):
        for value, x in zip(values, clock, strict=False):
            sums.push_at(value, x)
            sums.p_at_positions()

    return ours, {"raw sums": peer}


def refitting(fit, **options):
    """No running sums can do this, so the peer fits its window anew."""

    def contestants(window):
        buffer = curve(window)

        def peer(values):
            for value in values:
                buffer[:-1], buffer[-1] = buffer[1:], value
                fit(buffer)

        return partial(probabilities, filled(fs.RunningTrend(window, **options))), {"NumPy": peer}

    return stepping(contestants, WINDOWS[:2])


def quantiles(window):
    running, theirs = filled(fs.RunningQuantile(0.9, window)), stats.RollingQuantile(0.9, window)
    pushes(theirs.update)(curve(window).tolist())

    def ours(values):
        for value in values:
            running.push(value)
            _ = running.value

    def peer(values):
        for value in values:
            theirs.update(value)
            theirs.get()

    return ours, {"river": peer}


def many_series(kind, count):
    running, sums = fs.RunningTrend(series=count), RawSums()
    steps = [kind.make(row) for row in curve(count, 16)]
    pushes(sums.push)(curve(count, 3))

    def peer():
        for values in steps:
            sums.push(kind.array(values))
            sums.p_of_each()

    return partial(probabilities, running, steps), {"NumPy": peer}


def reduce_on_plateau(patience=2000):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)


def scheduler(patience=2000):
    """With no floor it never stops, and on these losses it drops in most windows."""
    return fs.PlateauScheduler(1.0, patience=patience, factor=0.999, min_lr=0)


def controller(make, sizes=WINDOWS):
    def contestants(size):
        return pushes(make(size).step), {"torch": pushes(reduce_on_plateau(size).step)}

    return stepping(contestants, sizes)


def autopilot(size):
    return fs.Autopilot(fs.Adam(np.zeros(size, np.float32)), steps=10**7)


def extending(make, read, name, peer):
    """`peer(array, listed)` is given the functions that convert the values."""

    def contestants(kind, size):
        y, running, theirs = kind.make(curve(size)), make(), peer()
        listed = kind.listed or (lambda y: kind.array(y).tolist())
        convert = kind.array if name == "NumPy" else listed

        def ours():
            running.extend(y)
            return read and getattr(running, read)

        return ours, {name: lambda: theirs(convert(y))}

    return Work(contestants, ONE_SERIES, (*SIZES[:2], SIZES[2] if name == "NumPy" else 30_011))


def summing():
    sums = RawSums()
    return lambda y: (sums.extend(y), sums.p_decreasing())


def selecting(window=WINDOWS[1]):
    latest = curve(window)

    def extend(y):
        nonlocal latest
        latest = np.concatenate((latest, y[-window:]))[-window:]
        return np.partition(latest, rank := int((window - 1) * 0.9 + 0.5))[rank]

    return extend


def plateaus():
    return pushes(reduce_on_plateau().step)


def making(make, window):
    """With the first value, for which a monitor puts off some work."""
    if make is scheduler:
        return lambda: make(window).step(1.0), {
            "torch": lambda: reduce_on_plateau(window).step(1.0)
        }
    return lambda: make(window).push(1.0), {
        "river": lambda: stats.RollingQuantile(0.9, window).update(1.0)
    }


def merging(kind, size):
    """Two pieces are summarised, as by two workers, and joined."""
    pieces = curve(size, 2)

    def ours():
        first, second = fs.RunningTrend(), fs.RunningTrend()
        first.extend(pieces[0]), second.extend(pieces[1])
        return first.merge(second).p_decreasing

    def peer():
        sums = RawSums()
        sums.extend(pieces[0]), sums.extend(pieces[1])
        return sums.p_decreasing()

    return ours, {"NumPy": peer}


MAKERS = {
    "RunningQuantile": partial(fs.RunningQuantile, 0.9),
    "RunningTrend": fs.RunningTrend,
    "PlateauScheduler": scheduler,
}
WORK = {
    "`RunningTrend.push`": stepping(push_alone),
    "`push` and `p_decreasing`": stepping(push_and_read),
    "`push` and `trend()`": stepping(push_and_trend),
    "`push` with `x`, and a read": stepping(push_at),
    "`push` and a read, trimmed": refitting(by_hand.trimmed_fit, quantile_discard=0.1),
    "`push` and a read, correlated": refitting(by_hand.fit_of_blocks, correlated=True),
    "`push` and a read of many `series`": Work(many_series, ONE_SERIES, (7, 2_311), 16),
    "`RunningTrend.extend` and a read": extending(
        fs.RunningTrend, "p_decreasing", "NumPy", summing
    ),
    "two new streams, `extend` and `merge`": Work(merging, {"float64": None}, SIZES),
    "`RunningQuantile.push` and `value`": stepping(quantiles),
    "`RunningQuantile.extend` and `value`": extending(
        partial(fs.RunningQuantile, 0.9, WINDOWS[1]), "value", "NumPy", selecting
    ),
    "`PlateauScheduler.step`": controller(scheduler, (11, *WINDOWS[1:])),
    "`PlateauScheduler.extend`": extending(scheduler, None, "torch", plateaus),
    "`DivergenceDetector.step`": controller(lambda n: fs.DivergenceDetector(window=n), WINDOWS[:2]),
    "`DivergenceDetector.extend`": extending(fs.DivergenceDetector, None, "torch", plateaus),
    "`Autopilot.step`": controller(autopilot, WINDOWS[1:2]),
    "making a monitor": Work(making, MAKERS, WINDOWS),
}
