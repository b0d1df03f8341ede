"""The base of every optimizer, ours and the user's."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from fastslope._compile.objects import refuse_overrides
from fastslope._core import checks, interop, swaps
from fastslope._fused.layout import working
from fastslope._optim import norm, pipeline
from fastslope._optim.averages.base import Average
from fastslope._optim.averages.swap import REFUSAL
from fastslope._optim.groups import Patterns
from fastslope._optim.optimizer_state import STEPS, OptimizerState
from fastslope._optim.recipe import SCALE_ON_DEVICE
from fastslope._optim.signature import Rule
from fastslope._optim.snapshot import Snapshot
from fastslope._optim.stepper import take_step

_ONE = 1.0


class Optimizer(OptimizerState):
    """Updates `weights` in place: an array, or any nest of dicts, lists and tuples of arrays.

    Every optimizer takes these options, besides its rule's own:

    - `weight_decay`: adds this multiple of the weights to the gradient, or, if the class is
      `decoupled`, multiplies the weights by `1 - lr * weight_decay`.
    - `clip_norm`: scales the gradient down to this norm, taken over all arrays.
    - `skip_nonfinite`: skips a step whose gradient holds NaN or an infinity.
    - `groups`: options, and an `lr_scale`, for the arrays whose paths match, as in
      `{"*/bias": {"weight_decay": 0}}`.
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
    # Defaults that replace those of the rule or of the shared options.
    defaults: ClassVar[Mapping[str, Any]] = {}
    # An option's range, as (low, high) or with open ends, as in (0, 1, "[)").
    limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    __slots__ = ()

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
        extras = {
            "groups": self._patterns or None,
            "average": self._average,
            "state_dtype": self._state_dtype,
        }
        shown = {"lr": self.lr, **changed, **{n: v for n, v in extras.items() if v is not None}}
        return f"{type(self).__name__}({', '.join(f'{n}={v!r}' for n, v in shown.items())})"

    def step(self, grad: Any, *, grad_scale: Any = _ONE, zero_grad: bool = False) -> Any:
        """Takes one step. The result is false if `skip_nonfinite` skipped it.

        The gradient is multiplied by `grad_scale` before anything else. `zero_grad` leaves it
        zeroed, after a skipped step too. An array's gradient may be `SparseRows`, and in a nest
        None, which leaves the array alone.
        """
        given = (grad,) if self._single else self._structure.items("grad", grad)
        return self._step(given, grad_scale, zero_grad)

    def _step(self, given: tuple[Any, ...], scale: Any, zero_grad: bool) -> Any:
        kind: int = zero_grad is not False and checks.flag("zero_grad", zero_grad)
        with self._lock:
            if scale is not _ONE:
                if type(scale) is not float and interop.on_gpu(scale):
                    scale, kind = self._keep_on_device(scale), kind | SCALE_ON_DEVICE
                scale = checks.real("grad_scale", scale)
            if swaps.active:
                self._refuse_if_swapped()
            if self._rate.polled:
                self._rate.poll()
            runner = self._quick.get(kind)
            if runner is None or not runner.repeat(given, scale):
                self._check_and_step(given, scale, kind)
            return self._as_result(self._applied) if self._may_skip else True

    def _refuse_if_swapped(self) -> None:
        if self._swaps() or (self._average is not None and self._average._is_swapped()):
            raise RuntimeError(REFUSAL)

    def _check_and_step(self, given: tuple[Any, ...], scale: float, kind: int) -> None:
        while (call := self._stepper.check(given, kind)) is None:
            self._follow_weights()
        shared = self._all_reduce
        take_step([call], scale, None if shared is None else functools.partial(norm.add_up, shared))

    @property
    def lr(self) -> float:
        """The rate. Set it to a number, or to a one-element array to read at each step."""
        return self._rate.get()

    @lr.setter
    def lr(self, value: Any) -> None:
        with self._lock:
            self._rate.set(value)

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
        return int(self._counters.first(STEPS))

    @property
    def skipped_steps(self) -> int:
        """How many steps this object has skipped. Like `grad_norm`, it is no part of the state."""
        return int(self._stepper.report(pipeline.SKIPPED_STEPS))

    @property
    def grad_norm(self) -> float | None:
        """The last gradient's norm, scaled but not clipped; None if no option measures it."""
        return self._stepper.report(pipeline.GRAD_NORM) if self._stepper.measures else None

    @property
    def options(self) -> dict[str, Any]:
        """A copy of the options that `configure` can change. Each is also an attribute."""
        return dict(self._options)

    def configure(self, **options: Any) -> None:
        """Changes options between steps, for the arrays whose group does not set them."""
        with self._lock:
            self._configure(self._rule.checked(options, self._options), self._patterns)

    @property
    def groups(self) -> Patterns:
        """A copy of the groups' options. Set it anew to change them."""
        return {pattern: dict(options) for pattern, options in self._patterns.items()}

    @groups.setter
    def groups(self, groups: Mapping[str, Mapping[str, Any]] | None) -> None:
        with self._lock:
            self._configure(self._options, self._checked_patterns(groups))

    def _keep_on_device(self, scale: Any) -> float:
        array, device = interop.view("grad_scale", scale)  # type: ignore[misc]
        if device is not self._device or array.size != 1 or array.dtype.kind != "f":
            raise ValueError(f"grad_scale must be a number, or one float on {self._device}")
        with device.active(scale):
            self._device_scale[...] = array.reshape(1)
        return _ONE

    def _snapshot(self) -> Snapshot:
        return Snapshot(self)

    @property
    def _numba_type_(self) -> Any:
        refuse_overrides(self, Optimizer, "step", "lr")
        (_, dtype, order), *_ = self._weights.layout.slots
        if not (self._single and isinstance(self._source, np.ndarray) and dtype == working(dtype)):
            raise TypeError(
                "a compiled function takes an optimizer of one float32 or float64 NumPy array; "
                "fastslope.flatten makes one of many"
            )
        return self._device.backend("_optim.compiled").numba_type(dtype, order)

    def _enter_compiled(self) -> tuple[int, Any]:
        with self._lock:
            self._refuse_if_swapped()
            runners, rate = self._stepper.runners, self._rate
            if "compiled" not in runners:
                shared = self._device.backend("_optim.compiled").Shared
                runners["compiled"] = shared(self._stepper, self._applied)
            rate.poll()
            needs_python = rate.polled or self._all_reduce is not None
            return runners["compiled"].entered(rate.lend(), needs_python), self._stepper

    def _step_for_compiled(self) -> None:
        self.step(self._stepper.runners["compiled"].gradient())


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
