"""An average's memory, for weights of one layout."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastslope._core import checks
from fastslope._core.devices import CPU, Array
from fastslope._core.interop import is_tensor
from fastslope._core.state import Commit, Saveable, State, together
from fastslope._fused.buffers import Buffer, Counters, Part
from fastslope._fused.layout import ITEMSIZE, Layout, Slot, Structure, address_of, as_bits, working
from fastslope._fused.runner import Runner
from fastslope._fused.weights import announce_writes, checked_view, place, set_aside
from fastslope._optim.averages import arithmetic


class Weighting(NamedTuple):
    """When snapshots are taken and how they are weighted. A decay of 1 gives equal weights."""

    start: int = 0
    every: int = 1
    decay: float = 1.0
    corrected: bool = True


class Accumulator(Saveable):
    def __init__(self, layout: Layout, window: int | None, weighting: Weighting) -> None:
        self.layout, self._window = layout, window
        reals = [working(slot.dtype) for slot in layout.slots]
        with layout.device.active():
            self.counters = Counters("updates", layout, 1)
            self._settings = layout.device.xp.zeros(len(weighting))
            name = "snapshots" if window else "recent"
            buffers = {name: Buffer(name, layout, reals, window)}
            if window or "float32" in reals:
                buffers["earlier"] = Buffer("earlier", layout, ["float64"] * len(reals))
        self.follow(weighting)
        self._buffers = buffers
        # With a window, `earlier` is only room to compute the value in.
        kept = {"snapshots": buffers["snapshots"]} if window else buffers
        self.parts: dict[str, Part] = {"updates": self.counters, **kept}
        self.operands: dict[str, Any] = {
            "average_settings": address_of(self._settings),
            "average_counters": self.counters.addresses,
            **{name: buffer.addresses for name, buffer in buffers.items()},
        }
        plans = functools.partial(arithmetic.read_plans, window)
        self._reader = Runner(layout, self.operands, ["weights"], plans, write=True)

    def follow(self, weighting: Weighting) -> None:
        with self.layout.device.active():
            self._settings[...] = self.layout.device.xp.asarray(np.array(weighting, np.float64))

    def updater(self, always_due: bool) -> Runner:
        plans = functools.partial(arithmetic.update_plans, self._window, always_due)
        return Runner(self.layout, self.operands, ["weights"], plans)

    def value(self, count: int) -> Any:
        structure, slots, device = self.layout
        with device.active():
            out = [slot.shaped(device.xp.empty(slot.size, working(slot.dtype))) for slot in slots]
        self._read_into(tuple(out), count)
        return structure.pack(out)

    def swap_into(self, weights: Any, count: int) -> Callable[[], None]:
        """Writes the average to the weights, and returns the action that puts them back."""
        given, device = self.layout.structure.items("weights", weights), self.layout.device
        originals = self._bits(given)
        with device.active(given[0]):
            backups = [bits.copy() for bits in originals]
        self._read_into(given, count)
        # An average swapped in over another leaves the first backups as the true values.
        pairs = zip(map(place, originals), backups, strict=True)
        ours = {key: backup for key, backup in pairs if key not in set_aside}
        set_aside.update(ours)

        def swap_back() -> None:
            for key in ours:
                del set_aside[key]
            targets = self._bits(given)  # anew, in case their owner has moved them
            with device.active(given[0]):
                for target, backup in zip(targets, backups, strict=True):
                    target[...] = backup
            announce_writes(list(filter(is_tensor, given)))

        return swap_back

    def _bits(self, given: tuple[Any, ...]) -> list[Array]:
        views = [checked_view(self.layout, "weights", i, a, True) for i, a in enumerate(given)]
        return [as_bits(view) for view, _ in views]

    def _read_into(self, out: tuple[Any, ...], count: int) -> None:
        for snapshot in range(1, count + 1) if self._window else [1]:
            self._reader.run(out, float(snapshot))

    def _state(self) -> State:
        return self.layout.described() | {name: part._state() for name, part in self.parts.items()}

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
    kind = checks.choice("state's structure", state["structure"], ("array", "list", "dict"))
    keys = tuple(state["keys"])
    if not 0 < len(slots) == len(keys) == len(set(keys)) or (kind == "array" and len(keys) > 1):
        raise ValueError("state's keys do not match its arrays")
    return Layout(Structure(kind, keys), tuple(slots), CPU)
