"""Launches plans on a GPU. After its first call, a launch neither uploads, allocates nor waits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastslope._compile.cuda.program import Program, Struct
from fastslope._core import gpu
from fastslope._core.devices import Array
from fastslope._fused.cuda.update_source import source, work_bytes
from fastslope._fused.plan import Plan
from fastslope._fused.table import Table

# How many addresses a launch takes by value. The larger fits in 4 KB of kernel parameters.
_FEW, _MANY = 16, 496
# Elements for each block: enough to hide its start, and few enough to fill the device evenly.
_SMALLEST_CHUNK, _LARGEST_CHUNK, _WANTED_BLOCKS = 2**12, 2**13, 2**11
# More blocks than a device holds at once would repeat the arithmetic of the constants in turn.
_MOST_UNPREPARED = 256
_READ_ONLY_FACTOR = 4  # a sum moves far fewer bytes for each element


@functools.cache
def _program(work: str, addresses: int) -> Program:
    return Program("update.cu", work, {"Inputs": _inputs_dtype(addresses)})


@functools.cache
def _inputs_dtype(addresses: int) -> np.dtype[Any]:
    return np.dtype([("addresses", np.int64, (addresses,))])


def _capacity(addresses: int) -> int:
    return _FEW if addresses <= _FEW else _MANY


def program(plan: Plan, table: Table, arrays: int, prepared: bool) -> Program:
    inputs = len(table.inputs)
    return _program(source(plan, table.columns, inputs, prepared), _capacity(arrays * inputs))


class Launch:
    """Runs each plan on its rows of a table. Their sums of squares go to `totals`."""

    def __init__(
        self, table: Table, plans: Sequence[tuple[Plan, list[int]]], totals: Array | None
    ) -> None:
        device: Any = table.device
        self._device, self._addresses, xp = device, table.input_addresses, device.xp
        wanted = 1 << (sum(table.sizes) // _WANTED_BLOCKS).bit_length()
        chunk = min(max(wanted, _SMALLEST_CHUNK), _LARGEST_CHUNK)
        chunk *= 1 if totals is None else _READ_ONLY_FACTOR
        # An empty array still has a block, which advances its counters.
        blocks = np.maximum(-(-np.array(table.sizes) // chunk), 1)
        most, width = _MANY // len(table.inputs), len(table.inputs)
        batches = [
            (plan, np.array(rows[start : start + most]))
            for plan, rows in plans
            for start in range(0, len(rows), most)
        ]
        self._launches, before = [], 0
        rows_on_device = xp.asarray(table.rows)
        partials = None if totals is None else xp.empty(2 * int(blocks.sum()), np.float64)
        for number, (plan, rows) in enumerate(batches, 1):
            firsts = np.cumsum([0, *blocks[rows]])
            grid = int(firsts[-1])
            prepared = grid > _MOST_UNPREPARED and not plan.sums  # a sum has few constants
            code = program(plan, table, len(rows), prepared)
            shared = (
                rows_on_device,
                xp.asarray(np.stack([np.append(rows, 0), firsts], axis=1, dtype=np.int64)),
                len(rows),
                xp.zeros(len(rows) + 1, np.uint32),
                xp.empty((len(rows), work_bytes(plan)), np.uint8) if prepared else None,
            )
            sums = (partials, before, totals if number == len(batches) else None)
            kernels = [code.bind(device, "update", grid, *shared, chunk, *sums)]
            if prepared:
                few = -(-len(rows) // code.threads)
                kernels = [code.bind(device, "prepare", few, *shared), *kernels]
            inputs = Struct(_inputs_dtype(_capacity(len(rows) * width)))
            cells = np.asarray(inputs)["addresses"][0, : len(rows) * width].reshape(-1, width)
            unbroken = rows[-1] - rows[0] == len(rows) - 1  # a slice is much quicker
            chosen = slice(int(rows[0]), int(rows[-1]) + 1) if unbroken else rows
            self._launches.append((kernels, inputs, cells, chosen))
            before += grid

    def run(self, argument: float, source: Any) -> None:
        with self._device.active(source):
            for kernels, inputs, cells, rows in self._launches:
                cells[...] = self._addresses[rows]
                for launch in kernels:
                    launch(inputs, argument)


def is_writable(array: Array, source: Any) -> bool:
    return gpu.is_writable(source)


def as_result(flag: Array) -> Any:
    """What a step returns: the flag itself, so that the host waits only if it is read."""
    return flag
