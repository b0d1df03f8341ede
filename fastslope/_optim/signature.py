"""What a rule's signature declares: its moments and its options."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fastslope._compile import trace
from fastslope._core import checks
from fastslope._fused.operands import Cell, Element, Setting, at
from fastslope._fused.plan import operands_behind
from fastslope._optim import rate

# A group's settings in device memory: its multiple of the rate, then the numbers among its options.
_LR_SCALE, _FIRST_OPTION = range(2)

_SHARED = {"weight_decay": 0.0, "clip_norm": None, "skip_nonfinite": False, "seed": 0}
_SHARED_LIMITS = {"weight_decay": (0.0, math.inf), "clip_norm": (0.0, math.inf, "(]")}


class Rule:
    def __init__(
        self,
        owner: str,
        function: Callable[..., Any],
        defaults: Mapping[str, Any],
        limits: Mapping[str, Any],
    ) -> None:
        self.owner, self._function, self._limits = owner, function, {**_SHARED_LIMITS, **limits}
        parameters = inspect.signature(function).parameters.values()
        positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
        keywords = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self._keywords = list(keywords)
        keywords.pop("t", None)
        if (
            len(positional) < 2
            or "lr" not in keywords
            or any(p.default is not p.empty or p.kind in _VARIADIC for p in positional)
            or any(default is inspect.Parameter.empty for default in keywords.values())
            or not keywords.keys().isdisjoint(_SHARED)
        ):
            raise TypeError(
                f"{owner}.rule must be like rule(w, g, moment, ..., *, lr=default, "
                f"option=default, ...), with no option named {', '.join(_SHARED)}"
            )
        self.moments = [p.name for p in positional[2:]]
        self.defaults = {**keywords, **_SHARED, **defaults}
        self.default_lr = self.defaults.pop("lr")
        self.setting_count = len(self.settings(self.defaults))

    def checked(
        self, options: Mapping[str, Any], others: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """All options as plain values. The missing ones are as in `others`, or the defaults."""
        checked = dict(others or self._plain_defaults)
        for name, value in options.items():
            if name not in checked:
                raise TypeError(
                    f"{self.owner} has no option {name!r}; it has {', '.join(self.defaults)}"
                )
            checked[name] = self._checked(name, value, self.defaults[name])
        return checked

    @functools.cached_property
    def _plain_defaults(self) -> dict[str, Any]:
        return self.checked(self.defaults, self.defaults)

    def _checked(self, name: str, value: Any, default: Any) -> Any:
        if isinstance(default, bool):
            return checks.flag(name, value)
        if isinstance(default, tuple):
            if not hasattr(value, "__len__") or len(value) != len(default):
                raise ValueError(f"{name} must be {len(default)} numbers, got {value!r}")
            return tuple(self._checked(name, item, 0.0) for item in value)
        if name == "seed":
            return checks.integer(name, value)
        if value is None and default is None:
            return None
        return checks.real(name, value, *self._limits.get(name, ()))

    def settings(self, options: Mapping[str, Any], lr_scale: float = 1.0) -> list[float]:
        """The numbers behind `symbols`."""
        numbers = [lr_scale]
        for value in options.values():
            numbers += value if type(value) is tuple else (value or 0.0,)
        return numbers

    def symbols(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Flags, None and zeros stay plain: they choose the code. Other numbers are settings."""
        indices: Iterator[int] = itertools.count(_FIRST_OPTION)

        def symbol(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(symbol(name, item) for item in value)
            setting = Setting("settings", next(indices))
            return setting if name == "seed" or (value and value is not True) else value

        return {
            "lr": at(Cell("rate", rate.ADDRESS)) * Cell("settings", _LR_SCALE),
            **{n: symbol(n, value) for n, value in options.items()},
        }

    def form(self, options: Mapping[str, Any]) -> tuple[Any, ...]:
        """Equal for two sets of options if they run the same code."""
        values = {**options, "seed": 0}.values()
        return tuple([tuple(map(bool, v)) if type(v) is tuple else v and True for v in values])

    def apply(
        self, options: Mapping[str, Any], dtype: str, w: Any, g: Any, t: Any
    ) -> tuple[Any, list[tuple[Element, Any]]]:
        """The new weight, and each moment that changes with its new value."""
        known = {**self.symbols(options), "t": t}
        old = [Element(self.operand(name), dtype) for name in self.moments]
        try:
            result = self._function(w, g, *old, **{name: known[name] for name in self._keywords})
            w, *new = result if isinstance(result, tuple) else (result,)
            w, *new = map(trace.real, (w, *new))
        except TypeError as error:
            raise TypeError(f"{self.owner}.rule is not plain arithmetic: {error}") from error
        if len(new) != len(old):
            raise TypeError(f"{self.owner}.rule must return {', '.join(['w', *self.moments])}")
        return w, [
            (before, after) for before, after in zip(old, new, strict=True) if after is not before
        ]

    def moments_in_use(self, options: Mapping[str, Any]) -> list[str]:
        """A moment that is returned untouched and never read takes no memory."""
        w, g = Element("weights", "float64"), Element("grad", "float64")
        w, changed = self.apply(options, "float64", w, g, Cell("updates", 0))
        used = operands_behind([w, *itertools.chain.from_iterable(changed)])
        return [name for name in self.moments if self.operand(name) in used]

    def operand(self, buffer: str) -> str:
        """Moments go by number in kernels, where the user's names might clash with ours."""
        return f"moment{self.moments.index(buffer)}" if buffer in self.moments else buffer


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
