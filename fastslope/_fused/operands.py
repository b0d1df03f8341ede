"""Symbols that record the arithmetic done on them.

A symbol that derives from an array's elements is `varying`. Any other is computed once a step in
double precision, so a rule can say `1 - beta` or `beta**t` at no cost and with no loss.
"""

import numbers
from typing import Any

from fastslope._compile.cuda.function import Symbol

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


class _Operators:
    """What `Symbol`'s binary operators call."""

    @staticmethod
    def binary(operator: str, a: Any, b: Any) -> "Node":
        if operator in ("&", "|"):
            return Node(f"{{}} {operator} {{}}", truth(a), truth(b), boolean=True)
        a, b = real(a), real(b)
        # Fused here and never by a compiler, so that every loop on every device rounds alike.
        if operator in "+-" and _is_product(b):
            x, y = sorted(b.arguments, key=lambda factor: factor.varying)
            return a.primitive("multiply_add", x if operator == "+" else -x, y, a)
        if operator in "+-" and _is_product(a):
            return a.primitive("multiply_add", *a.arguments, b if operator == "+" else -b)
        return Node(f"{{}} {operator} {{}}", a, b, boolean=operator in _COMPARISONS)


def _is_product(node: "Node") -> bool:
    return node.varying and node.template == "{} * {}"


class Node(Symbol):
    """One operation, as a template that reads the same in Python and in C."""

    trace: Any = _Operators

    def __init__(self, template: str, *arguments: "Node", boolean: bool = False) -> None:
        self.template, self.arguments, self.boolean = template, arguments, boolean
        self.varying: bool = any(argument.varying for argument in arguments)

    def __neg__(self) -> "Node":
        return Node("-{}", real(self))

    def __invert__(self) -> "Node":
        return Node("{} == 0", truth(self), boolean=True)

    def __abs__(self) -> "Node":
        return self.primitive("fabs", self)

    def primitive(self, name: str, *arguments: Any) -> Any:
        if name != "where":
            return Node(f"{name}({', '.join('{}' for _ in arguments)})", *map(real, arguments))
        condition, a, b = arguments
        if isinstance(a, tuple):
            return tuple(self.primitive(name, condition, *pair) for pair in zip(a, b, strict=True))
        return Node("where({}, {}, {})", truth(condition), real(a), real(b))


class Literal(Node):
    def __init__(self, value: float) -> None:
        super().__init__(repr(float(value)).replace("inf", "INF").replace("nan", "NOT_A_NUMBER"))


class Cell(Node):
    """A float64 in device memory, at `index` within an operand."""

    def __init__(self, operand: str, index: int) -> None:
        super().__init__(f"{operand}[{index}]")
        self.operand = operand


class Setting(Cell):
    """An option that is not zero. Zero is traced as a plain number, so `if option:` works."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


class Given(Node):
    """Whether the caller passed an array for this operand, not None."""

    def __init__(self, operand: str) -> None:
        super().__init__(f"{operand}_at != 0", boolean=True)


class Stream(Node):
    """An element of an operand; of its `row`th copy if it has several."""

    def __init__(self, operand: str, dtype: str, row: Node | None = None) -> None:
        super().__init__(operand)
        self.operand, self.dtype, self.row, self.varying = operand, dtype, row, True


# The one number that is passed to each launch by value.
ARGUMENT = Node("argument")


def at(address: Node) -> Node:
    """The float64 at an address that is itself held as a number."""
    return Node("at({})", address)


def real(value: Any) -> Node:
    if isinstance(value, Node):
        return value.primitive("where", value, 1.0, 0.0) if value.boolean else value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"it uses a {type(value).__name__} where a number is needed")
    return Literal(float(value))


def truth(value: Any) -> Node:
    if isinstance(value, Node) and value.boolean:
        return value
    return Node("{} != 0", real(value), boolean=True)
