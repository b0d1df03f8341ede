"""A step, written once: scale, clip, decay, the rule, the average and the zeroing of gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastslope import ops
from fastslope._compile.trace import Symbol
from fastslope._fused.layout import working
from fastslope._fused.operands import Cell, Element, Given
from fastslope._fused.plan import Plan, Sweep
from fastslope._optim import norm

# Each array has its own copy of every count, so that arrays need not wait for one another.
SKIPPED_STEPS, APPLIED, GRAD_NORM, REPORTS = range(4)


class Averaging(NamedTuple):
    """An average's part in a step: its `stores` if `due`, its own later sweeps, its counts."""

    due: Any
    stores: Callable[[Symbol], list[tuple[Element, Any]]]
    afterwards: list[Sweep]
    counts: list[tuple[Cell, Any]]


class Step(NamedTuple):
    """What an optimizer contributes. Each option is a symbol, or a plain 0 or None if off."""

    dtype: str
    rule: Callable[[Any, Any, Any], tuple[Any, list[tuple[Element, Any]]]]  # from w, g and t
    inputs: Sequence[Element]
    gradient: Any
    options: Mapping[str, Any]
    decoupled: bool
    updates: Cell  # counts the steps at which this array had a gradient
    measures: bool
    portion: Cell | None  # how much of this array's gradient counts towards the norm
    optional: bool
    sparse: bool  # then `row_plans` update the array, and `plans` only count and average
    zero_grad: bool
    averaging: Callable[[Any], Averaging] | None  # from whether the step goes ahead


def plans(step: Step) -> list[Plan]:
    """The read-only pass that measures the gradient, if an option needs it, then the update."""
    real, go, stores = working(step.dtype), _goes_ahead(step), _update(step)
    present = Given(step.inputs[0].operand) if step.optional else True
    moves, steps = both(go, present), Cell("steps", 0)
    skipped, applied, grad_norm = (Cell("reports", index) for index in range(REPORTS))
    counts = [(step.updates, step.updates + (go if step.sparse else moves))]
    counts += [(steps, steps + go), (applied, go)]
    counts += [(grad_norm, norm.value()), (skipped, skipped + no(go))] if step.measures else []
    zeros = [(element, 0.0) for element in step.inputs if step.zero_grad]
    sweeps = [Sweep(moves, real, zeros + stores)]
    if step.averaging is not None:
        due, averaged, afterwards, more = step.averaging(go)
        average = averaged(Element("weights", step.dtype))  # as stored, after any rounding
        sweeps = [
            Sweep(both(moves, due), real, zeros + stores, then=average),
            Sweep(both(moves, no(due)), real, zeros + stores),
            Sweep(both(both(go, due), no(present)), real, average),
            *afterwards,
        ]
        counts += more
    if zeros:  # or a gradient that is accumulated into would stay non-finite for ever
        sweeps.append(Sweep(both(no(go), present), real, zeros))
    return [*_measure(step, present), Plan(sweeps, counts, (step.options["seed"], step.updates))]


def row_plans(step: Step) -> list[Plan]:
    """The same two passes over the rows that a sparse gradient touches."""
    sweep = Sweep(_goes_ahead(step), working(step.dtype), _update(step))
    return [*_measure(step, True), Plan([sweep], noise=(step.options["seed"], step.updates))]


def _measure(step: Step, present: Any) -> list[Plan]:
    g, real = step.gradient, working(step.dtype)
    counted = g if step.portion is None else g * ops.sqrt(step.portion)
    return [Plan([Sweep(present, real, squares=norm.terms(counted, real))])] * step.measures


def _goes_ahead(step: Step) -> Any:
    return norm.is_finite() if step.options["skip_nonfinite"] else True


def _update(step: Step) -> list[tuple[Element, Any]]:
    options, g = step.options, step.gradient
    w = weights = Element("weights", step.dtype)
    if options["clip_norm"] is not None:
        g = norm.clipped(g, options["clip_norm"])
    if options["weight_decay"] and step.decoupled:
        w = w * (1 - options["lr"] * options["weight_decay"])
    elif options["weight_decay"]:
        g = g + options["weight_decay"] * w
    w, moments = step.rule(w, g, step.updates + 1)
    return [*((to, flushed(new, to.dtype)) for to, new in moments), (weights, w)]


def both(a: Any, b: Any) -> Any:
    """`a & b`, decided now if either is known."""
    if a is False or b is False:
        return False
    return b if a is True else a if b is True else a & b


def no(condition: Any) -> Any:
    return not condition if isinstance(condition, bool) else ~condition


def flushed(value: Any, dtype: str) -> Any:
    """Decaying state would turn subnormal and stay so, which makes a CPU several times slower."""
    return ops.where(abs(value) < float(np.finfo(working(dtype)).tiny), 0.0, value)
