"""Checks a call's arrays, and launches the plans that suit their dtypes."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastslope._core import interop
from fastslope._core.devices import Array
from fastslope._core.interop import is_tensor
from fastslope._fused.guard import Guard, describer
from fastslope._fused.headers import DIFFERENT, MOVED
from fastslope._fused.layout import Layout, as_bits, working
from fastslope._fused.plan import Plan
from fastslope._fused.table import Operands, Table
from fastslope._fused.weights import Weights, announce_writes, checked_view, first_overlap, span

# From the dtypes of a weight and of its inputs, the plans to run one after the other.
Planner = Callable[..., Sequence[Plan]]

_NO_SPANS = np.zeros((0, 2), np.int64)
_KEPT_LAUNCHES = 8


class Runner:
    """One kind of call. `inputs` names its arguments, which it may also `write`.

    With `weights`, they are the operand "weights", and an input may be None. If there are two
    plans, the first leaves its sums in `totals`, and `between(source)` is called before the second.
    The owner holds a lock around each call.
    """

    def __init__(
        self,
        layout: Layout,
        operands: Operands,
        inputs: Sequence[str],
        planner: Planner,
        *,
        write: bool = False,
        weights: Weights | None = None,
        totals: Array | None = None,
        between: Callable[[Any], None] | None = None,
    ) -> None:
        self._layout, self._operands, self._inputs = layout, operands, inputs
        self._planner, self._write, self._weights = planner, write, weights
        self._totals, self._between = totals, between
        self._staged: dict[tuple[int, int], Array] = {}
        self._attach()

    def _attach(self) -> None:
        weights, operands = self._weights, dict(self._operands)
        self._watched, self._tensors, self._spans = (), [], _NO_SPANS
        if weights is not None:
            self._watched, self._tensors = weights.watched, weights.tensors
            self._spans, operands["weights"] = weights.spans, weights.addresses
        self._table = Table(self._layout, operands, self._inputs)
        self._guard: Callable[[tuple[Any, ...]], int] = _never
        self._by_view = False  # whether to expect inputs, such as JAX's, that the guard cannot read
        self._by_dtypes: dict[tuple[str, ...], list[Any]] = {}

    def run(self, given: tuple[Any, ...], argument: float) -> None:
        """`given` has all arrays of the first input, then those of the next."""
        outcome = self._guard(self._watched + given)
        if outcome == DIFFERENT and self._by_view:
            views = tuple(item if describer(item) else self._view(item) for item in given)
            outcome = self._guard(self._watched + views)
        if outcome == DIFFERENT or (outcome == MOVED and self._exclusive):
            self._check_and_run(given, argument)
        else:
            self._run(argument, given[self._source])
        if self._tensors:
            announce_writes(self._tensors)
        if self._writes_tensors:
            announce_writes(list(filter(is_tensor, given)))

    def _view(self, item: Any) -> Any:
        found = interop.view(self._inputs[0], item)
        return item if found is None else found[0]

    def _check_and_run(self, given: tuple[Any, ...], argument: float) -> None:
        layout, weights, guard = self._layout, self._weights, self._guard
        self._guard = _never  # until all is well
        if weights is not None:
            weights.refresh()
            if weights.spans is not self._spans:
                self._attach()
                guard = _never
        views, dtypes = self._checked(given)
        if weights is not None and weights.tensors:  # one without a gradient is not written
            pairs = zip(weights.given, given, strict=False)
            self._tensors = [w for w, grad in pairs if grad is not None and is_tensor(w)]
        self._source = next((i for i, item in enumerate(given) if item is not None), 0)
        self._exclusive = self._write and len(given) > 1
        self._writes_tensors = self._write and any(map(is_tensor, given))
        source, items, detours = given[self._source], list(given), []
        with layout.device.active(source):
            launches = self._launches(dtypes)
            for index, view in enumerate(views):
                if view is not None and not layout.slots[index % len(layout.slots)].holds(view):
                    items[index] = views[index] = self._stage(index, view)
                    detours.append((view, views[index]))
                elif describer(given[index]) is None:
                    items[index] = view
            watched = self._watched + tuple(items)
            if guard(watched) == DIFFERENT:
                arrays = [*(weights.views if weights else ()), *views]
                self._table.input_addresses[...] = 0
                guard = Guard(
                    watched, arrays, self._table.input_cells(), self._spans, self._write
                ).check
                if guard(watched) == DIFFERENT:
                    raise RuntimeError(f"{self._inputs[0]} was changed while it was being checked")
            self._guard, self._run = guard, self._sequence(launches)
            self._by_view = not self._write and not all(map(describer, given))
            self._run(argument, source)
            for view, staged in detours if self._write else ():
                as_bits(view)[...] = as_bits(staged)

    def _checked(self, given: tuple[Any, ...]) -> tuple[list[Any], tuple[str, ...]]:
        layout, count = self._layout, len(self._layout.slots)
        views: list[Any] = []
        dtypes, spans, stops = [], [], self._spans[:, 1].tolist()
        for position, item in enumerate(given):
            name, index = self._inputs[position // count], position % count
            label, expected = layout.structure.label(name, index), layout.slots[index].dtype
            may_skip = self._weights is not None and layout.structure.kind != "array"
            if may_skip and item is None and given[index] is None:
                views.append(None)
                dtypes.append(expected)
                continue
            view, dtype = checked_view(layout, name, index, item, self._write)
            if working(dtype) != working(expected):
                raise TypeError(f"{label} is {dtype}, but the weights are {expected}")
            if view.size:
                start, stop = span(view)
                after = bisect.bisect_right(stops, start)
                if after < len(stops) and self._spans[after, 0] < stop:
                    raise ValueError(f"{label} overlaps the weights in memory")
                if self._write and layout.slots[index].holds(view):
                    spans.append((start, stop, label))
            views.append(view)
            dtypes.append(dtype)
        if (shared := first_overlap(spans)) is not None:
            raise ValueError(f"{shared[0]} and {shared[1]} overlap, so neither can be written")
        return views, tuple(dtypes)

    def _stage(self, index: int, view: Array) -> Array:
        """A copy in the weights' memory order, in a buffer that later calls reuse."""
        key, slot = (index, view.itemsize), self._layout.slots[index % len(self._layout.slots)]
        if key not in self._staged:
            flat = self._layout.device.xp.empty(slot.size, as_bits(view).dtype)
            self._staged[key] = slot.shaped(flat)
        self._staged[key][...] = as_bits(view)
        return self._staged[key].view(view.dtype)

    def _launches(self, dtypes: tuple[str, ...]) -> list[Any]:
        if dtypes not in self._by_dtypes:
            slots = self._layout.slots
            groups: dict[tuple[str, ...], list[int]] = {}
            for row, slot in enumerate(slots):
                groups.setdefault((slot.dtype, *dtypes[row :: len(slots)]), []).append(row)
            stages = zip(*(self._planner(*group) for group in groups), strict=True)
            launch = self._layout.device.backend("_fused.update").Launch
            if len(self._by_dtypes) == _KEPT_LAUNCHES:
                self._by_dtypes.popitem()
            self._by_dtypes[dtypes] = [
                launch(
                    self._table,
                    list(zip(plans, groups.values(), strict=True)),
                    self._totals if plans[0].sums else None,
                )
                for plans in stages
            ]
        return self._by_dtypes[dtypes]

    def _sequence(self, launches: list[Any]) -> Callable[[float, Any], None]:
        if len(launches) == 1:
            return launches[0].run
        first, second, between = launches[0].run, launches[1].run, self._between

        def run(argument: float, source: Any) -> None:
            first(argument, source)
            if between is not None:
                between(source)
            second(argument, source)

        return run


def _never(items: tuple[Any, ...]) -> int:
    return DIFFERENT
