"""The base of every average of weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from fastslope._core import checks, swaps
from fastslope._core.atomic import give_lock, uninterrupted
from fastslope._core.devices import device_named
from fastslope._core.interop import is_tensor
from fastslope._core.state import (
    Commit,
    Field,
    State,
    Stateful,
    converted,
    require_same,
    together,
    value,
)
from fastslope._fused.buffers import Part
from fastslope._fused.layout import Layout
from fastslope._fused.nest import Structure
from fastslope._fused.tensors import is_sharded, local, local_reals
from fastslope._fused.weights import Weights
from fastslope._optim.averages import arithmetic
from fastslope._optim.averages.accumulator import Accumulator, Weighting, saved_layout
from fastslope._optim.averages.modules import is_module, is_not_averaged, tensors_of
from fastslope._optim.averages.swap import Swap
from fastslope._optim.pipeline import Averaging


class Average(Stateful):
    """An average of weights: an array, a nest of arrays, or a torch module.

    Pass it to an optimizer as `average=`, or call `update` after each step.
    """

    _always_due: ClassVar[bool] = False
    # Besides this, the state has the options and the arrays that go with them.
    _saved: ClassVar[Mapping[str, Field]] = {"gives_tensors": value("_gives_tensors", checks.flag)}
    _lock: Any
    __slots__ = (
        "_accumulator",
        "_gives_tensors",
        "_lock",
        "_of_tensors",
        "_options",
        "_owner",
        "_settled",
        "_sharded",
        "_single",
        "_updater",
        "_window",
    )

    def __init__(self, **options: Any) -> None:
        self._options = self._checked_options(**options)
        self._window: int | None = self._options.get("window")
        give_lock(self)
        self._accumulator: Any = None
        self._updater: Any = None
        self._owner: tuple[Structure, tuple[Any, ...]] | None = None  # the optimizer's weights
        # Until it is settled on some weights, loaded state can still move to their device.
        self._settled = False
        self._single = self._sharded = self._of_tensors = self._gives_tensors = False

    @staticmethod
    def _checked_options(**options: Any) -> dict[str, Any]:
        raise TypeError("Average is only a base: use EMA, Polyak or SWA")

    def _weighting(self) -> Weighting:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{n}={v!r}' for n, v in self._options.items())})"

    @uninterrupted
    def _configure(self, **options: Any) -> None:
        with self._lock:
            self._options = self._checked_options(**{**self._options, **options})
            if self._accumulator is not None:
                self._accumulator.follow(self._weighting())

    def update(self, weights: Any) -> None:
        """Takes in the weights after a step."""
        with self._lock:
            if swaps.active and self._is_swapped():
                raise RuntimeError("cannot update the average while it is swapped into the weights")
            if self._updater is None:
                given = self._start_updates(weights)
            elif self._single:
                given = (weights,)
            else:
                given = self._accumulator.layout.structure.items("weights", self._nest(weights))
            self._updater.run(tuple(map(local, given)) if self._sharded else given, 1.0)

    def _start_updates(self, weights: Any) -> tuple[Any, ...]:
        if self._owner is not None:
            raise RuntimeError("the optimizer updates this average, so this would count twice")
        _, given = self._meet(weights)
        self._updater = self._accumulator.updater(self._always_due)
        return given

    def _nest(self, weights: Any) -> Any:
        """A module stands for its parameters if the average is of a list, or else for its state."""
        if not is_module(weights):
            return weights
        listed = self._accumulator is not None and self._accumulator.layout.structure.kind == "list"
        return weights.parameters() if listed else tensors_of(weights)

    def _found(self, weights: Any) -> tuple[Layout, tuple[Any, ...]]:
        structure, given = Structure.of("weights", self._nest(weights), is_not_averaged)
        return Layout.of("weights", structure, tuple(map(local, given))), given

    def _meet(self, weights: Any) -> tuple[Layout, tuple[Any, ...]]:
        """Settles on weights that no optimizer has brought."""
        layout, given = self._found(weights)
        self._settle(layout, given)
        self._single, self._sharded = layout.structure.kind == "array", any(map(is_sharded, given))
        has_counters = any(is_tensor(child.form) for child in layout.structure.children)
        self._gives_tensors = is_module(weights) or has_counters or self._sharded
        return layout, given

    @property
    def updates(self) -> int:
        """How many steps it has seen."""
        return 0 if self._accumulator is None else int(self._accumulator.counters.first(0))

    @property
    def count(self) -> int:
        """How many snapshots the average now covers."""
        weighting = self._weighting()
        taken = max(self.updates - weighting.start, 0) // weighting.every
        return min(taken, self._window or taken)

    @property
    def value(self) -> Any:
        """The average, in new arrays held like the weights; float32 for half precision."""
        with self._lock:
            if not (count := self.count):
                raise RuntimeError(f"{self!r} has no value yet, after {self.updates} updates")
            structure, arrays = self._accumulator.layout.structure, self._accumulator.value(count)
            if not self._gives_tensors:
                return structure.pack(arrays)
            import torch

            with self._accumulator.layout.device.active():
                nest = structure.pack(map(torch.from_dlpack, arrays))
            # Counters are not in the state, so a loaded average has none yet.
            return {n: t for n, t in nest.items() if t is not None} if type(nest) is dict else nest

    @contextmanager
    def swapped(self, weights: Any = None) -> Iterator[None]:
        """Within this context `weights` hold the average, if it has a value yet.

        An optimizer's average finds that optimizer's weights by itself, in any order and nest.
        """
        swap = Swap(self)
        try:
            try:
                with self._lock:
                    if self._is_swapped():
                        raise RuntimeError("the average is already swapped into the weights")
                    swap.begin(*self._targets(weights))
                yield
            finally:
                swap.end()
        finally:
            swap.end()  # Ctrl-C may have come just as the first was due

    def _is_swapped(self) -> bool:
        return any(swap.average is self for swap in swaps.active)

    def _targets(self, weights: Any) -> tuple[Layout, tuple[Any, ...]]:
        if self._owner is not None:
            structure, own = self._owner
            if not self._settled or len(own) != len(self._accumulator.layout.slots):
                arrays = tuple(map(local_reals, own))
                self._settle(Layout.of("weights", structure, arrays), arrays)
            weights = list(weights) if isinstance(weights, Iterator) else weights
            found = own if weights is None else Structure.of("weights", self._nest(weights))[1]
            if set(map(_identity, own)) <= set(map(_identity, found)):
                return self._accumulator.layout, own
        elif weights is None:
            raise TypeError("swapped needs the weights, as this average belongs to no optimizer")
        elif not self._settled:
            return self._found(weights) if self._accumulator is None else self._meet(weights)
        layout = self._accumulator.layout
        return layout, layout.structure.items("weights", self._nest(weights))

    def _belong_to(self, structure: Structure, parameters: tuple[Any, ...]) -> None:
        """For a torch optimizer, whose parameters may yet move, and may be added to."""
        self._owner, self._updater = (structure, parameters), None
        self._of_tensors = self._gives_tensors = True

    def _fuse(self, weights: Weights) -> None:
        self._settle(weights.layout, weights.given)
        if self._owner is None:
            self._owner, self._updater = (weights.layout.structure, weights.given), None

    @uninterrupted
    def _settle(self, layout: Layout, given: Sequence[Any] = ()) -> None:
        """Takes the layout of the weights, and brings along any state."""
        old, owned = self._accumulator, self._owner is not None
        if self._settled and not owned and old.layout.device is not layout.device:
            raise ValueError(f"weights are on {layout.device}, the average on {old.layout.device}")
        grown = old is not None and owned and len(layout.slots) > len(old.layout.slots)
        if old is not None and not grown:
            layout.require(old.layout.described(), "the average")
        if old is None or old.layout[1:] != layout[1:]:
            new = Accumulator(layout, self._window, self._weighting())
            if old is not None:
                new._prepare(old.extended(layout, given) if grown else old._state())()
            self._accumulator = new
        self._accumulator.layout, self._settled = layout, True
        self._of_tensors = any(map(is_tensor, given))

    def _operands(self) -> dict[str, Any]:
        return self._accumulator.operands

    def _parts(self) -> dict[str, Part]:
        return self._accumulator.parts

    def _averaging(self, dtype: str, go: Any) -> Averaging:
        return arithmetic.averaging(dtype, go, self._window, self._always_due)

    def state_dict(self) -> State:
        """A copy of the whole state in host memory: in tensors, if the weights are tensors."""
        state = super().state_dict()
        if not self._of_tensors:
            return state
        import torch

        return converted(state, np.ndarray, torch.from_numpy)

    def _state(self) -> State:
        with self._lock:
            arrays = None if self._accumulator is None else self._accumulator._state()
            return {**super()._state(), "options": dict(self._options), "arrays": arrays}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        options, declared = self._checked_options(**state["options"]), super()._prepare(state)
        require_same({"window": options.get("window")}, window=self._window)
        arrays = state["arrays"]
        if of_tensors := arrays is not None and is_tensor(arrays["updates"]):
            arrays = converted(arrays, type(arrays["updates"]), lambda t: t.numpy(force=True))
        accumulator = self._accumulator if self._settled else None
        if accumulator is None and arrays is not None:
            accumulator = Accumulator(saved_layout(arrays), self._window, self._weighting())
        load = together() if accumulator is None else accumulator._prepare(arrays)

        def commit() -> None:
            with self._lock:
                if not self._settled and self._owner is None:  # or else the weights decide
                    declared()
                    self._of_tensors = of_tensors
                self._accumulator = accumulator
                self._configure(**options)
                load()

        return commit

    def _arguments(self) -> dict[str, Any]:
        """With what a state does not keep: the weights' device, and their containers."""
        if self._accumulator is None:
            return dict(self._options)
        structure, slots, device = self._accumulator.layout
        return {**self._options, "nest": structure.pack(range(len(slots))), "device": device.name}

    def _rebuild(self, state: State, **arguments: Any) -> None:
        nest, device = arguments.pop("nest", None), arguments.pop("device", None)
        Average.__init__(self, **arguments)
        self.load_state_dict({"kind": self._kind, **state})
        if self._accumulator is not None:
            structure, of_tensors = Structure.of("nest", nest, is_not_averaged)[0], self._of_tensors
            self._settle(Layout(structure, self._accumulator.layout.slots, device_named(device)))
            self._settled, self._of_tensors = False, of_tensors


def _identity(array: Any) -> int:
    """A module's `state_dict()` holds other tensors on the same memory."""
    return local(array).data_ptr() if is_tensor(array) else id(array)


def check_average(average: Any) -> None:
    """For an optimizer's argument."""
    if average is not None and not isinstance(average, Average):
        raise TypeError(f"average must be an EMA, Polyak or SWA, got {average!r}")
    if average is not None and average._owner is not None:
        raise ValueError("average already belongs to another optimizer")
