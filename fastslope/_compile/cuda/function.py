"""Turns a straight-line Python function into a CUDA device function, by calling it on symbols."""

import math
import numbers
import typing
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

_BOOL, _INT = "bool", "long long"


def _binary(operator: str, swap: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    def method(self: "Symbol", other: Any) -> "Symbol":
        return self.trace.binary(operator, *((other, self) if swap else (self, other)))

    return method


class Symbol:
    """A value that is known only on the device. Each operation on it adds a line to its trace."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, trace: "_Trace", kind: str, text: str) -> None:
        self.trace, self.kind, self.text = trace, kind, text

    __add__, __radd__ = _binary("+"), _binary("+", True)
    __sub__, __rsub__ = _binary("-"), _binary("-", True)
    __mul__, __rmul__ = _binary("*"), _binary("*", True)
    __truediv__, __rtruediv__ = _binary("/"), _binary("/", True)
    __and__ = __rand__ = _binary("&")
    __or__ = __ror__ = _binary("|")
    __lt__, __le__, __gt__, __ge__ = _binary("<"), _binary("<="), _binary(">"), _binary(">=")
    __eq__, __ne__ = _binary("=="), _binary("!=")  # type: ignore[assignment]

    def __pos__(self) -> "Symbol":
        return self

    def __neg__(self) -> "Symbol":
        return self.trace.line(_INT if self.kind == _BOOL else self.kind, f"-{self.text}")

    def __invert__(self) -> "Symbol":
        return self.trace.line(self.kind, f"{'!' if self.kind == _BOOL else '~'}{self.text}")

    def __abs__(self) -> "Symbol":
        if self.kind == self.trace.real:
            return self.primitive("fabs", self)
        return self.primitive("where", self < 0, -self, self)

    def __pow__(self, power: Any) -> "Symbol":
        if isinstance(power, numbers.Real) and power in (1, 2, 3, 4):
            return self if power == 1 else self ** (power - 1) * self
        return self.primitive("pow", self, power)

    def __rpow__(self, base: Any) -> "Symbol":
        return self.primitive("pow", base, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "it branches on a value, with if, and, or, not, min or max; "
            "use & and |, and where, minimum and maximum from fastslope.ops"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("it needs a value as a Python number; use the functions in fastslope.ops")

    def primitive(self, name: str, *arguments: Any) -> Any:
        """`where`, or the function of real numbers that has this name in CUDA's math library."""
        trace = self.trace
        if name == "where":
            return trace.select(*arguments)
        texts = ", ".join(trace.text(argument, trace.real) for argument in arguments)
        return trace.line(trace.real, f"{name}({texts})")


class _Trace:
    def __init__(self, real: str) -> None:
        self.real = real
        self.lines: list[str] = []
        self.structs: dict[str, str] = {}

    def line(self, kind: str, expression: str) -> Symbol:
        name = f"t{len(self.lines)}"
        self.lines.append(f"    const {kind} {name} = {expression};\n")
        return Symbol(self, kind, name)

    def kind(self, *values: Any) -> str:
        """The widest C type among scalars."""
        return max(map(self._kind, values), key=(_BOOL, _INT, self.real).index)

    def _kind(self, value: Any) -> str:
        if isinstance(value, Symbol):
            return value.kind
        if isinstance(value, bool | np.bool_):
            return _BOOL
        if isinstance(value, numbers.Real):
            return _INT if isinstance(value, numbers.Integral) else self.real
        raise TypeError(f"it uses a {type(value).__name__} where a number is needed")

    def text(self, value: Any, kind: str) -> str:
        if isinstance(value, Symbol):
            return value.text if value.kind == kind else f"({kind}){value.text}"
        if self.kind(value) != self.real:
            return f"({kind}){int(value)}LL"
        if math.isfinite(value):
            return f"({kind}){float(value)!r}"
        return f"({kind}){'NOT_A_NUMBER' if math.isnan(value) else '-' * bool(value < 0) + 'INF'}"

    def binary(self, operator: str, a: Any, b: Any) -> Symbol:
        if operator in ("&", "|"):
            kind = self.kind(a, b)
            if kind == self.real:
                raise TypeError(f"it applies {operator} to a float; put comparisons in brackets")
        else:
            kind = self.real if operator == "/" else self.kind(a, b, 0)
        result = _BOOL if operator[0] in "<>=!" else kind
        return self.line(result, f"{self.text(a, kind)} {operator} {self.text(b, kind)}")

    def select(self, condition: Symbol, a: Any, b: Any) -> Any:
        if isinstance(a, tuple):
            items = [self.select(condition, *pair) for pair in zip(a, b, strict=True)]
            return getattr(a, "_make", tuple)(items)
        kind = self.kind(a, b)
        return self.line(kind, f"{condition.text} ? {self.text(a, kind)} : {self.text(b, kind)}")

    def declare(self, spec: Any) -> str:
        """The C type for float, int, bool, a NamedTuple class, or a tuple of any of these."""
        if isinstance(spec, tuple):
            kinds = [self.declare(item) for item in spec]
            if len(set(kinds)) <= 1:
                return f"Tuple<{kinds[0] if kinds else self.real}, {len(kinds)}>"
            name = "".join(c if c.isalnum() else "_" for c in f"Tuple{len(kinds)}_{kinds}")
            fields = [f"{kind} _{index};" for index, kind in enumerate(kinds)]
        elif hasattr(spec, "_fields"):
            name = spec.__name__
            fields = [f"{self.declare(item)} {field};" for field, item in _fields(spec).items()]
        else:
            return {float: self.real, int: _INT, bool: _BOOL}[spec]
        self.structs[name] = (
            f"#ifndef HAS_{name}\n#define HAS_{name}\n"
            f"struct {name} {{ {' '.join(fields)} }};\n#endif\n"
        )
        return name

    def symbols(self, spec: Any, text: str) -> Any:
        kind = self.declare(spec)
        if isinstance(spec, tuple):
            member = "{}[{}]" if kind.startswith("Tuple<") else "{}._{}"
            return tuple(self.symbols(item, member.format(text, i)) for i, item in enumerate(spec))
        if hasattr(spec, "_fields"):
            return spec(*(self.symbols(s, f"{text}.{name}") for name, s in _fields(spec).items()))
        return Symbol(self, kind, text)

    def spec_of(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return type(value) if hasattr(value, "_fields") else tuple(map(self.spec_of, value))
        return {self.real: float, _INT: int, _BOOL: bool}[self.kind(value)]

    def pack(self, spec: Any, value: Any) -> str:
        kind = self.declare(spec)
        if spec in (float, int, bool):
            return self.text(value, kind)
        specs = spec if isinstance(spec, tuple) else _fields(spec).values()
        items = ", ".join(self.pack(*pair) for pair in zip(specs, value, strict=True))
        return f"{kind}{{{{{items}}}}}" if kind.startswith("Tuple<") else f"{kind}{{{items}}}"


def _fields(named: Any) -> dict[str, Any]:
    """Each field's type; one that is not annotated as int, bool or a NamedTuple is a float."""
    hints = typing.get_type_hints(named)
    known = {name: t for name, t in hints.items() if t in (int, bool) or hasattr(t, "_fields")}
    return {name: known.get(name, float) for name in named._fields}


def record_dtype(spec: Any) -> np.dtype[Any]:
    """The layout of the struct that a NamedTuple class becomes, with double as the real type."""
    if not hasattr(spec, "_fields"):
        return np.dtype(spec)
    return np.dtype(
        [(name, record_dtype(kind)) for name, kind in _fields(spec).items()], align=True
    )


def device_function(
    function: Callable[..., Any],
    *parameters: Any,
    name: str | None = None,
    real: str = "double",
    returns: Any = None,
) -> str:
    """CUDA source for `function`, after the structs that it needs. It rests on common.cuh.

    Each of `parameters`, and `returns` if given, is float (the C type `real`), int, bool, a
    NamedTuple class (a struct of that name) or a tuple of these. Like items make a `Tuple<T, N>`,
    indexed with brackets; unlike ones make a struct with members `_0`, `_1` and so on.
    """
    trace = _Trace(real)
    symbols = [trace.symbols(spec, f"p{index}") for index, spec in enumerate(parameters)]
    try:
        result = function(*symbols)
        returns = trace.spec_of(result) if returns is None else returns
        packed = trace.pack(returns, result)
    except TypeError as error:
        label = getattr(function, "__name__", name)
        raise TypeError(f"{label} is not straight-line arithmetic: {error}") from error
    declared = ", ".join(f"{trace.declare(spec)} p{i}" for i, spec in enumerate(parameters))
    head = f"DEVICE {trace.declare(returns)} {name or function.__name__}({declared})"
    return "".join(
        [*trace.structs.values(), head, " {\n", *trace.lines, f"    return {packed};\n}}\n"]
    )
