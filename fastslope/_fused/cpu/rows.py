"""Plans on some rows of an array, on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastslope._compile.entry import on_values
from fastslope._fused.cpu.update import Job, threaded_or_not
from fastslope._fused.cpu.update_source import ROW_COLUMNS, ROW_SHARES, compiled, row_source
from fastslope._fused.layout import address_of
from fastslope._fused.plan import Plan
from fastslope._fused.table import Table


@on_values(nogil=True)
def _sum_rows(values: Any, rows: Any, slots: Any, summed: Any) -> int:
    """Moves the distinct `rows` to the front, and counts them. `slots` is an empty hash table."""
    count, last, width = 0, len(slots) - 1, values.shape[1]
    for k in range(len(values)):
        row = rows[k]
        slot = np.int64(np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(24)) & last
        while slots[slot] and rows[slots[slot] - 1] != row:
            slot = (slot + 1) & last
        if slots[slot]:
            into, source = summed[(slots[slot] - 1) * width :], values[k]
            for j in range(width):
                into[j] += source[j]
        else:
            into, source = summed[count * width :], values[k]
            for j in range(width):
                into[j] = source[j]
            rows[count] = row
            slots[slot] = count = count + 1
    return count


class RowLaunch:
    def __init__(
        self, table: Table, index: int, plans: Sequence[Plan], real: str, totals: np.ndarray
    ) -> None:
        self._row = np.array([*table.rows[index], *[0] * len(ROW_COLUMNS)], np.int64)
        self._summed = np.empty(0, real)
        columns = [*table.columns, *ROW_COLUMNS]
        self._launches = [
            _Launch(self._row, compiled(row_source(plan, columns)), totals if plan.sums else None)
            for plan in plans
        ]

    def bind(self, indices: np.ndarray, values: np.ndarray, height: int) -> list[Any]:
        if len(self._summed) < values.size:
            self._summed = np.empty(2 * values.size, values.dtype)
        self._distinct = rows = indices.copy()
        slots = np.zeros(2 << len(rows).bit_length(), np.int64)
        count = _sum_rows(values, rows, slots, self._summed)
        addresses = address_of(self._summed), address_of(rows)
        self._row[-len(ROW_COLUMNS) :] = *addresses, count, values.shape[1]
        return self._launches


class _Launch:
    def __init__(self, row: np.ndarray, function: Any, totals: np.ndarray | None) -> None:
        self._row, self._totals = row, totals
        shares = [[(address_of(row), n, n + 1, 0, function.address)] for n in range(ROW_SHARES)]
        self._job = Job([*shares, []], None)
        self._drivers: dict[int, Any] = {}

    def run(self, argument: float, source: Any) -> None:
        size = 1 << (int(self._row[-2]) * int(self._row[-1])).bit_length()
        if size not in self._drivers:
            self._drivers[size] = threaded_or_not(size // 2)
        self._drivers[size](self._job.address, argument)
        if self._totals is not None:
            self._totals += self._job.totals
