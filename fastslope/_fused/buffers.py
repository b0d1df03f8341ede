"""Memory of our own that mirrors a layout, and its passage to and from saved state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastslope._core.devices import Array, Device
from fastslope._core.state import Commit, Saveable, saved_array
from fastslope._fused.layout import ITEMSIZE, Layout, address_of, aligned_zeros, working

# Rows are padded to this many elements, which keeps each aligned in any dtype.
ROW_MULTIPLE = 32


class Buffer(Saveable):
    """Zeros in the shape and memory order of each slot. With `rows`, that many copies of each."""

    def __init__(
        self, name: str, layout: Layout, dtypes: Sequence[str], rows: int | None = None
    ) -> None:
        self.name = name
        self.layout, self.device, self.dtypes, self.rows = layout, layout.device, dtypes, rows
        pitches = [slot.size + -slot.size % ROW_MULTIPLE for slot in layout.slots]
        sizes = [(rows or 1) * p * ITEMSIZE[d] for p, d in zip(pitches, dtypes, strict=True)]
        self.memory = aligned_zeros(self.device, sum(sizes))
        self.addresses, self.bits = [], []
        base, start = address_of(self.memory), 0
        for slot, dtype, pitch, size in zip(layout.slots, dtypes, pitches, sizes, strict=True):
            block = self.memory[start : start + size].view(f"u{ITEMSIZE[dtype]}")
            copies = block if rows is None else block.reshape(rows, pitch)
            self.bits.append(slot.shaped(copies[..., : slot.size]))
            self.addresses.append(base + start)
            start += size

    def twin(self) -> "Buffer":
        return Buffer(self.name, self.layout, self.dtypes, self.rows)

    def laid_out(self, layout: Layout) -> "Buffer":
        """These values, for the same arrays in another order of memory."""
        if layout.slots == self.layout.slots:
            return self
        new = Buffer(self.name, layout, self.dtypes, self.rows)
        for target, bits in zip(new.bits, self.bits, strict=True):
            target[...] = bits
        return new

    def _state(self) -> Any:
        return saved(self.device, self.bits, self.dtypes)

    def _prepare(self, state: Any) -> Commit:
        return loading(self.name, self.layout, self.bits, self.dtypes, state)


class Counters(Saveable):
    """A few numbers for each array. On the device, so that a captured step advances them."""

    def __init__(self, name: str, layout: Layout, count: int, saved_as: Any = np.int64) -> None:
        self.name, self.layout, self.device, self._saved_as = name, layout, layout.device, saved_as
        self.memory = self.device.xp.zeros((len(layout.slots), count), np.float64)
        self.addresses = row_addresses(self.memory)

    def twin(self) -> "Counters":
        return Counters(self.name, self.layout, self.memory.shape[1], self._saved_as)

    def laid_out(self, layout: Layout) -> "Counters":
        return self

    def column(self, index: int) -> list[int]:
        return [address + 8 * index for address in self.addresses]

    def first(self, index: int) -> float:
        return float(self.device.to_host(self.memory[0])[index])

    def _state(self) -> Any:
        return self.device.to_host(self.memory).astype(self._saved_as)

    def _prepare(self, state: Any) -> Commit:
        counts = saved_array(self.name, state, self.memory.shape, self._saved_as)
        if not 0 <= counts.min() <= counts.max() <= 2**52:
            raise ValueError(f"state's {self.name} must be from 0 to 2**52")

        def commit() -> None:
            with self.device.active():
                self.memory[...] = self.device.xp.asarray(counts, np.float64)

        return commit


Part = Buffer | Counters


def row_addresses(array: Array) -> list[int]:
    return (address_of(array) + array.strides[0] * np.arange(len(array))).tolist()


def saved(device: Device, bits: Sequence[Array], dtypes: Sequence[str]) -> list[np.ndarray]:
    """Host copies. Half precision is widened to float32, which is exact and needs no extra."""
    copies = []
    for array, dtype in zip(bits, dtypes, strict=True):
        host = device.to_host(array)
        if dtype == "bfloat16":
            wide = np.array(host, np.uint32, order="C")
            copies.append(np.left_shift(wide, 16, out=wide).view(np.float32))
        else:
            copies.append(np.array(host.view(dtype), working(dtype), order="C"))
    return copies


def loading(
    name: str, layout: Layout, bits: Sequence[Array], dtypes: Sequence[str], arrays: Any
) -> Commit:
    """Checks what `saved` returned, and gives the action that copies it back."""
    if len(arrays) != len(bits):
        raise ValueError(f"state's {name} has {len(arrays)} arrays, but {len(bits)} are needed")
    for index, (target, dtype, array) in enumerate(zip(bits, dtypes, arrays, strict=True)):
        saved_array(layout.structure.label(name, index), array, target.shape, working(dtype))
    device = layout.device

    def commit() -> None:
        with device.active():
            for target, dtype, array in zip(bits, dtypes, arrays, strict=True):
                if dtype == "bfloat16":
                    narrow = np.asarray(array.view(np.uint32) >> 16, np.uint16)
                else:
                    narrow = np.asarray(array, dtype).view(target.dtype)
                target[...] = device.xp.asarray(narrow)

    return commit
