"""The base of every optimizer, ours and the user's."""

import copy
import functools
import inspect
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from fastslope import _arrays, _checks
from fastslope._devices import Array
from fastslope._fused import pipeline
from fastslope._fused.buffers import Buffer, Counters, loading, saved
from fastslope._fused.graph import ARGUMENT, Cell, Node, Stream
from fastslope._fused.layout import address_of, working
from fastslope._fused.plan import Plan
from fastslope._fused.rate import Rate
from fastslope._fused.rule import GRAD_SCALE, LR, Rule
from fastslope._fused.runner import Runner
from fastslope._fused.snapshot import Snapshot
from fastslope._fused.weights import Weights, announce_writes
from fastslope._stateful import Commit, State, Stateful, require_same
from fastslope.average import Average

_ONE = 1.0


class Optimizer(Stateful):
    """Updates `weights` in place: an array, or a list or dict of arrays.

    Every optimizer takes these options, besides its rule's own:

    - `weight_decay`: adds this multiple of the weights to the gradient, or, if the class is
      `decoupled`, multiplies the weights by `1 - lr * weight_decay`.
    - `clip_norm`: scales the gradient down to this norm, taken over all arrays.
    - `skip_nonfinite`: skips a step whose gradient holds NaN or an infinity.
    - `average`: an `EMA`, `Polyak` or `SWA` to update in the same pass.
    - `state_dtype="bfloat16"`: halves the memory of the moments.
    - `seed`: of the stochastic rounding to half precision.
    - `all_reduce`: sums a float over ranks that each own a shard, to give them one norm.

    A subclass defines `rule`. It takes a weight, its gradient and any moments, which start at
    zero, and returns the weight and the moments. Its keywords are the options, and `t`, the step
    number from 1, if it wants that. It may use arithmetic and `fastslope.ops`.

    >>> import numpy as np
    >>> from fastslope import ops
    >>> class SignSGD(Optimizer):
    ...     def rule(w, g, *, lr=0.5):
    ...         return w - lr * ops.sign(g)
    >>> weights = np.zeros(2)
    >>> SignSGD(weights).step(np.array([3.0, -0.1])), weights
    (True, array([-0.5,  0.5]))
    """

    rule: ClassVar[Callable[..., Any]]
    decoupled: ClassVar[bool] = False
    # Defaults that replace those of the rule or of the shared options.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # An option's range, as (low, high) or with open ends, as in (0, 1, "[)").
    limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    _rule: ClassVar[Rule]
    _inputs: ClassVar[tuple[str, ...]] = ("grad",)
    _ready = True

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "rule"):
            return
        cls._rule = rule = Rule(cls.__name__, cls.rule, cls.defaults, cls.limits)
        for name in rule.defaults:
            if hasattr(Optimizer, name):
                raise TypeError(f"{cls.__name__}.rule cannot have an option named {name!r}")
            setattr(cls, name, _option(name))
        cls.__signature__ = _signature(cls.__init__, rule)  # type: ignore[attr-defined]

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
        if all_reduce is not None and not callable(all_reduce):
            raise TypeError(f"all_reduce must be callable, got {type(all_reduce).__name__}")
        options = self._rule.checked(options)
        self._weights = Weights(weights)
        self._structure, self._device = self._weights.layout.structure, self._weights.layout.device
        self._single, self._source = self._structure.kind == "array", self._weights.given[0]
        self._state_dtype = self._checked_state_dtype(state_dtype)
        self._average, self._all_reduce = average, all_reduce
        self._lock = threading.RLock() if average is None else average._lock
        self._buffers: dict[str, Buffer] = {}
        self._runners: dict[Any, Runner] = {}
        with self._device.active(self._source):
            self._settings = self._device.xp.zeros(2 + len(self._rule.settings(options)))
            self._squares = self._device.xp.zeros(2)
            self._counters = Counters(self._weights.layout, pipeline.COUNTERS)
        self._applied = self._counters.memory[0, pipeline.APPLIED, ...]
        self._as_result = self._device.backend("update").as_result
        self._rate = Rate(self._device, self._settings[LR : LR + 1])
        self.lr = self._rule.default_lr if lr is None else lr
        self._form: list[Any] = []
        self._adopt(options)
        if average is not None:
            average._fuse(self._weights.layout)

    def _checked_state_dtype(self, dtype: Any) -> str | None:
        name = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
        own = {working(slot.dtype) for slot in self._weights.layout.slots}
        if dtype is None or own == {name}:
            return None
        return _checks.choice("state_dtype", name, ("bfloat16", "float32"))

    def __repr__(self) -> str:
        changed = {n: v for n, v in self._options.items() if v != self._rule.defaults[n]}
        extras = {"average": self._average, "state_dtype": self._state_dtype}
        shown = {"lr": self.lr, **changed, **{n: v for n, v in extras.items() if v is not None}}
        return f"{type(self).__name__}({', '.join(f'{n}={v!r}' for n, v in shown.items())})"

    def step(self, grad: Any, *, grad_scale: Any = _ONE, zero_grad: bool = False) -> Any:
        """Takes one step. The result is false if `skip_nonfinite` skipped it.

        The gradient is multiplied by `grad_scale` before anything else. `zero_grad` leaves it
        zeroed, after a skipped step too. In a list or dict, None leaves that array alone.
        """
        given = (grad,) if self._single else self._structure.items("grad", grad)
        return self._step(given, grad_scale, zero_grad)

    def _step(self, given: tuple[Any, ...], scale: Any, zero_grad: bool) -> Any:
        kind: Any = zero_grad is not False and _checks.flag("zero_grad", zero_grad)
        with self._lock:
            if scale is not _ONE:
                if type(scale) is not float and _arrays.on_gpu(scale):
                    scale, kind = self._keep_on_device(scale), (kind, "device")
                scale = _checks.real("grad_scale", scale)
            if self._average is not None and self._average._swapped:
                raise RuntimeError("cannot step while the average is swapped into the weights")
            (self._runners.get(kind) or self._runner(kind)).run(given, scale)
            return self._as_result(self._applied) if self._may_skip else True

    @property
    def lr(self) -> float:
        """The rate. Set it to a number, or to a one-element float64 array to read at each step."""
        return self._rate.get()

    @lr.setter
    def lr(self, value: Any) -> None:
        with self._lock:
            address = self._rate.address
            self._rate.set(value, self._source)
            if self._rate.address != address:
                self._runners.clear()

    @property
    def weights(self) -> Any:
        """The caller's own arrays."""
        return self._structure.pack(self._weights.given)

    @property
    def average(self) -> Average | None:
        return self._average

    @property
    def steps(self) -> int:
        """How many steps have been taken, without the skipped ones."""
        return int(self._counters.read()[0, pipeline.STEPS])

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped. Like `grad_norm`, it is no part of the state."""
        return int(self._counters.read()[0, pipeline.SKIPPED_STEPS])

    @property
    def grad_norm(self) -> float | None:
        """The last gradient's norm, scaled but not clipped; None if no option measures it."""
        measured = self._may_skip or self._options["clip_norm"] is not None
        return float(self._counters.read()[0, pipeline.GRAD_NORM]) if measured else None

    @property
    def options(self) -> dict[str, Any]:
        """A copy of the options that `configure` can change. Each is also an attribute."""
        return dict(self._options)

    def configure(self, **options: Any) -> None:
        """Changes options between steps."""
        with self._lock:
            self._adopt(self._rule.checked({**self._options, **options}))

    def _adopt(self, options: dict[str, Any]) -> None:
        rule, form = self._rule, self._rule.form(options)
        with self._device.active(self._source):
            if form != self._form:
                in_use = self._buffer_dtypes(options)
                for name in in_use.keys() - self._buffers.keys():
                    self._buffers[name] = Buffer(self._weights.layout, in_use[name])
                self._form, self._in_use = form, list(in_use)
                self._runners.clear()
            self._settings[2:] = self._device.xp.asarray(rule.settings(options))
        self._options, self._may_skip = options, options["skip_nonfinite"]

    def _buffer_dtypes(self, options: Mapping[str, Any]) -> dict[str, list[str]]:
        dtypes = [self._state_dtype or working(slot.dtype) for slot in self._weights.layout.slots]
        return dict.fromkeys(self._rule.moments_in_use(options), dtypes)

    def _operands(self) -> dict[str, Any]:
        rule, buffers = self._rule, self._buffers
        return {
            "rate": self._rate.address,
            "settings": address_of(self._settings),
            "squares": address_of(self._squares),
            "counters": self._counters.addresses,
            **{
                rule.operand(n) if n in rule.moments else n: buffers[n].addresses
                for n in self._in_use
            },
            **({} if self._average is None else self._average._operands()),
        }

    def _runner(self, kind: Any) -> Runner:
        zero_grad, scale = (
            (kind[0], Cell("settings", GRAD_SCALE)) if type(kind) is tuple else (kind, ARGUMENT)
        )
        # Closing over `self` would make a cycle, and keep the moments alive until a collection.
        rule, options, state_dtype = self._rule, self._options, self._state_dtype
        names, gradient, decoupled = self._inputs, self._gradient, self.decoupled
        average, may_be_absent = self._average, not self._single

        def planner(dtype: str, *input_dtypes: str) -> list[Plan]:
            inputs = list(map(Stream, names, input_dtypes))
            step = pipeline.Step(
                functools.partial(rule.apply, options, state_dtype or working(dtype)),
                inputs,
                gradient(dtype, scale, *inputs),
                rule.symbols(options),
                decoupled,
                may_be_absent,
                zero_grad,
                average and functools.partial(average._averaging, dtype),
            )
            return pipeline.plans(step, dtype)

        self._runners[kind] = Runner(
            self._weights.layout,
            self._operands(),
            names,
            planner,
            write=zero_grad,
            weights=self._weights,
            totals=self._squares,
            between=self._all_reduce
            and functools.partial(_reduce, self._all_reduce, self._device, self._squares),
        )
        return self._runners[kind]

    @staticmethod
    def _gradient(dtype: str, scale: Node, *inputs: Stream) -> Node:
        return inputs[0] * scale

    def _keep_on_device(self, scale: Any) -> float:
        array, device = _arrays.view("grad_scale", scale)  # type: ignore[misc]
        if device is not self._device or array.size != 1 or array.dtype.kind != "f":
            raise ValueError(f"grad_scale must be a number, or one float on {self._device}")
        with device.active(scale):
            self._settings[GRAD_SCALE : GRAD_SCALE + 1] = array.reshape(1)
        return _ONE

    def _snapshot(self) -> Snapshot:
        return Snapshot(self)

    def _refresh(self) -> None:
        self._weights.refresh()

    def _memory(self) -> dict[str, Array]:
        """All that a step changes, besides the weights."""
        memory = {f"buffer {name}": buffer.memory for name, buffer in self._buffers.items()}
        memory["counters"] = self._counters.memory[:, : pipeline.SKIPPED_STEPS]
        return memory if self._average is None else memory | self._average._memory()

    @property
    def _kind(self) -> str:
        ours = (
            c
            for c in type(self).__mro__
            if "rule" in vars(c) or c.__module__.startswith("fastslope")
        )
        return next(ours).__name__

    def _state(self) -> State:
        with self._lock:
            self._weights.refresh()
            layout = self._weights.layout
            return {
                **layout.described(),
                "weights": saved(self._device, self._weights.bits, [s.dtype for s in layout.slots]),
                **self._state_beside_weights(),
                "average": self._average and self._average.state_dict(),
            }

    def _state_beside_weights(self) -> State:
        counters = self._counters.read()
        return {
            "lr": self.lr,
            "options": {n: list(v) if type(v) is tuple else v for n, v in self._options.items()},
            "state_dtype": self._state_dtype,
            "steps": int(counters[0, pipeline.STEPS]),
            "updates": [int(count) for count in counters[:, pipeline.UPDATES]],
            "moments": {name: self._buffers[name].saved() for name in self._in_use},
        }

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        weights, layout = self._weights, self._weights.layout
        with self._lock:
            weights.refresh()
        layout.require(state)
        dtypes = [slot.dtype for slot in layout.slots]
        commits = [
            loading("weights", self._device, weights.bits, dtypes, state["weights"]),
            self._prepare_beside_weights(state),
        ]
        if (state["average"] is None) != (self._average is None):
            raise ValueError("only one of the state and this optimizer has an average")
        if self._average is not None:
            commits.append(self._average._checked(state["average"]))

        def commit() -> None:
            with self._lock:
                for action in commits:
                    action()
                announce_writes(weights.tensors)

        return commit

    def _prepare_beside_weights(self, state: Mapping[str, Any]) -> Commit:
        require_same(state, state_dtype=self._state_dtype)
        layout, lr = self._weights.layout, _checks.real("lr", state["lr"], 0.0)
        options = self._rule.checked(state["options"])
        counters = np.zeros((len(layout.slots), pipeline.COUNTERS))
        counters[:, pipeline.STEPS] = _checks.integer("steps", state["steps"])
        if len(state["updates"]) != len(counters):
            raise ValueError(f"state must count the updates of {len(counters)} arrays")
        counters[:, pipeline.UPDATES] = [_checks.integer("updates", n) for n in state["updates"]]
        in_use = self._buffer_dtypes(options)
        if state["moments"].keys() != in_use.keys():
            raise ValueError(f"state has moments {list(state['moments'])}, not {list(in_use)}")
        with self._device.active(self._source):
            buffers = {n: self._buffers.get(n) or Buffer(layout, d) for n, d in in_use.items()}
        commits = [buffer.loading(name, state["moments"][name]) for name, buffer in buffers.items()]

        def commit() -> None:
            self._buffers.update(buffers)
            self._adopt(options)
            for name in self._buffers.keys() - buffers.keys():
                self._buffers[name].memory.fill(0)
            for action in commits:
                action()
            self._counters.write(counters)
            if isinstance(self._rate.source, float):  # an array's owner restores it
                self.lr = lr

        return commit

    def __getstate__(self) -> dict[str, Any]:
        """The weights go as objects, so a model copied with its optimizer stays tied to it."""
        with self._lock:
            return {
                "weights": self.weights,
                "lr": self._rate.source,
                "average": self._average,
                "all_reduce": self._all_reduce,
                "state": self._state_beside_weights(),
                "attributes": {n: v for n, v in vars(self).items() if not n.startswith("_")},
            }

    def __setstate__(self, kept: dict[str, Any]) -> None:
        state, average = kept["state"], kept["average"]
        if average is not None and average._fused:  # a shallow copy
            average = copy.copy(average)
        Optimizer.__init__(
            self,
            kept["weights"],
            kept["lr"],
            average=average,
            state_dtype=state["state_dtype"],
            all_reduce=kept["all_reduce"],
            **state["options"],
        )
        self._prepare_beside_weights(state)()
        vars(self).update(kept["attributes"])


def _reduce(all_reduce: Callable[[float], float], device: Any, squares: Array) -> None:
    """One call, and a second on every rank if the sum overflows."""
    usual, huge = device.to_host(squares).tolist()
    unit = pipeline.HUGE_UNIT
    total = [_checks.number("all_reduce's result", all_reduce(usual + huge * unit * unit)), 0.0]
    if total[0] == math.inf:
        total = [0.0, _checks.number("all_reduce's result", all_reduce(huge + usual / unit / unit))]
    squares[...] = device.xp.asarray(total)


def _option(name: str) -> property:
    return property(
        lambda self: self._options[name], lambda self, value: self.configure(**{name: value})
    )


def _signature(initialiser: Callable[..., None], rule: Rule) -> inspect.Signature | None:
    """So that `help` shows the rule's options and their defaults."""
    if initialiser is not Optimizer.__init__:
        return None
    _, weights, lr, *shared, _ = inspect.signature(initialiser).parameters.values()
    own = [inspect.Parameter(n, lr.KEYWORD_ONLY, default=d) for n, d in rule.defaults.items()]
    return inspect.Signature([weights, lr.replace(default=rule.default_lr), *own, *shared])
