"""The tracer: symbols that record the arithmetic done on them, as a graph for a printer to spell.

A symbol that derives from an array's elements is `varying`. Any other is computed once a step in
double precision, so a rule can say `1 - beta` or `beta**t` at no cost and with no loss.
"""

import numbers
from collections.abc import Callable
from typing import Any, NoReturn

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def _operator(sign: str, swap: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: _binary(sign, other, self) if swap else _binary(sign, self, other)


class Symbol:
    """A real or a truth value, as a template that reads the same in Python and in C."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us

    def __init__(self, template: str, *arguments: "Symbol", boolean: bool = False) -> None:
        self.template, self.arguments, self.boolean = template, arguments, boolean
        self.varying: bool = any(argument.varying for argument in arguments)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    __eq__, __ne__ = _operator("=="), _operator("!=")  # type: ignore[assignment]

    def __pos__(self) -> "Symbol":
        return self

    def __neg__(self) -> "Symbol":
        return Symbol("-{}", real(self))

    def __invert__(self) -> "Symbol":
        return Symbol("{} == 0", truth(self), boolean=True)

    def __abs__(self) -> "Symbol":
        return call("fabs", self)

    def __pow__(self, power: Any) -> "Symbol":
        if isinstance(power, numbers.Real) and power in (1, 2, 3, 4):
            return self if power == 1 else self ** (power - 1) * self
        return call("pow", self, power)

    def __rpow__(self, base: Any) -> "Symbol":
        return call("pow", base, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "it branches on a value, with if, and, or, not, min or max; "
            "use & and |, and where, minimum and maximum from fastslope.ops"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("it needs a value as a Python number; use the functions in fastslope.ops")


class Literal(Symbol):
    def __init__(self, value: float) -> None:
        super().__init__(repr(float(value)).replace("inf", "INF").replace("nan", "NOT_A_NUMBER"))


def call(function: str, *arguments: Any) -> Symbol:
    """A function of reals that both back ends know by this name."""
    return Symbol(f"{function}({', '.join('{}' for _ in arguments)})", *map(real, arguments))


def select(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(a, tuple):
        items = [select(condition, *pair) for pair in zip(a, b, strict=True)]
        return getattr(a, "_make", tuple)(items)
    return Symbol("where({}, {}, {})", truth(condition), real(a), real(b))


def real(value: Any) -> Symbol:
    if isinstance(value, Symbol):
        return select(value, 1.0, 0.0) if value.boolean else value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"it uses a {type(value).__name__} where a number is needed")
    return Literal(float(value))


def truth(value: Any) -> Symbol:
    if isinstance(value, Symbol) and value.boolean:
        return value
    return Symbol("{} != 0", real(value), boolean=True)


def _binary(sign: str, a: Any, b: Any) -> Symbol:
    if sign in ("&", "|"):
        return Symbol(f"{{}} {sign} {{}}", truth(a), truth(b), boolean=True)
    a, b = real(a), real(b)
    # Fused here and never by a compiler, so that every loop on every device rounds alike.
    if sign in "+-" and _is_product(b):
        x, y = sorted(b.arguments, key=lambda factor: factor.varying)
        return call("multiply_add", x if sign == "+" else -x, y, a)
    if sign in "+-" and _is_product(a):
        return call("multiply_add", *a.arguments, b if sign == "+" else -b)
    return Symbol(f"{{}} {sign} {{}}", a, b, boolean=sign in _COMPARISONS)


def _is_product(symbol: Symbol) -> bool:
    return symbol.varying and symbol.template == "{} * {}"
