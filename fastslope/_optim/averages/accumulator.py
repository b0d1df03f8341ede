"""An average's memory, for weights of one layout."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastslope._core.devices import CPU, Array
from fastslope._core.state import Commit, Saveable, State, together
from fastslope._fused.buffers import Buffer, Counters, Part, saved
from fastslope._fused.layout import ITEMSIZE, Layout, Slot, address_of, as_bits, float_view, working
from fastslope._fused.nest import Structure
from fastslope._fused.runner import Runner
from fastslope._optim.averages import arithmetic


class Weighting(NamedTuple):
    """When snapshots are taken. Each multiplies the weights of the earlier ones by `decay`."""

    start: int = 0
    every: int = 1
    decay: float = 1.0
    first_weight: float = 1.0
    later_weight: float = 1.0


class Accumulator(Saveable):
    def __init__(self, layout: Layout, window: int | None, weighting: Weighting) -> None:
        self.layout, self._window = layout, window
        reals = [working(slot.dtype) for slot in layout.slots]
        with layout.device.active():
            self.counters = Counters("updates", layout, 1)
            masses = Counters("masses", layout, 2, np.float64)
            self._settings = layout.device.xp.zeros(len(weighting))
            name = "snapshots" if window else "recent"
            buffers = {name: Buffer(name, layout, reals, window)}
            if window or "float32" in reals:
                buffers["earlier"] = Buffer("earlier", layout, ["float64"] * len(reals))
        self._weighting = Weighting(0, 0, 0, 0, 0)
        self.follow(weighting)
        self._memory = buffers, masses
        # With a window, `earlier` is only room to compute the value in.
        kept: dict[str, Any] = (
            {"snapshots": buffers["snapshots"]} if window else {**buffers, "masses": masses}
        )
        self.parts: dict[str, Part] = {"updates": self.counters, **kept}
        self.operands: dict[str, Any] = {
            "average_settings": address_of(self._settings),
            "average_counters": self.counters.addresses,
            "masses": masses.addresses,
            **{name: buffer.addresses for name, buffer in buffers.items()},
        }
        plans = functools.partial(arithmetic.read_plans, window)
        self._reader = Runner(layout, self.operands, ["weights"], plans, write=True)

    def follow(self, weighting: Weighting) -> None:
        with self.layout.device.active():
            for index, (old, new) in enumerate(zip(self._weighting, weighting, strict=True)):
                if new != old:
                    self._settings[index] = new
        self._weighting = weighting

    def updater(self, always_due: bool) -> Runner:
        plans = functools.partial(arithmetic.update_plans, self._window, always_due)
        return Runner(self.layout, self.operands, ["weights"], plans)

    def value(self, count: int) -> list[Array]:
        _, slots, device = self.layout
        with device.active():
            out = [slot.shaped(device.xp.empty(slot.size, working(slot.dtype))) for slot in slots]
        self.read_into(tuple(out), count)
        return out

    def read_into(self, out: tuple[Any, ...], count: int) -> None:
        for snapshot in range(1, count + 1) if self._window else [1]:
            self._reader.run(out, float(snapshot))

    def _state(self) -> State:
        return self.layout.described() | {name: part._state() for name, part in self.parts.items()}

    def extended(self, layout: Layout, given: Sequence[Any]) -> State:
        """The state, with further arrays that are taken to have always been as they are."""
        known, state = len(self.layout.slots), self._state()
        structure = self.layout.structure
        Layout(structure, layout.slots[:known], layout.device).require(state, "the average")
        bits = [as_bits(float_view("weights", item)[0]) for item in given[known:]]
        arrays = saved(layout.device, bits, layout.dtypes[known:])
        for name in state.keys() & {"updates", "masses"}:
            state[name] = np.pad(state[name], [(0, len(arrays)), (0, 0)], "edge")
        if self._window:
            state["snapshots"] += [np.broadcast_to(a, (self._window, *a.shape)) for a in arrays]
        else:
            earlier = state["earlier" if "earlier" in state else "recent"] + arrays
            state["earlier"] = [np.asarray(array, np.float64) for array in earlier]
            state["recent"] += arrays
        return state | layout.described()

    def _prepare(self, state: Mapping[str, Any] | None) -> Commit:
        """None is the state of an average that has seen nothing."""
        if state is None:
            return self._clear
        self.layout.require(state)
        return together(*(part._prepare(state[name]) for name, part in self.parts.items()))

    def _clear(self) -> None:
        with self.layout.device.active():
            for part in self.parts.values():
                part.memory.fill(0)


def saved_layout(state: Mapping[str, Any]) -> Layout:
    """The layout that a state describes, once its arrays have vouched for the sizes."""
    windowed = "snapshots" in state
    arrays, slots = state["snapshots" if windowed else "recent"], []
    for shape, dtype, array in zip(state["shapes"], state["dtypes"], arrays, strict=True):
        if list(array.shape[windowed:]) != shape or dtype not in ITEMSIZE:
            raise ValueError("state's arrays do not have the shapes and dtypes that it lists")
        slots.append(Slot(array.shape[windowed:], dtype, tuple(range(len(shape)))))
    structure = Structure.from_described(state)
    if not 0 < len(slots) == structure.size:
        raise ValueError("state's keys do not match its arrays")
    return Layout(structure, tuple(slots), CPU)
