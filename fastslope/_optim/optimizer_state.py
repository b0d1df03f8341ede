"""What an optimizer holds, and how that is saved, loaded and copied."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

from fastslope._core import checks, swaps
from fastslope._core.atomic import give_lock, uninterrupted
from fastslope._core.distributed import check_all_reduce
from fastslope._core.state import Commit, Field, State, Stateful, part, same, together
from fastslope._fused.buffers import Buffer, Counters, Part, loading, saved
from fastslope._fused.layout import address_of, working
from fastslope._fused.nest import Structure
from fastslope._fused.tensors import announce_writes
from fastslope._fused.weights import Weights
from fastslope._optim import pipeline
from fastslope._optim.averages.base import Average, check_average
from fastslope._optim.groups import Group, Patterns, checked_patterns, matched, overridden
from fastslope._optim.rate import Rate
from fastslope._optim.recipe import Recipe, scaled
from fastslope._optim.signature import Rule
from fastslope._optim.stepper import Stepper

STEPS, UPDATES, COUNTERS = range(3)  # for each array; one without a gradient misses an update


class OptimizerState(Stateful):
    decoupled: ClassVar[bool] = False

    _rule: ClassVar[Rule]
    _inputs: ClassVar[tuple[str, ...]] = ("grad",)
    _gradient: ClassVar[Any] = staticmethod(scaled)
    _needs_anchor: ClassVar[bool] = False
    # Besides these, the state has the weights, the average, and options with their moments.
    _saved: ClassVar[Mapping[str, Field]] = {
        "state_dtype": same("_state_dtype"),
        "lr": part("_rate"),
        "counts": part("_counters"),
    }
    _in_use: list[str]
    _lock: Any
    __slots__ = (
        "_all_reduce",
        "_applied",
        "_as_result",
        "_average",
        "_buffers",
        "_counters",
        "_device",
        "_device_scale",
        "_early_snapshots",
        "_in_use",
        "_lock",
        "_matches",
        "_may_skip",
        "_options",
        "_patterns",
        "_quick",
        "_rate",
        "_ready",
        "_recipe",
        "_single",
        "_source",
        "_state_dtype",
        "_stepper",
        "_structure",
        "_weights",
    )

    def __init__(
        self,
        weights: Any,
        lr: Any = None,
        *,
        groups: Mapping[str, Mapping[str, Any]] | None = None,
        average: Average | None = None,
        state_dtype: Any = None,
        all_reduce: Callable[[float], float] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError("an optimizer needs a rule: use SGD, Adam, or a subclass with `rule`")
        check_average(average)
        check_all_reduce(all_reduce)
        options = self._rule.checked(options)
        self._ready = not self._needs_anchor  # to step
        self._weights = Weights(*Structure.of("weights", weights))
        layout, self._source = self._weights.layout, self._weights.given[0]
        self._structure, _, self._device = layout
        self._single = self._structure.kind == "array"
        self._state_dtype = self._checked_state_dtype(state_dtype)
        self._average, self._all_reduce = average, all_reduce
        self._recipe = Recipe(self._rule, average, self._inputs, self._gradient)
        self._early_snapshots: weakref.WeakSet[Any] = weakref.WeakSet()  # from before `_ready`
        give_lock(self, None if average is None else average._lock)
        with self._device.active(self._source):
            self._counters = Counters("counts", layout, COUNTERS)
            self._device_scale = self._device.xp.zeros(1)
        self._as_result = self._device.backend("_fused.update").as_result
        self._rate = Rate(self._device, self._source)
        self._rate.set(self._rule.default_lr if lr is None else lr)
        self._buffers: dict[str, Buffer] = {}  # only grows: a captured CUDA graph may point here
        self._stepper: Any = None
        self._patterns: Patterns = {}
        self._matches: list[tuple[str, ...]] = [()] * len(layout.slots)
        _, adopt = self._prepare_options(options, self._checked_patterns(groups))
        if average is not None:
            average._fuse(self._weights)
        adopt()

    def _checked_state_dtype(self, dtype: Any) -> str | None:
        name = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
        if dtype is None or {working(slot.dtype) for slot in self._weights.layout.slots} == {name}:
            return None
        return checks.choice("state_dtype", name, ("bfloat16", "float32"))

    def _checked_patterns(self, groups: Any) -> Patterns:
        return {} if groups is None else checked_patterns(self._rule, groups)

    def _prepare_options(
        self, options: dict[str, Any], patterns: Patterns
    ) -> tuple[dict[str, Buffer], Commit]:
        """The buffers that these options use, and the action that puts them in force."""
        layout, matches = self._weights.layout, self._matches
        if list(patterns) != list(self._patterns):
            matches = matched(self._structure.paths, patterns)
        numbers = {match: number for number, match in enumerate(dict.fromkeys(matches))}
        plain = Group(options, self.decoupled, self._state_dtype)
        groups = [overridden(plain, patterns, match) for match in numbers]
        members = [numbers[match] for match in matches]
        used = {name for group in groups for name in self._recipe.moments(group.options)}
        with self._device.active(self._source):
            buffers = {
                name: self._buffers.get(name) or Buffer(name, layout, self._dtypes_of(name))
                for name in self._buffer_names(used)
            }
        adopt = functools.partial(self._adopt, options, patterns, matches, groups, members, buffers)
        return buffers, adopt

    @uninterrupted
    def _adopt(
        self,
        options: dict[str, Any],
        patterns: Patterns,
        matches: list[tuple[str, ...]],
        groups: list[Group],
        members: list[int],
        buffers: dict[str, Buffer],
    ) -> None:
        stepper, weights = self._stepper, self._weights
        if stepper is None or stepper.weights is not weights or stepper.members != members:
            self._stepper = Stepper(self._recipe, weights, members, len(groups), stepper)
            self._applied = self._stepper.reports.memory[0, pipeline.APPLIED, ...]
        same_memory = self._stepper is stepper and self._in_use == list(buffers)
        self._buffers, self._in_use = buffers | self._buffers, list(buffers)
        self._options, self._patterns, self._matches = options, patterns, matches
        self._may_skip = options["skip_nonfinite"]
        self._stepper.configure(groups, stepper.given if same_memory else self._operands())
        self._quick = self._stepper.runners if self._all_reduce is None else {}

    def _configure(self, options: dict[str, Any], patterns: Patterns) -> None:
        _, adopt = self._prepare_options(options, patterns)
        adopt()

    def _buffer_names(self, moments: set[str]) -> list[str]:
        return [name for name in self._rule.moments if name in moments]

    def _dtypes_of(self, buffer: str) -> list[str]:
        return [self._state_dtype or working(slot.dtype) for slot in self._weights.layout.slots]

    def _operands(self) -> dict[str, Any]:
        return {
            "rate": self._rate.address,
            "device_scale": address_of(self._device_scale),
            "steps": self._counters.column(STEPS),
            "updates": self._counters.column(UPDATES),
            **{self._rule.operand(name): self._buffers[name].addresses for name in self._in_use},
            **({} if self._average is None else self._average._operands()),
        }

    def _follow_weights(self) -> None:
        """Call it before trusting any address of the weights, which their owner may have moved."""
        if (weights := self._weights.followed()) is not self._weights:
            self._attach(weights)

    @uninterrupted
    def _attach(self, weights: Weights) -> None:
        with self._device.active(self._source):
            buffers = {name: b.laid_out(weights.layout) for name, b in self._buffers.items()}
        if self._average is not None:
            self._average._fuse(weights)
        self._weights, self._buffers = weights, buffers
        self._configure(self._options, self._patterns)

    def _swaps(self) -> list[Any]:
        """Those that have put an average into these weights."""
        self._follow_weights()
        return [swap for swap in swaps.active if self._weights.meet(swap.spans).any()]

    @contextmanager
    def _true_weights(self, writes: bool = False) -> Iterator[Weights]:
        """For work on the weights besides steps. It sees past an average that is swapped in."""
        with self._lock, swaps.true_weights(self._swaps()), self._device.active(self._source):
            yield self._weights
            announce_writes(self._weights.tensors if writes else ())

    def _parts(self) -> dict[str, Part]:
        """All the state that a step changes, besides the weights."""
        averaged = {} if self._average is None else self._average._parts()
        prefixed = {f"average's {name}": part for name, part in averaged.items()}
        return {"step counts": self._counters, **self._buffers, **prefixed}

    def _new_part(self, name: str) -> Part:
        if name in self._rule.moments:
            return Buffer(name, self._weights.layout, self._dtypes_of(name))
        return self._parts()[name].twin()

    @property
    def _kind(self) -> str:
        """The nearest class that is ours or has a rule of its own."""
        classes = type(self).__mro__
        return next(
            c for c in classes if "rule" in vars(c) or c.__module__.startswith("fastslope")
        ).__name__

    def _state(self) -> State:
        with self._true_weights() as weights:
            layout, average = weights.layout, self._average
            return {
                **layout.described(),
                "weights": saved(self._device, weights.bits, layout.dtypes),
                **self._state_beside_weights(),
                "average": None if average is None else average._versioned(average._state()),
            }

    def _state_beside_weights(self) -> State:
        return {
            **super()._state(),
            "options": _plain(self._options),
            "groups": {pattern: _plain(options) for pattern, options in self._patterns.items()},
            "moments": {name: self._buffers[name]._state() for name in self._in_use},
        }

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        with self._lock:
            self._follow_weights()
        layout = self._weights.layout
        layout.require(state)
        if (state["average"] is None) != (self._average is None):
            raise ValueError("only one of the state and this optimizer has an average")
        load = together(
            loading("weights", layout, self._weights.bits, layout.dtypes, state["weights"]),
            self._prepare_beside_weights(state),
            *([] if self._average is None else [self._average._checked(state["average"])]),
        )

        def commit() -> None:
            with self._true_weights(writes=True):
                load()

        return commit

    def _prepare_beside_weights(self, state: Mapping[str, Any]) -> Commit:
        """State without groups, which is older than they are, leaves them as they are."""
        declared, groups, moments = super()._prepare(state), state["groups"], state["moments"]
        patterns = self._patterns if groups is None else self._checked_patterns(groups)
        buffers, adopt = self._prepare_options(self._rule.checked(state["options"]), patterns)
        if moments.keys() != buffers.keys():
            raise ValueError(f"state has the moments {list(moments)}, not {list(buffers)}")

        def clear_others() -> None:
            with self._device.active(self._source):
                for name in self._buffers.keys() - buffers.keys():
                    self._buffers[name].memory.fill(0)

        loads = [buffer._prepare(moments[name]) for name, buffer in buffers.items()]
        return together(declared, *loads, clear_others, adopt)

    def _arguments(self) -> dict[str, Any]:
        with self._lock:
            if self._swaps():
                raise RuntimeError("cannot copy an optimizer while its weights hold an average")
        return {
            "weights": self._structure.pack(self._weights.given),
            "lr": self._rate.source,
            "average": self._average,
            "all_reduce": self._all_reduce,
            "state_dtype": self._state_dtype,
            "groups": self._patterns,
            **self._options,
        }

    def _pickled_state(self) -> State:
        with self._lock:
            return self._versioned(self._state_beside_weights())

    def _rebuild(self, state: State, **arguments: Any) -> None:
        average = arguments["average"]
        if average is not None and average._owner is not None:
            arguments["average"] = copy.copy(average)
        OptimizerState.__init__(self, **arguments)
        self._checked({"kind": self._kind, **state}, self._prepare_beside_weights)()


def _plain(options: Mapping[str, Any]) -> State:
    return {name: list(value) if type(value) is tuple else value for name, value in options.items()}
