"""A step, written once: scale, clip, decay, the rule, the average and the zeroing of gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastslope import ops
from fastslope._compile.trace import Symbol
from fastslope._fused.layout import working
from fastslope._fused.operands import Cell, Element, Given
from fastslope._fused.plan import Plan, Sweep

# Each array has its own copy of these, so that arrays need not wait for one another.
STEPS, UPDATES, COUNTERS = range(3)  # state; an array without a gradient misses an update
SKIPPED_STEPS, APPLIED, GRAD_NORM, REPORTS = range(4)

# Squares of float64 gradients above `_HUGE` are summed apart, in units of `HUGE_UNIT`.
_HUGE = 1e140
HUGE_UNIT = 2.0**600


class Averaging(NamedTuple):
    """An average's part in a step: its `stores` if `due`, its own later sweeps, its counts."""

    due: Any
    stores: Callable[[Symbol], list[tuple[Element, Any]]]
    afterwards: list[Sweep]
    counts: list[tuple[Cell, Any]]


class Step(NamedTuple):
    """What an optimizer contributes. Each option is a symbol, or a plain 0 or None if off."""

    rule: Callable[[Any, Any, Any], tuple[Any, list[tuple[Element, Any]]]]  # from w, g and t
    inputs: Sequence[Element]
    gradient: Any
    options: Mapping[str, Any]
    decoupled: bool
    may_be_absent: bool
    zero_grad: bool
    averaging: Callable[[Any], Averaging] | None  # from whether the step goes ahead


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


def plans(step: Step, dtype: str) -> list[Plan]:
    """The read-only pass that measures the gradient, if an option needs it, then the update."""
    options, real = step.options, working(dtype)
    present = Given(step.inputs[0].operand) if step.may_be_absent else True
    steps, updates = (Cell("counters", index) for index in range(COUNTERS))
    skipped, applied, grad_norm = (Cell("reports", index) for index in range(REPORTS))
    go: Any = True
    g, result, counts = step.gradient, [], []
    if options["clip_norm"] is not None or options["skip_nonfinite"]:
        result.append(Plan([Sweep(present, real, squares=_split(g, real))]))
        root, unit = _norm()
        counts.append((grad_norm, root * unit))
        if options["clip_norm"] is not None:
            g = _clipped(g, root, unit, options["clip_norm"])
        if options["skip_nonfinite"]:
            go = ops.isfinite(root)
            counts.append((skipped, skipped + no(go)))
    moves = both(go, present)
    counts += [(steps, steps + go), (updates, updates + moves), (applied, go)]

    w = weights = Element("weights", dtype)
    if options["weight_decay"] and step.decoupled:
        w = w * (1 - options["lr"] * options["weight_decay"])
    elif options["weight_decay"]:
        g = g + options["weight_decay"] * w
    w, moments = step.rule(w, g, updates + 1)
    zeros = [(element, 0.0) for element in step.inputs if step.zero_grad]
    stores = [*zeros, *((to, flushed(new, _narrower(to, real))) for to, new in moments)]
    stores.append((weights, w))

    sweeps = [Sweep(moves, real, stores)]
    if step.averaging is not None:
        due, averaged, afterwards, more = step.averaging(go)
        # A new symbol reads the weights as stored, after any rounding.
        average = averaged(Element("weights", dtype))
        sweeps = [
            Sweep(both(moves, due), real, stores, then=average),
            Sweep(both(moves, no(due)), real, stores),
            Sweep(both(both(go, due), no(present)), real, average),
            *afterwards,
        ]
        counts += more
    if zeros:  # or a gradient that is accumulated into would stay non-finite for ever
        sweeps.append(Sweep(both(no(go), present), real, zeros))
    return [*result, Plan(sweeps, counts, noise=(options["seed"], updates))]


def _narrower(element: Element, real: str) -> str:
    return real if element.dtype == real else "float32"


def _split(g: Symbol, real: str) -> list[Any]:
    if real == "float32":
        return [g]
    huge = abs(g) > _HUGE
    return [ops.where(huge, 0.0, g), ops.where(huge, g, 0.0) * (1 / HUGE_UNIT)]


def _norm() -> tuple[Any, Any]:
    """The gradient's norm is the product of these two, which may itself overflow."""
    usual, huge = Cell("squares", 0), Cell("squares", 1)
    total = ops.where(huge > 0, huge + usual / HUGE_UNIT / HUGE_UNIT, usual)
    return ops.sqrt(total), ops.where(huge > 0, HUGE_UNIT, 1.0)


def _clipped(g: Symbol, root: Any, unit: Any, limit: Any) -> Any:
    """As torch's `clip_grad_norm_`. Two factors, since one might be too small for its dtype."""
    factor = ops.minimum(limit / (root + 1e-6 / unit), unit)
    first = ops.where(factor < 1e-30, 2.0**-64, 1.0)
    return g * (first / unit) * (factor / first)
