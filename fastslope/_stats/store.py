"""What a back end keeps for a stream, and the saved form of it, which all back ends share."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastslope._core import checks
from fastslope._core.devices import Array, Device
from fastslope._core.state import Commit, Saveable, State, saved_array
from fastslope._stats.line import EMPTY
from fastslope._stats.positions import KINDS, LIMIT, Origin, origin_at

MAX_HELD = 1_000_000_000  # values in all the windows of one object


class Design(NamedTuple):
    """With no `window`, a store that is `ranked` keeps every value, and another only totals."""

    series: int
    window: int | None
    quantile: float
    ranked: bool
    fitted: bool = True
    correlated: bool = False

    @property
    def totals(self) -> bool:
        return self.window is None and not self.ranked

    def capacity_for(self, count: int) -> int:
        """Of the ring of a store that is not `totals`. With no window it doubles as it fills."""
        if self.window is None and count * self.series > MAX_HELD:
            raise ValueError(f"with no window, at most {MAX_HELD:,} values can be ranked")
        return self.window or max(1 << (count - 1).bit_length(), 64)


class Store(Saveable, ABC):
    """It lasts as long as its stream and loads in place: compiled code and graphs point to it.

    `origin` is None while values are at 0, 1, 2 and so on. Otherwise each comes with its position.
    """

    origin: Origin | None = None

    def __init__(self, device: Device, design: Design) -> None:
        self.device, self.design = device, design

    @abstractmethod
    def push(self, value: Any, x: float | None) -> None:
        """`value` is a float, a device's `scalar_in_place`, or an array of one for each series."""

    @abstractmethod
    def extend(self, values: Array, x: Array | None) -> None:
        """`values` has a row for each series, and `x` is float64."""

    @abstractmethod
    def count(self) -> int:
        """How many steps there have been."""

    @abstractmethod
    def trends(self) -> tuple[Array, Array]: ...

    @abstractmethod
    def _load(self, state: State) -> None:
        """Takes a `checked_state`, and sets `origin` to `origin_of` it."""

    def clear(self, origin: Origin | None = None) -> None:
        self._load(empty_state(self.design, origin))

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        checked = checked_state(self.design, state)
        return lambda: self._load(checked)


def empty_state(design: Design, origin: Origin | None = None) -> State:
    state = {"count": 0, "values": np.empty((design.series, 0))}
    state |= positions_state(np.empty(0), origin)
    if design.totals:
        return {**state, "lines": np.zeros((design.series, len(EMPTY)))}
    return {**state, "ceilings": np.full(design.series, sys.float_info.max)}


def positions_state(positions: Any, origin: Origin | None) -> State:
    """The part of a state that only a stream with positions has."""
    if origin is None:
        return {}
    return {"positions": positions, "origin": float(origin.at), "x_kind": origin.kind}


def origin_of(state: Mapping[str, Any]) -> Origin | None:
    return origin_at(int(state["origin"]), state["x_kind"]) if "positions" in state else None


def in_order(ring: np.ndarray, count: int) -> np.ndarray:
    """A copy of what `count` writes have left along the last axis, oldest first."""
    head = count % ring.shape[-1]
    return np.concatenate((ring[..., head:count], ring[..., :head]), axis=-1)


def as_ring(values: np.ndarray, count: int, ring: np.ndarray) -> np.ndarray:
    """The inverse of `in_order`, which fills and returns `ring`."""
    size = values.shape[-1]
    start = (count - size) % ring.shape[-1]
    before_wrap = min(ring.shape[-1] - start, size)
    ring[..., start : start + before_wrap] = values[..., :before_wrap]
    ring[..., : size - before_wrap] = values[..., before_wrap:]
    return ring


def checked_state(design: Design, state: Mapping[str, Any]) -> State:
    """The latest `values`, with the `lines` of all before them or the `ceilings` of their trees."""
    series, count = design.series, checks.integer("state's count", state["count"])
    size = min(state["values"].shape[-1] if design.totals else design.capacity_for(count), count)
    values = saved_array("values", state["values"], (series, size), np.float64)
    checked = {"count": count, "values": values}
    if "positions" in state:
        positions = saved_array("positions", state["positions"], (size,), np.float64)
        if not np.all(abs(positions) < LIMIT):
            raise ValueError("state is damaged: its positions are not finite")
        at = int(checks.real("state's origin", state["origin"], -(2.0**64), 2.0**64))
        kind = checks.choice("state's x_kind", state["x_kind"], KINDS.values())
        checked |= positions_state(positions, Origin(at, kind))
    if design.totals:
        lines = saved_array("lines", state["lines"], (series, len(EMPTY)), np.float64)
        if not np.all((lines[:, 0] >= 0) & (lines[:, 0] <= count - size)):
            raise ValueError("state is damaged: its lines cover more values than it has seen")
        return {**checked, "lines": lines}
    ceilings = saved_array("ceilings", state["ceilings"], (series,), np.float64)
    if np.isnan(ceilings).any():
        raise ValueError("state is damaged: its ceilings are not numbers")
    return {**checked, "ceilings": ceilings}
