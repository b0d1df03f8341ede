"""The base of every average of weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

from fastslope._core.atomic import give_lock
from fastslope._core.devices import device_named
from fastslope._core.state import Commit, State, Stateful, require_same
from fastslope._fused.layout import Layout, Structure
from fastslope._fused.runner import Runner
from fastslope._optim.averages import arithmetic
from fastslope._optim.averages.accumulator import Accumulator, Weighting, saved_layout
from fastslope._optim.pipeline import Averaging


class Average(Stateful):
    """An average of weights: an array, or a list or dict of arrays.

    Pass it to an optimizer as `average=`, or call `update` after each step.
    """

    _always_due: ClassVar[bool] = False
    _lock: Any
    __slots__ = (
        "_accumulator",
        "_fused",
        "_lock",
        "_options",
        "_settled",
        "_single",
        "_structure",
        "_swapped",
        "_updater",
        "_window",
    )

    def __init__(self, **options: Any) -> None:
        self._options = self._checked_options(**options)
        self._window: int | None = self._options.get("window")
        give_lock(self)
        self._accumulator: Accumulator | None = None
        self._updater: Runner | None = None
        # Until it is settled on some weights, loaded state can still move to their device.
        self._settled = self._fused = self._swapped = False

    @staticmethod
    def _checked_options(**options: Any) -> dict[str, Any]:
        raise TypeError("Average is only a base: use EMA, Polyak or SWA")

    def _weighting(self) -> Weighting:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{n}={v!r}' for n, v in self._options.items())})"

    def update(self, weights: Any) -> None:
        """Takes in the weights after a step."""
        with self._lock:
            if self._swapped:
                raise RuntimeError("cannot update the average while it is swapped into the weights")
            updater = self._updater
            if updater is None:
                updater, given = self._start_updates(weights)
            else:
                given = (weights,) if self._single else self._structure.items("weights", weights)
            updater.run(given, 1.0)

    def _start_updates(self, weights: Any) -> tuple[Runner, tuple[Any, ...]]:
        if self._fused:
            raise RuntimeError("the optimizer updates this average, so this would count twice")
        self._structure, given = Structure.of("weights", weights)
        accumulator = self._settle(Layout.of("weights", self._structure, given))
        self._single = self._structure.kind == "array"
        self._updater = accumulator.updater(self._always_due)
        return self._updater, given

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
            if self._accumulator is None or not (count := self.count):
                raise RuntimeError(f"{self!r} has no value yet, after {self.updates} updates")
            return self._accumulator.value(count)

    @contextmanager
    def swapped(self, weights: Any) -> Iterator[None]:
        """Within this context `weights` hold the average, if it has a value yet."""
        with ExitStack() as afterwards:
            with self._lock:
                if self._swapped:
                    raise RuntimeError("the average is already swapped into the weights")
                self._swapped = True
                afterwards.callback(setattr, self, "_swapped", False)
                if self._accumulator is not None and (count := self.count):
                    afterwards.callback(self._accumulator.swap_into(weights, count))
            yield

    def _fuse(self, layout: Layout) -> Accumulator:
        accumulator = self._settle(layout)
        self._fused, self._updater = True, None
        return accumulator

    def _settle(self, layout: Layout) -> Accumulator:
        """Takes the layout of the weights, and brings along any state."""
        old = self._accumulator
        if old is not None and old.layout.described() != layout.described():
            raise ValueError("weights differ in structure, shape or dtype from those averaged")
        if old is not None and self._settled and old.layout.device is not layout.device:
            raise ValueError(f"weights are on {layout.device}, the average on {old.layout.device}")
        new = old
        if new is None or new.layout != layout:
            new = Accumulator(layout, self._window, self._weighting())
            if old is not None:
                new._prepare(old._state())()
        self._accumulator, self._settled = new, True
        return new

    def _averaging(self, dtype: str, go: Any) -> Averaging:
        return arithmetic.averaging(dtype, go, self._window, self._always_due)

    def _state(self) -> State:
        with self._lock:
            arrays = None if self._accumulator is None else self._accumulator._state()
            return {"options": dict(self._options), "arrays": arrays}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        options, arrays = self._checked_options(**state["options"]), state["arrays"]
        require_same({"window": options.get("window")}, window=self._window)
        accumulator = self._accumulator if self._settled else None
        if accumulator is None and arrays is not None:
            accumulator = Accumulator(saved_layout(arrays), self._window, self._weighting())
        load = None if accumulator is None else accumulator._prepare(arrays)

        def commit() -> None:
            with self._lock:
                self._options, self._accumulator = options, accumulator
                if accumulator is not None and load is not None:
                    accumulator.follow(self._weighting())
                    load()

        return commit

    def _arguments(self) -> dict[str, Any]:
        """With what a state does not keep: the weights' device, and their keys as given."""
        if self._accumulator is None:
            return dict(self._options)
        structure, _, device = self._accumulator.layout
        return {**self._options, "keys": structure[1:], "device": device.name}

    def _rebuild(self, state: State, **arguments: Any) -> None:
        keys, device = arguments.pop("keys", None), arguments.pop("device", None)
        Average.__init__(self, **arguments)
        self.load_state_dict({"kind": self._kind, **state})
        if self._accumulator is not None:
            (kind, *_), slots, _ = self._accumulator.layout
            self._settle(Layout(Structure(kind, *keys), slots, device_named(device)))
            self._settled = False
