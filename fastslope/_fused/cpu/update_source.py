"""Spells a plan as a Python function and compiles it. The cache is keyed on that text."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np

from fastslope import ops
from fastslope._compile import hints, memory
from fastslope._compile.hints import CACHE_LINE
from fastslope._compile.jit import source_digest
from fastslope._fused.buffers import ROW_MULTIPLE
from fastslope._fused.cpu import halves
from fastslope._fused.layout import HALVES, ITEMSIZE
from fastslope._fused.plan import Access, Loop, Plan

ROW_COLUMNS, ROW_SHARES = ("grad", "rows", "count", "width"), 8
_ROWS_AHEAD = 4
_BLOCK, _AHEAD = 64, 1024  # elements

_NAMES = {
    **vars(math),
    **vars(halves),
    **vars(hints),
    **{name: getattr(np, name) for name in ("float32", "float64", "int64", "uint16", "uint32")},
    "INF": math.inf,
    "NOT_A_NUMBER": math.nan,
    "floor": np.floor,
    "fma": ops._fused,
    "where": ops._select,
    "at": memory.at,
    "pointer": memory.pointer,
    "word": memory.word,
    "__name__": __name__,
}


def source(plan: Plan, columns: Sequence[str], large: bool) -> str:
    """A chunk is the address of an array's row in the table, a range, and whether to count.

    `large` arrays do not fit in the cache, so long loops over them fetch ahead.
    """

    def heading(loop: Loop) -> Iterator[str]:
        if not (large and _is_long(loop)):
            yield "for i in range(start, stop):"
            return
        yield f"for first in range(start, stop, {_BLOCK}):"
        for operand, size in _loaded(loop).items():
            for offset in range(_AHEAD * size, (_AHEAD + _BLOCK) * size, CACHE_LINE):
                yield f"    prefetch_line({operand}_at + first * {size} + {offset})"
        yield f"    for i in range(first, min(first + {_BLOCK}, stop)):"

    lines = _body(plan, columns, heading)
    if not (plan.sums or (large and any(map(_is_long, plan.loops)))):
        lines.append("interleave_loops_above()")
    if plan.counts:
        lines += ["if word(chunk, 3):", *(f"    {cell} = {new}" for cell, new in plan.counts)]
    return _function(lines)


def row_source(plan: Plan, columns: Sequence[str]) -> str:
    """For `count` distinct `rows` of one `width`, whose gradients lie end to end.

    A chunk's range is in `ROW_SHARES`ths of them.
    """

    def heading(loop: Loop) -> Iterator[str]:
        yield f"for k in range(count_at * start // {ROW_SHARES}, count_at * stop // {ROW_SHARES}):"
        yield "    first = word(rows_at, k) * width_at"
        yield f"    ahead = word(rows_at, min(k + {_ROWS_AHEAD}, count_at - 1)) * width_at"
        for operand, size in _loaded(loop).items():
            if operand == "grad":
                address = f"grad_at + (k * width_at - first) * {size}"
                yield f"    grad_p = pointer({address}, {loop.real})"
            else:
                yield f"    prefetch({operand}_at + ahead * {size}, width_at * {size})"
        yield "    for i in range(first, first + width_at):"

    return _function(_body(plan, columns, heading))


def _loaded(loop: Loop) -> dict[str, int]:
    """The operands that a loop reads, and the size of their elements."""
    return {line.operand: ITEMSIZE[line.dtype] for line in loop.accesses if not line.stores}


def _is_long(loop: Loop) -> bool:
    """Whether it does so much for each byte that the CPU cannot run far enough ahead by itself."""
    return loop.real == "float32" and len(_loaded(loop)) >= 4


def _function(lines: list[str]) -> str:
    return "(chunk, argument, sums):\n" + "".join(f"    {line}\n" for line in lines)


def _body(plan: Plan, columns: Sequence[str], heading: Callable[[Loop], Any]) -> list[str]:
    lines = ["row, start, stop = word(chunk, 0), word(chunk, 1), word(chunk, 2)"]
    lines += [f"{name}_at = word(row, {index})" for index, name in enumerate(columns)]
    lines += [f"{name} = pointer({name}_at, {dtype})" for name, dtype in plan.cells.items()]
    lines += [f"{name} = {text}" for name, text, _ in plan.scalars]
    for loop in plan.loops:
        inner = _loop(loop, plan.noise, list(heading(loop)))
        lines += [f"if {loop.when}:", *(f"    {line}" for line in inner)]
    return lines


def _loop(loop: Loop, noise: Sequence[str], heading: list[str]) -> Iterator[str]:
    for name, scalar, boolean in loop.constants:
        yield f"{name} = {scalar if boolean else f'{loop.real}({scalar})'}"
    yield from dict.fromkeys(map(_pointer, loop.accesses))
    for index, store in enumerate(loop.rounded if noise else ()):
        yield f"{store.operand}_key = noise_key({', '.join(noise)}, index_at, {index})"
    yield from (f"sum{index} = 0.0" for index in range(len(loop.squares)))
    yield from heading
    indent = " " * (heading[-1].index("for") + 4)
    for line in loop.body:
        if isinstance(line, Access):
            yield f"{indent}{_access(line, loop.real, bool(noise))}"
        else:
            yield f"{indent}{line.name} = {line.text}"
    for index, value in enumerate(loop.squares):
        yield f"{indent}sum{index} = add_square(sum{index}, {value})"
    yield from (f"pointer(sums, float64)[{i}] += sum{i}" for i in range(len(loop.squares)))


def _access(access: Access, real: str, stochastic: bool) -> str:
    operand, dtype, _, value, stores = access
    element = f"{operand}_p[i]"
    if not stores:
        return f"{value} = {real}({f'from_{dtype}({element})' if dtype in HALVES else element})"
    if dtype not in HALVES:
        return f"{element} = {value}"
    rounding = f"{operand}_key, i" if stochastic else "uint32(NEAREST), 0"
    kind = f"{dtype}_moment" if operand.startswith("moment") else dtype
    return f"{element} = to_{kind}(float32({value}), {rounding})"


def _pointer(access: Access) -> str:
    operand, dtype, row, _, _ = access
    pitch = f"(size_at + -size_at % {ROW_MULTIPLE}) * {ITEMSIZE[dtype]}"
    address = f"{operand}_at" if row is None else f"{operand}_at + int64({row}) * {pitch}"
    return f"{operand}_p = pointer({address}, {'uint16' if dtype in HALVES else dtype})"


def defined(text: str) -> Any:
    """The Python function. Numba names its cache files after it."""
    name = f"update_{hashlib.sha256((source_digest() + text).encode()).hexdigest()[:24]}"
    names = dict(_NAMES)
    exec(compile(f"def {name}{text}", __file__, "exec"), names)
    return names[name]


@functools.cache
def compiled(text: str) -> Any:
    try:
        return numba.cfunc(memory.CHUNK, cache=True, error_model="numpy")(defined(text))
    except RuntimeError:  # no folder is writable
        return numba.cfunc(memory.CHUNK, error_model="numpy")(defined(text))
