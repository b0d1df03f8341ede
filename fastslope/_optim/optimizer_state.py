"""What an optimizer holds, and how that is saved, loaded and copied."""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fastslope._core import checks
from fastslope._core.atomic import give_lock
from fastslope._core.distributed import check_all_reduce
from fastslope._core.state import Commit, State, Stateful, require_same, together
from fastslope._fused.buffers import Buffer, Counters, Part, loading, saved
from fastslope._fused.layout import address_of, working
from fastslope._fused.runner import Runner
from fastslope._fused.weights import Weights, announce_writes
from fastslope._optim import pipeline
from fastslope._optim.averages.base import Average
from fastslope._optim.rate import Rate
from fastslope._optim.signature import FIRST_OPTION, Rule


class OptimizerState(Stateful):
    _rule: ClassVar[Rule]
    _needs_anchor: ClassVar[bool] = False
    _lock: Any
    __slots__ = (
        "_accumulator",
        "_all_reduce",
        "_applied",
        "_as_result",
        "_average",
        "_buffers",
        "_counters",
        "_device",
        "_early_snapshots",
        "_forms",
        "_in_use",
        "_lock",
        "_may_skip",
        "_options",
        "_rate",
        "_ready",
        "_reports",
        "_runners",
        "_settings",
        "_single",
        "_source",
        "_squares",
        "_state_dtype",
        "_structure",
        "_weights",
    )

    def __init__(
        self,
        weights: Any,
        lr: Any = None,
        *,
        average: Average | None = None,
        state_dtype: Any = None,
        all_reduce: Callable[[float], float] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError("an optimizer needs a rule: use SGD, Adam, or a subclass with `rule`")
        if average is not None and not isinstance(average, Average):
            raise TypeError(f"average must be an EMA, Polyak or SWA, got {average!r}")
        if average is not None and average._fused:
            raise ValueError("average already belongs to another optimizer")
        check_all_reduce(all_reduce)
        options = self._rule.checked(options)
        self._ready = not self._needs_anchor  # to step
        self._weights = Weights(weights)
        layout, self._source = self._weights.layout, self._weights.given[0]
        self._structure, _, self._device = layout
        self._single = self._structure.kind == "array"
        self._state_dtype = self._checked_state_dtype(state_dtype)
        self._average, self._all_reduce = average, all_reduce
        self._early_snapshots: weakref.WeakSet[Any] = weakref.WeakSet()  # from before `_ready`
        give_lock(self, None if average is None else average._lock)
        # Nothing in these is ever dropped: a captured CUDA graph may still point at it.
        self._buffers: dict[str, Buffer] = {}
        self._forms: dict[Any, tuple[list[str], dict[Any, Runner]]] = {}
        with self._device.active(self._source):
            self._settings = self._device.xp.zeros(FIRST_OPTION + len(self._rule.settings(options)))
            self._squares = self._device.xp.zeros(2)
            self._counters = Counters("counts", layout, pipeline.COUNTERS)
            self._reports = Counters("reports", layout, pipeline.REPORTS)
        self._applied = self._reports.memory[0, pipeline.APPLIED, ...]
        self._as_result = self._device.backend("_fused.update").as_result
        self._rate = Rate(self._device, self._settings)
        self._rate.set(self._rule.default_lr if lr is None else lr, self._source)
        self._adopt(options)
        self._accumulator = None if average is None else average._fuse(layout)

    def _checked_state_dtype(self, dtype: Any) -> str | None:
        name = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
        if dtype is None or {working(slot.dtype) for slot in self._weights.layout.slots} == {name}:
            return None
        return checks.choice("state_dtype", name, ("bfloat16", "float32"))

    def _adopt(self, options: dict[str, Any]) -> None:
        form = self._rule.form(options)
        with self._device.active(self._source):
            if form not in self._forms:
                in_use = self._buffer_dtypes(options)
                for name, dtypes in in_use.items():
                    if name not in self._buffers:
                        self._buffers[name] = Buffer(name, self._weights.layout, dtypes)
                self._forms[form] = list(in_use), {}
            self._settings[FIRST_OPTION:] = self._device.xp.asarray(self._rule.settings(options))
        self._in_use, self._runners = self._forms[form]
        self._options, self._may_skip = options, options["skip_nonfinite"]

    def _moment_dtypes(self) -> list[str]:
        return [self._state_dtype or working(slot.dtype) for slot in self._weights.layout.slots]

    def _buffer_dtypes(self, options: Mapping[str, Any]) -> dict[str, list[str]]:
        return dict.fromkeys(self._rule.moments_in_use(options), self._moment_dtypes())

    def _operands(self) -> dict[str, Any]:
        return {
            "settings": address_of(self._settings),
            "squares": address_of(self._squares),
            "counters": self._counters.addresses,
            "reports": self._reports.addresses,
            **{self._rule.operand(name): self._buffers[name].addresses for name in self._in_use},
            **({} if self._accumulator is None else self._accumulator.operands),
        }

    def _parts(self) -> dict[str, Part]:
        """All the state that a step changes, besides the weights."""
        averaged = {} if self._accumulator is None else self._accumulator.parts
        prefixed = {f"average's {name}": part for name, part in averaged.items()}
        return {"step counts": self._counters, **self._buffers, **prefixed}

    def _new_part(self, name: str) -> Part:
        if name in self._rule.moments:
            return Buffer(name, self._weights.layout, self._moment_dtypes())
        return self._parts()[name].twin()

    @property
    def _kind(self) -> str:
        """The nearest class that is ours or has a rule of its own."""
        classes = type(self).__mro__
        return next(
            c for c in classes if "rule" in vars(c) or c.__module__.startswith("fastslope")
        ).__name__

    def _state(self) -> State:
        with self._lock:
            self._weights.refresh()
            layout = self._weights.layout
            return {
                **layout.described(),
                "weights": saved(self._device, self._weights.bits, [s.dtype for s in layout.slots]),
                **self._state_beside_weights(),
                "average": None if self._average is None else self._average.state_dict(),
            }

    def _state_beside_weights(self) -> State:
        return {
            "lr": self._rate.get(),
            "options": {n: list(v) if type(v) is tuple else v for n, v in self._options.items()},
            "state_dtype": self._state_dtype,
            "counts": self._counters._state(),  # for each array, steps and updates
            "moments": {name: self._buffers[name]._state() for name in self._in_use},
        }

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        weights, layout = self._weights, self._weights.layout
        with self._lock:
            weights.refresh()
        layout.require(state)
        if (state["average"] is None) != (self._average is None):
            raise ValueError("only one of the state and this optimizer has an average")
        dtypes = [slot.dtype for slot in layout.slots]
        load = together(
            loading("weights", self._device, weights.bits, dtypes, state["weights"]),
            self._prepare_beside_weights(state),
            *([] if self._average is None else [self._average._checked(state["average"])]),
        )

        def commit() -> None:
            with self._lock:
                load()
                announce_writes(weights.tensors)

        return commit

    def _prepare_beside_weights(self, state: Mapping[str, Any]) -> Commit:
        require_same(state, state_dtype=self._state_dtype)
        layout, lr = self._weights.layout, checks.real("lr", state["lr"], 0.0)
        options, moments = self._rule.checked(state["options"]), state["moments"]
        in_use = self._buffer_dtypes(options)
        if moments.keys() != in_use.keys():
            raise ValueError(f"state has the moments {list(moments)}, not {list(in_use)}")
        with self._device.active(self._source):
            buffers = {n: self._buffers.get(n) or Buffer(n, layout, d) for n, d in in_use.items()}

        def adopt() -> None:
            with self._device.active(self._source):
                for name in self._buffers.keys() - buffers.keys():
                    self._buffers[name].memory.fill(0)
            self._buffers = buffers | self._buffers
            self._adopt(options)
            if isinstance(self._rate.source, float):  # an array's owner restores it
                self._rate.set(lr, self._source)

        return together(
            self._counters._prepare(state["counts"]),
            *(buffer._prepare(moments[name]) for name, buffer in buffers.items()),
            adopt,
        )

    def _arguments(self) -> dict[str, Any]:
        if self._weights.swapped:
            raise RuntimeError("cannot copy an optimizer while its weights hold an average")
        return {
            "weights": self._structure.pack(self._weights.given),
            "lr": self._rate.source,
            "average": self._average,
            "all_reduce": self._all_reduce,
            "state_dtype": self._state_dtype,
            **self._options,
        }

    def _pickled_state(self) -> State:
        with self._lock:
            return self._versioned(self._state_beside_weights())

    def _rebuild(self, state: State, **arguments: Any) -> None:
        average = arguments["average"]
        if average is not None and average._fused:
            arguments["average"] = copy.copy(average)
        OptimizerState.__init__(self, **arguments)
        self._checked({"kind": self._kind, **state}, self._prepare_beside_weights)()
