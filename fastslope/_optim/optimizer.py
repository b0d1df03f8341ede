"""The base of every optimizer, ours and the user's."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from fastslope._compile.trace import Symbol
from fastslope._core import checks, interop
from fastslope._fused.layout import working
from fastslope._fused.operands import ARGUMENT, Cell, Element
from fastslope._fused.plan import Plan
from fastslope._fused.runner import Runner
from fastslope._optim import pipeline
from fastslope._optim.averages.base import Average
from fastslope._optim.optimizer_state import OptimizerState
from fastslope._optim.shards import reduce_squares
from fastslope._optim.signature import GRAD_SCALE, Rule
from fastslope._optim.snapshot import Snapshot

_ONE = 1.0


class Optimizer(OptimizerState):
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

    _inputs: ClassVar[tuple[str, ...]] = ("grad",)

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "rule"):
            return
        cls._rule = rule = Rule(cls.__name__, cls.rule, cls.defaults, cls.limits)
        for name in rule.defaults:
            if hasattr(Optimizer, name):
                raise TypeError(f"{cls.__name__}.rule cannot have an option named {name!r}")
            setattr(cls, name, _option(name))
        cls.__signature__ = _signature(cls.__init__, rule)  # type: ignore[attr-defined]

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
        kind: Any = zero_grad is not False and checks.flag("zero_grad", zero_grad)
        with self._lock:
            if scale is not _ONE:
                if type(scale) is not float and interop.on_gpu(scale):
                    scale, kind = self._keep_on_device(scale), (kind,)
                scale = checks.real("grad_scale", scale)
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
            self._rate.set(value, self._source)

    @property
    def weights(self) -> Any:
        """The caller's own arrays."""
        return self._structure.pack(self._weights.given)

    @property
    def average(self) -> Average | None:
        return self._average

    @property
    def state_dtype(self) -> str | None:
        return self._state_dtype

    @property
    def steps(self) -> int:
        """How many steps have been taken, without the skipped ones."""
        return int(self._counters.first(pipeline.STEPS))

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped. Like `grad_norm`, it is no part of the state."""
        return int(self._reports.first(pipeline.SKIPPED_STEPS))

    @property
    def grad_norm(self) -> float | None:
        """The last gradient's norm, scaled but not clipped; None if no option measures it."""
        measured = self._may_skip or self._options["clip_norm"] is not None
        return self._reports.first(pipeline.GRAD_NORM) if measured else None

    @property
    def options(self) -> dict[str, Any]:
        """A copy of the options that `configure` can change. Each is also an attribute."""
        return dict(self._options)

    def configure(self, **options: Any) -> None:
        """Changes options between steps."""
        with self._lock:
            self._adopt(self._rule.checked({**self._options, **options}))

    def _runner(self, kind: Any) -> Runner:
        """`kind` is `zero_grad`, in a tuple if the gradient's scale is on the device."""
        on_device = type(kind) is tuple
        zero_grad, scale = (
            (kind[0], Cell("settings", GRAD_SCALE)) if on_device else (kind, ARGUMENT)
        )
        # Closing over `self` would make a cycle, and keep the moments alive until a collection.
        rule, options, state_dtype = self._rule, self._options, self._state_dtype
        names, gradient, decoupled = self._inputs, self._gradient, self.decoupled
        average, may_be_absent = self._average, not self._single

        def planner(dtype: str, *input_dtypes: str) -> list[Plan]:
            inputs = list(map(Element, names, input_dtypes))
            step = pipeline.Step(
                functools.partial(rule.apply, options, state_dtype or working(dtype)),
                inputs,
                gradient(dtype, scale, *inputs),
                rule.symbols(options),
                decoupled,
                may_be_absent,
                zero_grad,
                None if average is None else functools.partial(average._averaging, dtype),
            )
            return pipeline.plans(step, dtype)

        reduce = functools.partial(reduce_squares, self._all_reduce, self._device, self._squares)
        self._runners[kind] = Runner(
            self._weights.layout,
            self._operands(),
            names,
            planner,
            write=zero_grad,
            weights=self._weights,
            totals=self._squares,
            between=None if self._all_reduce is None else reduce,
        )
        return self._runners[kind]

    @staticmethod
    def _gradient(dtype: str, scale: Symbol, *inputs: Element) -> Any:
        return inputs[0] * scale

    def _keep_on_device(self, scale: Any) -> float:
        array, device = interop.view("grad_scale", scale)  # type: ignore[misc]
        if device is not self._device or array.size != 1 or array.dtype.kind != "f":
            raise ValueError(f"grad_scale must be a number, or one float on {self._device}")
        with device.active(scale):
            self._settings[GRAD_SCALE : GRAD_SCALE + 1] = array.reshape(1)
        return _ONE

    def _snapshot(self) -> Snapshot:
        return Snapshot(self)


def _option(name: str) -> property:
    return property(
        lambda self: self._options[name], lambda self, value: self.configure(**{name: value})
    )


def _signature(initialiser: Callable[..., None], rule: Rule) -> inspect.Signature | None:
    """So that `help` shows the rule's options and their defaults."""
    if initialiser is not OptimizerState.__init__:
        return None
    _, weights, lr, *shared, _ = inspect.signature(initialiser).parameters.values()
    own = [inspect.Parameter(n, lr.KEYWORD_ONLY, default=d) for n, d in rule.defaults.items()]
    return inspect.Signature([weights, lr.replace(default=rule.default_lr), *own, *shared])
