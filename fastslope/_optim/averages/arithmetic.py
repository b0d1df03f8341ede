"""The arithmetic of a running average, on symbols.

In float32, one accumulator stalls once its rate falls below the rounding error. So `recent`
averages one block of snapshots only, and at the end of each block is folded into `earlier`, which
is float64. Other updates touch no more memory than a plain average would.

A mass is the sum of some snapshots' weights. Masses are kept, so that the decay may change.
"""

import math
from typing import Any

from fastslope import ops
from fastslope._compile.trace import Symbol, call
from fastslope._fused.layout import working
from fastslope._fused.operands import ARGUMENT, Cell, Element
from fastslope._fused.plan import Plan, Sweep
from fastslope._optim.pipeline import Averaging, both, flushed

BLOCK = 64  # part of the state format

_UPDATES = Cell("average_counters", 0)
_START, _EVERY, _DECAY, _FIRST, _LATER = (Cell("average_settings", index) for index in range(5))
_TOTAL_MASS, _RECENT_MASS = Cell("masses", 0), Cell("masses", 1)


def _floor(x: Any) -> Any:
    return call("floor", x)


def _snapshots(updates: Any) -> Any:
    return _floor(ops.maximum(updates - _START, 0) / _EVERY)


def _in_block(count: Symbol, real: str) -> Any:
    """How many of `count` snapshots `recent` covers. In float64 there is one endless block."""
    return count if real == "float64" else count - BLOCK * _floor((count - 1) / BLOCK)


def _towards(old: Any, new: Any, share: Any, real: str) -> Any:
    finite = ops.where(abs(old) < math.inf, old, 0.0)  # an infinity, as in a mask, must stay one
    return ops.where(share >= 1, new, flushed(old + (new - finite) * share, real))


def _folded(share: Any) -> Any:
    return _towards(Element("earlier", "float64"), Element("recent", "float32"), share, "float64")


def averaging(dtype: str, go: Any, window: int | None, always_due: bool) -> Averaging:
    real, count = working(dtype), _snapshots(_UPDATES + 1)
    due = always_due or count > _snapshots(_UPDATES)
    counts = [(_UPDATES, _UPDATES + go)]
    if window is not None:
        slot = Element("snapshots", real, _ring_row(count, window))
        return Averaging(due, lambda w: [(slot, w)], [], counts)
    recent, in_block, taken = Element("recent", real), _in_block(count, real), both(go, due)
    weight = ops.where(count > 1, _LATER, _FIRST)
    total = _DECAY * _TOTAL_MASS + weight
    mass = ops.where(in_block > 1, _DECAY * _RECENT_MASS, 0.0) + weight
    counts += [
        (cell, ops.where(taken, new, cell))
        for cell, new in ((_TOTAL_MASS, total), (_RECENT_MASS, mass))
    ]
    ends_block = real != "float64" and both(taken, in_block == BLOCK)
    fold = Sweep(ends_block, "float64", [(Element("earlier", "float64"), _folded(mass / total))])
    share = weight / mass
    return Averaging(due, lambda w: [(recent, _towards(recent, w, share, real))], [fold], counts)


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
        mass = ops.where(_DECAY < 1, (1 - _DECAY**ARGUMENT) / (1 - _DECAY), ARGUMENT)
        mean = _towards(earlier, snapshot, 1 / mass, "float64")
        sweeps = [
            Sweep(kept > ARGUMENT, "float64", [(earlier, mean)]),
            Sweep(kept == ARGUMENT, "float64", [(target, mean)]),
        ]
        return [Plan(sweeps)]
    if real == "float64":
        return [Plan([Sweep(True, real, [(target, Element("recent", real))])])]
    just_folded = _in_block(count, real) == BLOCK
    value = ops.where(just_folded, earlier, _folded(_RECENT_MASS / _TOTAL_MASS))
    return [Plan([Sweep(True, "float64", [(target, value)])])]
