"""The base of every average of weights."""

import functools
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from fastslope import _checks
from fastslope._arrays import is_tensor
from fastslope._devices import CPU, Array, Device
from fastslope._fused import averaging
from fastslope._fused.buffers import Buffer, Counters
from fastslope._fused.layout import ITEMSIZE, Layout, Slot, Structure, address_of, as_bits, working
from fastslope._fused.pipeline import Averaging
from fastslope._fused.runner import Runner
from fastslope._fused.weights import announce_writes, checked_view
from fastslope._stateful import Commit, State, Stateful, require_same


class Average(Stateful):
    """An average of weights: an array, or a list or dict of arrays.

    Pass it to an optimizer as `average=`, or call `update` after each step.
    """

    _always_due: ClassVar[bool] = False

    def __init__(self, **options: Any) -> None:
        self._options = self._checked_options(**options)
        self._window: int | None = self._options.get("window")
        self._lock = threading.RLock()
        self._layout: Layout | None = None
        self._updater: Runner | None = None
        # Until it is fused or updated, loaded state can still move to the weights' device.
        self._fused = self._settled = self._swapped = False

    @staticmethod
    def _checked_options(**options: Any) -> dict[str, Any]:
        raise TypeError("Average is only a base: use EMA, Polyak or SWA")

    def _schedule(self) -> tuple[int, int, float, bool]:
        """The start, the spacing, the decay (1 for equal weights) and whether it is corrected."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{n}={v!r}' for n, v in self._options.items())})"

    def update(self, weights: Any) -> None:
        """Takes in the weights after a step."""
        with self._lock:
            if self._updater is None or self._swapped:
                weights = self._start_updates(weights)
            given = (weights,) if self._single else self._structure.items("weights", weights)
            self._updater.run(given, 1.0)  # type: ignore[union-attr]

    def _start_updates(self, weights: Any) -> Any:
        if self._swapped:
            raise RuntimeError("cannot update the average while it is swapped into the weights")
        if self._fused:
            raise RuntimeError("the optimizer updates this average; it would count twice")
        structure, items = Structure.of("weights", weights)
        self._settle(Layout.of("weights", structure, items))
        plans = functools.partial(averaging.update_plans, self._window, self._always_due)
        self._updater = Runner(self._layout, self._operands(), ["weights"], plans)
        return structure.pack(items)

    @property
    def updates(self) -> int:
        """How many steps it has seen."""
        return 0 if self._layout is None else int(self._counters.read()[0, 0])

    @property
    def count(self) -> int:
        """How many snapshots the average now covers."""
        start, every, _, _ = self._schedule()
        taken = max(self.updates - start, 0) // every
        return min(taken, self._window or taken)

    @property
    def value(self) -> Any:
        """The average, in new arrays held like the weights; float32 for half precision."""
        with self._lock:
            if self._layout is None or not self.count:
                raise RuntimeError(f"{self!r} has no value yet, after {self.updates} updates")
            slots, device = self._layout.slots, self._layout.device
            with device.active():
                out = [s.shaped(device.xp.empty(s.size, working(s.dtype))) for s in slots]
            self._read_into(tuple(out))
            return self._structure.pack(out)

    @contextmanager
    def swapped(self, weights: Any) -> Iterator[None]:
        """Within this context `weights` hold the average, if it has a value yet."""
        with self._lock:
            if self._swapped:
                raise RuntimeError("the average is already swapped into the weights")
            layout, given, backups = self._layout, (), []
            if layout is not None and self.count:
                given = self._structure.items("weights", weights)
                with layout.device.active(given[0]):
                    backups = [bits.copy() for bits in self._bits(given)]
                self._read_into(given)
            self._swapped = True
        try:
            yield
        finally:
            with self._lock:
                self._swapped = False
                if layout is not None and given:
                    targets = self._bits(given)  # anew, in case their owner has moved them
                    with layout.device.active(given[0]):
                        for target, backup in zip(targets, backups, strict=True):
                            target[...] = backup
                    announce_writes(list(filter(is_tensor, given)))

    def _bits(self, given: tuple[Any, ...]) -> list[Array]:
        views = [checked_view(self._layout, "weights", i, a, True) for i, a in enumerate(given)]
        return [as_bits(view) for view, _ in views]

    def _read_into(self, out: tuple[Any, ...]) -> None:
        for snapshot in range(1, self.count + 1) if self._window else [1]:
            self._reader.run(out, float(snapshot))

    def _fuse(self, layout: Layout) -> None:
        self._settle(layout)
        self._fused, self._updater = True, None

    def _settle(self, layout: Layout) -> None:
        """Takes the layout of the weights, and brings along any state."""
        if self._layout is not None:
            if self._layout.described() != layout.described():
                raise ValueError("weights differ in structure, shape or dtype from those averaged")
            if self._settled and self._layout.device is not layout.device:
                raise ValueError(f"weights are on {layout.device}, not on {self._layout.device}")
        if self._layout != layout:
            state = self._layout and self._state()
            self._allocate(layout)
            if state:
                self._prepare_arrays(state)()
        self._settled = True

    def _allocate(self, layout: Layout) -> None:
        reals, device = [working(slot.dtype) for slot in layout.slots], layout.device
        with device.active():
            buffers = {}
            if self._window or "float32" in reals:
                buffers["earlier"] = Buffer(layout, ["float64"] * len(reals))
            buffers["snapshots" if self._window else "recent"] = Buffer(layout, reals, self._window)
            self._buffers, self._counters = buffers, Counters(layout, 1)
            self._settings = device.xp.asarray(self._schedule(), np.float64)
        self._layout, self._structure = layout, layout.structure
        self._single, self._updater = layout.structure.kind == "array", None
        plans = functools.partial(averaging.read_plans, self._window)
        self._reader = Runner(layout, self._operands(), ["weights"], plans, write=True)

    def _operands(self) -> dict[str, Any]:
        return {
            "average_settings": address_of(self._settings),
            "average_counters": self._counters.addresses,
            **{name: buffer.addresses for name, buffer in self._buffers.items()},
        }

    def _averaging(self, dtype: str, go: Any) -> Averaging:
        return averaging.averaging(dtype, go, self._window, self._always_due)

    def _kept(self) -> dict[str, Buffer]:
        """With a window, `earlier` is only room to compute the value in."""
        return {"snapshots": self._buffers["snapshots"]} if self._window else self._buffers

    def _memory(self) -> dict[str, Array]:
        memory = {f"average {name}": buffer.memory for name, buffer in self._kept().items()}
        return {**memory, "average counters": self._counters.memory}

    def _state(self) -> State:
        with self._lock:
            state = {"options": dict(self._options), "updates": self.updates, "layout": None}
            if self._layout is not None:
                state["layout"] = self._layout.described()
                state |= {name: buffer.saved() for name, buffer in self._kept().items()}
            return state

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        options = self._checked_options(**state["options"])
        require_same({"window": options.get("window")}, window=self._window)
        twin = self
        if state["layout"] is not None and self._settled:
            self._layout.require(state["layout"])
        elif state["layout"] is not None:
            twin = self._twin(_saved_layout(state, CPU))
        arrays = twin._prepare_arrays(state)

        def commit() -> None:
            with self._lock:
                self._options = options
                arrays()
                if twin is not self:
                    vars(self).update({**vars(twin), "_options": options, "_lock": self._lock})
                if self._layout is not None:
                    with self._layout.device.active():
                        schedule = self._layout.device.xp.asarray(self._schedule(), np.float64)
                        self._settings[...] = schedule

        return commit

    def _twin(self, layout: Layout) -> "Average":
        twin = object.__new__(type(self))
        Average.__init__(twin, **self._options)
        twin._allocate(layout)
        return twin

    def _prepare_arrays(self, state: Mapping[str, Any]) -> Commit:
        updates = _checks.integer("updates", state["updates"], high=2**53 * bool(state["layout"]))
        if self._layout is None:
            return lambda: None
        if state["layout"] is None:
            commits = [
                functools.partial(buffer.memory.fill, 0) for buffer in self._buffers.values()
            ]
        else:
            commits = [buffer.loading(name, state[name]) for name, buffer in self._kept().items()]

        def commit() -> None:
            for action in commits:
                action()
            self._counters.write(updates)

        return commit

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: v for name, v in vars(self).items() if not name.startswith("_")}
        return {"state": self._state(), "layout": self._layout, "attributes": attributes}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        Average.__init__(self, **kept["state"]["options"])
        if kept["layout"] is not None:
            self._allocate(kept["layout"])
            self._prepare_arrays(kept["state"])()
        vars(self).update(kept["attributes"])


def _saved_layout(state: Mapping[str, Any], device: Device) -> Layout:
    """The layout that a state describes, once its arrays have vouched for the sizes."""
    described, windowed = state["layout"], "snapshots" in state
    arrays = state["snapshots" if windowed else "recent"]
    slots = []
    for shape, dtype, array in zip(described["shapes"], described["dtypes"], arrays, strict=True):
        if list(array.shape[windowed:]) != shape or dtype not in ITEMSIZE:
            raise ValueError("state's arrays do not have the shapes and dtypes that it lists")
        slots.append(Slot(array.shape[windowed:], dtype, tuple(range(len(shape)))))
    kind = _checks.choice("structure", described["structure"], ("array", "list", "dict"))
    keys = tuple(described["keys"])
    if (
        len(set(keys)) != len(slots)
        or len(keys) != len(slots)
        or not keys
        or (kind == "array" and keys != (0,))
    ):
        raise ValueError("state's keys do not match its arrays")
    return Layout(Structure(kind, keys), tuple(slots), device)
