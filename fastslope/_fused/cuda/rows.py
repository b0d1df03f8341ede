"""Plans on some rows of an array, on a GPU: a thread for each element that is touched."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fastslope._compile.cuda.program import C_TYPES, Program
from fastslope._core.devices import Array
from fastslope._fused.cuda.update_source import statements
from fastslope._fused.plan import Access, Loop, Plan
from fastslope._fused.table import Table

_FOR_EACH_BLOCK, _MOST_BLOCKS = 2**10, 2**11


def source(plan: Plan, columns: Sequence[str]) -> str:
    """The function `work`, which kernels/rows.cu calls."""
    lines = [
        '#include "update.cuh"',
        "DEVICE void work(const i64* row, i64 grad_at, const i64* rows, i64 count, i64 width,",
        "                 double argument, double* sums) {",
        *(f"const i64 {name}_at = row[{index}];" for index, name in enumerate(columns)),
        *(f"auto {name} = ({dtype}*){name}_at;" for name, dtype in plan.cells.items()),
        *(f"const auto {name} = {text};" for name, text, _ in plan.scalars),
        *(line for loop in plan.loops for line in _loop(loop, plan.noise)),
        "}",
    ]
    return "\n".join(lines)


def _loop(loop: Loop, noise: Sequence[str]) -> Iterator[str]:
    yield f"if ({loop.when}) {{"
    for name, scalar, boolean in loop.constants:
        yield f"const {'bool' if boolean else loop.real} {name} = {scalar};"
    for index, store in enumerate(loop.rounded):
        yield f"const u32 {store.operand}_key = noise_key({', '.join(noise)}, index_at, {index});"
    yield "for (i64 n = thread_in_grid(); n < count * width; n += threads_in_grid()) {"
    yield "if (rows[n / width] < 0) continue;"
    yield "const i64 i = rows[n / width] * width + n % width;"
    yield from statements(loop, _element, "i", [store.operand for store in loop.rounded])
    yield "}}"


def _element(access: Access) -> str:
    index = "n" if access.operand == "grad" else "i"
    return f"(({C_TYPES[access.dtype]}*){access.operand}_at)[{index}]"


@functools.cache
def program(work: str, real: str) -> Program:
    return Program("rows.cu", work, {"Real": real})


class RowLaunch:
    def __init__(
        self, table: Table, index: int, plans: Sequence[Plan], real: str, totals: Array
    ) -> None:
        self._device: Any = table.device
        self._row = self._device.xp.asarray(table.rows[index])
        self._programs = [program(source(plan, table.columns), real) for plan in plans]
        self._totals = [totals if plan.sums else None for plan in plans]

    def bind(self, indices: Array, values: Array, height: int) -> list[Any]:
        device, xp, (count, width) = self._device, self._device.xp, values.shape
        indices, rows, summed = indices.copy(), xp.empty(count, np.int64), xp.empty_like(values)
        blocks = min(-(-values.size // _FOR_EACH_BLOCK), _MOST_BLOCKS)
        sizes = xp.argsort(indices), count, width, height
        self._programs[-1].launch(device, "sum_rows", blocks, indices, *sizes, values, rows, summed)
        arguments = self._row, summed, rows, count, width
        return [
            _Launch(device, built.bind(device, "update_rows", blocks, *arguments), blocks, totals)
            for built, totals in zip(self._programs, self._totals, strict=True)
        ]


class _Launch:
    def __init__(self, device: Any, launch: Any, blocks: int, totals: Array | None) -> None:
        self._device, self._launch, self._blocks, self._totals = device, launch, blocks, totals

    def run(self, argument: float, source: Any) -> None:
        with self._device.active(source):
            if self._totals is None:
                self._launch(argument, None)
            else:
                partials = self._device.xp.empty((self._blocks, 2), np.float64)
                self._launch(argument, partials)
                self._totals += partials.sum(axis=0)
