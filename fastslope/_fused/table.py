"""The addresses that a kernel works on: a row for each array, a column for each operand."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fastslope._fused.layout import Layout, address_of

# An address for each array, or one that all share.
Operands = Mapping[str, Sequence[int] | int]


class Table:
    """The last columns are the `inputs`, which the caller passes anew each time.

    An `idle` array has no elements here, so a kernel only advances its counts.
    """

    def __init__(
        self, layout: Layout, operands: Operands, inputs: Sequence[str], idle: Collection[int] = ()
    ) -> None:
        self.device, self.inputs = layout.device, inputs
        self.sizes = [0 if row in idle else slot.size for row, slot in enumerate(layout.slots)]
        fixed = {"size": self.sizes, "index": range(len(self.sizes)), **operands}
        self.columns = [*fixed, *inputs]
        self.rows = np.zeros((len(self.sizes), len(self.columns)), np.int64)
        for column, values in enumerate(fixed.values()):
            self.rows[:, column] = values
        self.input_addresses = self.rows[:, len(fixed) :]
        self._address = address_of(self.rows)

    def row_address(self, row: int) -> int:
        return self._address + row * self.rows.strides[0]

    def input_cells(self) -> list[int]:
        """Where each input array's address goes: all arrays of the first input, then the next."""
        first = len(self.columns) - len(self.inputs)
        columns, rows = range(first, len(self.columns)), range(len(self.sizes))
        return [self.row_address(row) + 8 * column for column in columns for row in rows]
