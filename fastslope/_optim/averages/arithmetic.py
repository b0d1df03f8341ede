"""The arithmetic of a running average, on symbols.

In float32, one accumulator stalls once its rate falls below the rounding error. So `recent`
averages one block of snapshots only, and at the end of each block is folded into `earlier`, which
is float64. Other updates touch no more memory than a plain average would.
"""

from typing import Any

from fastslope import ops
from fastslope._compile.trace import Symbol, call
from fastslope._fused.layout import working
from fastslope._fused.operands import ARGUMENT, Cell, Element
from fastslope._fused.plan import Plan, Sweep
from fastslope._optim.pipeline import Averaging, both, flushed

BLOCK = 64  # part of the state format

_UPDATES = Cell("average_counters", 0)
_START, _EVERY, _DECAY, _CORRECTED = (Cell("average_settings", index) for index in range(4))


def _floor(x: Any) -> Any:
    return call("floor", x)


def _snapshots(updates: Any) -> Any:
    return _floor(ops.maximum(updates - _START, 0) / _EVERY)


def _share(last: Any, count: Any) -> Any:
    """The weight of the `last` snapshots in an average of `count`."""
    mass = 1 - _DECAY**last
    exponential = ops.where(_CORRECTED, mass / (1 - _DECAY**count), mass)
    return ops.where(count <= last, 1, ops.where(_DECAY < 1, exponential, last / count))


def _in_block(count: Symbol, real: str) -> Any:
    """How many of `count` snapshots `recent` covers. In float64 there is one endless block."""
    return count if real == "float64" else count - BLOCK * _floor((count - 1) / BLOCK)


def _towards(old: Any, new: Any, share: Any, real: str) -> Any:
    return ops.where(share >= 1, new, flushed(old + (new - old) * share, real))


def _folded(count: Symbol, real: str) -> Any:
    recent = Element("recent", real)
    if real == "float64":
        return recent
    earlier = Element("earlier", "float64")
    return _towards(earlier, recent, _share(_in_block(count, real), count), "float64")


def averaging(dtype: str, go: Any, window: int | None, always_due: bool) -> Averaging:
    real, count = working(dtype), _snapshots(_UPDATES + 1)
    due = always_due or count > _snapshots(_UPDATES)
    counts = [(_UPDATES, _UPDATES + go)]
    if window is not None:
        slot = Element("snapshots", real, _ring_row(count, window))
        return Averaging(due, lambda w: [(slot, w)], [], counts)
    recent, in_block = Element("recent", real), _in_block(count, real)
    rate = _share(1, count) / _share(in_block, count)
    ends_block = real != "float64" and both(both(go, due), in_block == BLOCK)
    fold = Sweep(ends_block, "float64", [(Element("earlier", "float64"), _folded(count, real))])
    return Averaging(due, lambda w: [(recent, _towards(recent, w, rate, real))], [fold], counts)


def _ring_row(count: Any, window: int) -> Any:
    """Where the `count`th snapshot goes."""
    return count - 1 - window * _floor((count - 1) / window)


def update_plans(window: int | None, always_due: bool, dtype: str, given: str) -> list[Plan]:
    due, stores, afterwards, counts = averaging(dtype, True, window, always_due)
    sweep = Sweep(due, working(dtype), stores(Element("weights", given)))
    return [Plan([sweep, *afterwards], counts)]


def read_plans(window: int | None, dtype: str, out: str) -> list[Plan]:
    """Writes the average to "weights". With a window, run it on 1, 2, ... for each snapshot."""
    real, count, target = working(dtype), _snapshots(_UPDATES), Element("weights", out)
    earlier = Element("earlier", "float64")
    if window is not None:
        kept = ops.minimum(count, window)
        snapshot = Element("snapshots", real, _ring_row(count - kept + ARGUMENT, window))
        mean = _towards(earlier, snapshot, _share(1, ARGUMENT), "float64")
        sweeps = [
            Sweep(kept > ARGUMENT, "float64", [(earlier, mean)]),
            Sweep(kept == ARGUMENT, "float64", [(target, mean)]),
        ]
        return [Plan(sweeps)]
    if real == "float64":
        return [Plan([Sweep(True, real, [(target, _folded(count, real))])])]
    just_folded = _in_block(count, real) == BLOCK
    value = ops.where(just_folded, earlier, _folded(count, real))
    return [Plan([Sweep(True, "float64", [(target, value)])])]
