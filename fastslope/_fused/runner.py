"""Checks a call's arrays, and launches the plans that suit their dtypes."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastslope._core import interop
from fastslope._core.devices import Array
from fastslope._core.interop import is_tensor
from fastslope._fused.guard import Guard, describer
from fastslope._fused.headers import DIFFERENT, MOVED
from fastslope._fused.layout import Layout, as_bits, working
from fastslope._fused.plan import Plan
from fastslope._fused.table import Operands, Table
from fastslope._fused.tensors import announce_writes
from fastslope._fused.weights import Weights, checked_view, first_overlap, span

# From an array's variant and the dtypes of its inputs, the plans to run one after the other.
Planner = Callable[..., Sequence[Plan]]

_NO_SPANS = np.zeros((0, 2), np.int64)
_KEPT_LAUNCHES = 8


class Checked(NamedTuple):
    """A call that has passed. It has `views` unless it is like the last one."""

    given: tuple[Any, ...]
    views: list[Any] | None = None
    dtypes: tuple[str, ...] = ()


class _Indirect(NamedTuple):
    """An input for which the guard is shown a view, as of JAX's, or a `staged` copy of that."""

    position: int
    kind: type
    form: tuple[Any, ...]
    staged: Array | None


class Runner:
    """One kind of call. `inputs` names its arguments, which it may also `write`.

    A call goes through `check`, `bind`, each of the `launches` and `finish`; `repeat` does all that
    quickly for a call like the last. The owner holds a lock meanwhile.

    `weights` are the operand "weights". An array's variant is by default its dtype. An `optional`
    input may be None. `idle` arrays are only counted. Sums of squares go to `totals`.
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
        variants: Sequence[Hashable] | None = None,
        optional: bool = False,
        idle: Collection[int] = (),
        totals: Array | None = None,
    ) -> None:
        self._layout, self._inputs, self._planner, self._write = layout, inputs, planner, write
        self._weights, self._optional, self._totals = weights, optional, totals
        self._variants = variants or [slot.dtype for slot in layout.slots]
        self._watched = () if weights is None else weights.watched
        own = {} if weights is None else {"weights": weights.addresses}
        self.table = Table(layout, {**operands, **own}, inputs, idle)
        self._guard: Callable[[tuple[Any, ...]], int] = _never
        self._last_guard = self._guard
        self._indirect: list[_Indirect] = []
        self._staged: dict[tuple[int, int], Array] = {}
        self._by_dtypes: dict[tuple[str, ...], list[Any]] = {}
        self._tensors: list[Any] = []
        self._detours: list[tuple[Array, Array]] = []

    def repeat(self, given: tuple[Any, ...], argument: float) -> bool:
        """`given` has all arrays of the first input, then those of the next."""
        outcome = self._guard(self._watched + given)
        if outcome and not (_kept_alive := self._passed(given, outcome)):
            return False
        for launch in self._runs:
            launch(argument, given[self._source])
        if self._announces:
            self._announce(given)
        return True

    def run(self, given: tuple[Any, ...], argument: float) -> None:
        """A whole call, for weights that have not moved."""
        if not self.repeat(given, argument):
            checked, source = self.check(given), given[_first_given(given)]
            with self._layout.device.active(source):
                for launch in self.bind(checked):
                    launch.run(argument, source)
                self.finish(checked)

    def _passed(self, given: tuple[Any, ...], outcome: int) -> tuple[Any, ...] | None:
        """The inputs as the guard has seen them. A view may own its memory, so keep them."""
        if outcome == DIFFERENT and self._indirect:
            given = self._for_guard(given)
            outcome = self._guard(self._watched + given)
        if outcome == DIFFERENT or (outcome == MOVED and self._exclusive):
            self._guard = _never  # it has taken addresses that only a full check can vouch for
            return None
        return given

    def _for_guard(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        items = list(given)
        for position, kind, form, staged in self._indirect:
            item = items[position]
            if type(item) is kind and (found := interop.view(self._inputs[0], item)):
                items[position] = view = found[0]
                if staged is not None and type(view) is np.ndarray and _form(view) == form:
                    staged[...], items[position] = view, staged
        return tuple(items)

    def like_the_last(self, given: tuple[Any, ...]) -> Checked | None:
        """If so, the weights have not moved either, and the call needs no `check`."""
        passed = self._passed(given, self._guard(self._watched + given))
        return None if passed is None else Checked(passed)

    def check(self, given: tuple[Any, ...]) -> Checked:
        """Raises for unsuitable inputs, and changes nothing."""
        layout, count = self._layout, len(self._layout.slots)
        views: list[Any] = []
        dtypes, spans, written = [], [], []
        for position, item in enumerate(given):
            name, index = self._inputs[position // count], position % count
            label, expected = layout.structure.label(name, index), layout.slots[index].dtype
            if self._optional and item is None and given[index] is None:
                views.append(None)
                dtypes.append(expected)
                continue
            view, dtype = checked_view(layout, name, index, item, self._write)
            if working(dtype) != working(expected):
                raise TypeError(f"{label} is {dtype}, but the weights are {expected}")
            if view.size:
                spans.append((*span(view), label))
                if self._write and layout.slots[index].holds(view):
                    written.append(spans[-1])
            views.append(view)
            dtypes.append(dtype)
        if self._weights is not None and spans:
            for which in np.flatnonzero(self._weights.meet(np.array([s[:2] for s in spans]))):
                raise ValueError(f"{spans[which][2]} overlaps the weights in memory")
        if (shared := first_overlap(written)) is not None:
            raise ValueError(f"{shared[0]} and {shared[1]} overlap, so neither can be written")
        return Checked(given, views, tuple(dtypes))

    def bind(self, checked: Checked) -> list[Any]:
        """Points the launches at a call's arrays, and returns them. The device must be active."""
        given, views, dtypes = checked
        self._detours = []
        if views is None:
            return self._bound
        slots, items, self._guard = self._layout.slots, list(given), _never
        self._bound: list[Any] = self.launches(dtypes)
        self._runs = [launch.run for launch in self._bound]
        self._indirect = []
        for index, (item, view) in enumerate(zip(given, views, strict=True)):
            staged, unreadable = None, describer(item) is None
            if view is not None and not slots[index % len(slots)].holds(view):
                items[index] = views[index] = staged = self._stage(index, view)
                self._detours += [(view, staged)] if self._write else []
            elif unreadable:
                items[index] = view
            if not self._write and (
                unreadable or (staged is not None and type(item) is np.ndarray)
            ):
                self._indirect.append(_Indirect(index, type(item), _form(view), staged))
        self._source = _first_given(given)
        self._exclusive = self._write and len(given) > 1
        # A tensor without a gradient is not written.
        pairs = zip(self._watched, given, strict=False)
        self._tensors = [w for w, grad in pairs if grad is not None and is_tensor(w)]
        self._announces = bool(self._tensors) or (self._write and any(map(is_tensor, given)))
        self._guard = self._guard_for(self._watched + tuple(items), views)
        return self._bound

    def _guard_for(self, watched: tuple[Any, ...], views: list[Any]) -> Callable[..., int]:
        if self._last_guard(watched) == DIFFERENT:
            weights, self._last_guard = self._weights, _never
            arrays = [*(weights.views if weights else ()), *views]
            spans, cells = weights.spans if weights else _NO_SPANS, self.table.input_cells()
            self.table.input_addresses[...] = 0
            guard = Guard(watched, arrays, cells, spans, self._write).check
            if guard(watched) == DIFFERENT:
                raise RuntimeError(f"{self._inputs[0]} was changed while it was being checked")
            self._last_guard = guard
        return self._last_guard

    def finish(self, checked: Checked) -> None:
        while self._detours:
            view, staged = self._detours.pop()
            as_bits(view)[...] = as_bits(staged)
        self._announce(checked.given)

    def _announce(self, given: tuple[Any, ...]) -> None:
        announce_writes(self._tensors)
        if self._write:
            announce_writes(list(filter(is_tensor, given)))

    def _stage(self, index: int, view: Array) -> Array:
        """A copy in the weights' memory order, in a buffer that later calls reuse."""
        key, slot = (index, view.itemsize), self._layout.slots[index % len(self._layout.slots)]
        if key not in self._staged:
            flat = self._layout.device.xp.empty(slot.size, as_bits(view).dtype)
            self._staged[key] = slot.shaped(flat)
        self._staged[key][...] = as_bits(view)
        return self._staged[key].view(view.dtype)

    def launches(self, dtypes: tuple[str, ...]) -> list[Any]:
        """For inputs of these dtypes. Arrays that have the same plans share their code."""
        if dtypes not in self._by_dtypes:
            planned: dict[tuple[Any, ...], tuple[Plan, ...]] = {}
            rows: dict[tuple[Plan, ...], list[int]] = {}
            for row, variant in enumerate(self._variants):
                key = (variant, *dtypes[row :: len(self._variants)])
                if key not in planned:
                    planned[key] = tuple(self._planner(*key))
                rows.setdefault(planned[key], []).append(row)
            launch = self._layout.device.backend("_fused.update").Launch
            if len(self._by_dtypes) == _KEPT_LAUNCHES:
                self._by_dtypes.popitem()
            self._by_dtypes[dtypes] = [
                launch(
                    self.table,
                    list(zip(plans, rows.values(), strict=True)),
                    self._totals if plans[0].sums else None,
                )
                for plans in zip(*rows, strict=True)
            ]
        return self._by_dtypes[dtypes]


def _form(view: Array) -> tuple[Any, ...]:
    return view.dtype, view.shape, view.strides


def _first_given(given: tuple[Any, ...]) -> int:
    return next((index for index, item in enumerate(given) if item is not None), 0)


def _never(items: tuple[Any, ...]) -> int:
    return DIFFERENT
