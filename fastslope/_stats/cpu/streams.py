"""The memory of streams: what `record.STORE` points to, and how it is saved and loaded."""

import functools
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastslope._compile.bound import bound
from fastslope._core.devices import CPU, Device
from fastslope._core.state import State
from fastslope._stats import store as shared
from fastslope._stats.cpu import edges, heaps, rolling, select, tree
from fastslope._stats.cpu import stream_kernels as kernels
from fastslope._stats.cpu.record import ARRAYS, STORE
from fastslope._stats.cpu.summarise import LARGEST, Tables
from fastslope._stats.store import Design
from fastslope._stats.trend import ALL_FIELDS

_NO_POSITIONS = np.empty(0)
_MANY_SERIES = 16


class Store(shared.Store):
    """Each change is one kernel call, or one statement that swaps in a record and its arrays."""

    layout = STORE

    def __init__(self, device: Device, design: Design) -> None:
        super().__init__(device, design)
        self._record, self._linked = np.zeros(1, self.layout), False
        self.address, self._count = self._record.ctypes.data, self._record["count"].data
        self._results: np.ndarray = np.empty((10 + design.correlated, design.series))
        self._reader = _reader_for(design)
        unpack = struct.Struct(f"2q{len(self._results) - 2}d").unpack
        # What the reader has last found for all the fields of a single series.
        self.last_trend = functools.partial(unpack, self._results.data)
        self._arrays: dict[str, np.ndarray] = {}

    def push(self, value: Any, x: float | None) -> None:
        if type(value) is not float:
            self.extend(value[:, None], None if x is None else np.array([x]))
            return
        entry, point = (kernels.PUSH, (value,)) if x is None else (kernels.PUSH_AT, (value, x))
        while entry.call(self.address, *point):
            self._require_positions(x is not None)
            self.make_room()

    def extend(self, values: np.ndarray, x: np.ndarray | None) -> None:
        xs = _NO_POSITIONS if x is None else np.array(x)
        values = values if values.flags.aligned else values.copy()
        while kernels.extend(values, xs, self.address):
            self._require_positions(x is not None)
            self.make_room(values.shape[1])

    def _require_positions(self, given: bool) -> None:
        if given != (self.origin is not None):
            raise RuntimeError("another thread changed this stream's kind of x during a push")

    def make_room(self, extra: int = 1) -> None:
        """For that many more steps. The caller tries again until there is."""
        if self.design.totals:
            self._record["fold"] = kernels.FOLD.address
        elif self.count() + extra > self._record["limit"].item():
            old, state = self._arrays, self._state()
            fields, arrays = self._laid_out(state, extra)
            if self._arrays is old and self._count[0] == state["count"]:  # no other thread was here
                self._record[0], self._arrays = fields, arrays

    def count(self) -> int:
        return self._count[0]

    def clear(self, origin: Any = None) -> None:
        if origin is not None or kernels.CLEAR.call(self.address):
            super().clear(origin)

    def cutoffs(self) -> np.ndarray:
        kernels.QUANTILES.call(self.address, 0)
        return self._results[0].copy()

    def trends(self) -> Tables:
        self._reader.call(self.address, ALL_FIELDS)
        return self._results[:2].view(np.int64).copy(), self._results[2:].copy()

    def bound(self, name: str) -> Callable[..., Any]:
        """The quickest way for Python to call the kernel "push", "push_at" or "read"."""
        return bound(self._entries()[name], self.address)

    def linked(self) -> tuple[int, Any]:
        """For `_enter_compiled`: the record gets the addresses of its kernels."""
        if not self._linked:
            for name, entry in self._entries().items():
                self._record[name] = entry.address
            self._linked = True
        return self.address, self

    def _entries(self) -> dict[str, Any]:
        entries = {"push": kernels.PUSH, "push_at": kernels.PUSH_AT, "clear": kernels.CLEAR}
        return {**entries, "read": self._reader}

    def _state(self) -> State:
        arrays, fields = self._arrays, self._record[0].copy()
        count, waiting = int(fields["count"]), int(fields["count"] - fields["folded"])
        state = {"count": count, "values": shared.in_order(arrays["ring"], waiting)}
        if "xs" in arrays:
            state |= shared.positions_state(shared.in_order(arrays["xs"], waiting), self.origin)
        if self.design.totals:
            return {**state, "lines": arrays["lines"].copy()}
        # Where many values tie, the ceiling decides the order of a sum, and so its last bit.
        if "trimmed" in arrays:
            return {**state, "ceilings": arrays["trimmed"][:, 0, tree.CEILING].copy()}
        return {**state, "ceilings": np.full(self.design.series, LARGEST)}

    def _load(self, state: State) -> None:
        (fields, arrays), origin = self._laid_out(state, 0), shared.origin_of(state)
        self._record[0], self._arrays, self.origin = fields, arrays, origin

    def _laid_out(self, state: State, extra: int, **more: Any) -> tuple[Any, dict[str, np.ndarray]]:
        """A record with `more` fields, and its arrays, which have room for `extra` steps."""
        design, origin = self.design, shared.origin_of(state)
        count, values = state["count"], state["values"]
        if design.totals:
            least = 256 if design.series == 1 else 32
            capacity, folded = max(least, values.shape[1]), count - values.shape[1]
        else:
            least, capacity, folded = design.capacity_for(0), design.capacity_for(count + extra), 0
        arrays = self._allocate(capacity, state)
        shared.as_ring(values, count - folded, arrays["ring"])
        if origin is not None:
            arrays["xs"] = shared.as_ring(state["positions"], count - folded, np.empty(capacity))
        edge_rows, edge_size = arrays["edges"].shape if "edges" in arrays else (0, 0)
        fields = {
            **dict.fromkeys(ARRAYS.split(), 0),
            **{name: array.ctypes.data for name, array in arrays.items()},
            "count": count,
            "folded": folded,
            "limit": sys.maxsize if design.window else folded + capacity,
            "capacity": capacity,
            "series": design.series,
            "stride": edges.stride_for(design.window),
            "leaves": tree.leaves_for(capacity),
            "edge_rows": edge_rows,
            "edge_size": edge_size,
            "altered": origin is not None or capacity > least,
            "quantile": design.quantile,
            "origin": origin.at if origin else 0,
            **more,
        }
        kept = dict(zip(self.layout.names or (), self._record.item(), strict=True))
        return tuple((kept | fields).values()), arrays

    def _allocate(self, capacity: int, state: State) -> dict[str, np.ndarray]:
        """Pages that no read ever touches cost nothing."""
        design, series = self.design, self.design.series
        arrays: dict[str, np.ndarray] = {
            "ring": np.empty((series, capacity)),
            "results": self._results,
        }
        if design.ranked:
            arrays |= heaps.allocate(series, capacity)
            arrays["scratch"] = np.empty(select.SAMPLE + capacity)
        if design.ranked and design.fitted:
            arrays["trimmed"] = tree.allocate(series, capacity)
            arrays["trimmed"][:, 0, tree.CEILING] = state["ceilings"]
        if not design.ranked:
            arrays["edges"] = edges.allocate(series, design.window)
            if design.totals:
                arrays["lines"] = state["lines"].copy()
            else:
                arrays["cores"] = tree.allocate(series, capacity)
        if self._reader is kernels.READ_MANY:
            arrays["scratch"] = np.empty(rolling.STAGE_SIZE)
        return arrays


def _reader_for(design: Design) -> Any:
    if not design.fitted:
        return kernels.QUANTILES
    if design.series >= _MANY_SERIES and not (design.ranked or design.correlated):
        return kernels.READ_MANY
    return kernels.trend_reader(design.ranked, design.correlated)


def new_store(device: Device, design: Design) -> Store:
    store = Store(device, design)
    store._load(shared.empty_state(design))
    return store


def joined(design: Design, earlier: State, later: State) -> State:
    """The state of totals that have seen one stream and then the other, on one origin."""
    store = Store(CPU, design)
    store._load(earlier)
    kernels.FOLD.call(store.address)
    lines, (first, second) = store._state()["lines"], map(shared.origin_of, (earlier, later))
    shift = float(second.at - first.at if first and second else earlier["count"])
    kernels.append_lines(np.ascontiguousarray(later["lines"]), shift, lines)
    state = {"count": earlier["count"] + later["count"], "values": later["values"], "lines": lines}
    return state | shared.positions_state(later.get("positions", _NO_POSITIONS) + shift, first)
