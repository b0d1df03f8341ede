"""Orders a graph of symbols into statements: scalars once an array, then loops over elements."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fastslope._compile import trace
from fastslope._compile.trace import Literal, Symbol
from fastslope._fused.layout import HALVES
from fastslope._fused.operands import Cell, Element


class Sweep(NamedTuple):
    """A pass over an array in the precision `real`, made if `when` holds.

    It `stores` values to elements, and `then` others, whose elements see what was just stored.
    It adds up the `squares` of some values in double precision.
    """

    when: Any
    real: str
    stores: Sequence[tuple[Element, Any]] = ()
    then: Sequence[tuple[Element, Any]] = ()
    squares: Sequence[Any] = ()


class Statement(NamedTuple):
    name: str
    text: str
    boolean: bool


class Access(NamedTuple):
    """A load into `value`, or a store of it. `row` names a scalar."""

    operand: str
    dtype: str
    row: str | None
    value: str
    stores: bool


class Loop(NamedTuple):
    when: str
    real: str
    constants: list[Statement]  # scalars in the loop's precision
    body: list[Statement | Access]
    squares: list[str]

    @property
    def accesses(self) -> list[Access]:
        return [line for line in self.body if isinstance(line, Access)]

    @property
    def rounded(self) -> list[Access]:
        """The stores to half precision. Each has its own noise, by its place in this list."""
        return [line for line in self.accesses if line.stores and line.dtype in HALVES]


class Plan:
    """All that a kernel does to one array.

    `counts` are written once all scalars have been read. `noise` is the seed and the step count
    behind stochastic rounding to half precision; without it, rounding is to nearest.
    """

    def __init__(
        self,
        sweeps: Sequence[Sweep],
        counts: Sequence[tuple[Cell, Any]] = (),
        noise: Sequence[Symbol] = (),
    ) -> None:
        self.scalars: list[Statement] = []
        self.cells: dict[str, str] = {}  # the operands that scalars read, and their dtypes
        self._named: dict[int, tuple[Symbol, str]] = {}
        self.loops = [self._loop(sweep) for sweep in sweeps if sweep.when is not False]
        self.counts = [(self._cell(cell), self._scalar(trace.real(new))) for cell, new in counts]
        rounds = any(loop.rounded for loop in self.loops)
        self.noise = [self._scalar(symbol) for symbol in noise] if rounds else []
        self.sums = any(loop.squares for loop in self.loops)

    def _cell(self, cell: Cell) -> str:
        self.cells[cell.operand] = cell.dtype
        return cell.place

    def _text(self, symbol: Symbol) -> str:
        if isinstance(symbol, Cell):
            self._cell(symbol)
        return symbol.template.format(*map(self._scalar, symbol.arguments))

    def _scalar(self, symbol: Symbol) -> str:
        if id(symbol) not in self._named:
            self._named[id(symbol)] = (
                symbol,
                _define(self.scalars, "s", self._text(symbol), symbol.boolean),
            )
        return self._named[id(symbol)][1]

    def _loop(self, sweep: Sweep) -> Loop:
        loop = Loop(self._scalar(trace.truth(sweep.when)), sweep.real, [], [], [])
        named: dict[int, tuple[Symbol, str]] = {}

        def access(element: Element, value: str, stores: bool) -> Access:
            row = None if element.row is None else self._scalar(element.row)
            return Access(element.operand, element.dtype, row, value, stores)

        def name(symbol: Symbol) -> str:
            if id(symbol) in named:
                return named[id(symbol)][1]
            if isinstance(symbol, Literal):
                return f"{sweep.real}({symbol.template})"
            if isinstance(symbol, Element):
                result = f"v{len(loop.body)}"
                loop.body.append(access(symbol, result, False))
            elif symbol.varying:
                text = symbol.template.format(*map(name, symbol.arguments))
                result = _define(loop.body, "v", text, symbol.boolean)
            else:
                result = f"{self._scalar(symbol)}_{sweep.real}"
                if all(constant.name != result for constant in loop.constants):
                    loop.constants.append(Statement(result, self._scalar(symbol), symbol.boolean))
            named[id(symbol)] = symbol, result
            return result

        for stores in (sweep.stores, sweep.then):
            # The whole list is computed before any of it is stored.
            loop.body.extend([access(to, name(trace.real(new)), True) for to, new in stores])
        loop.squares.extend(name(trace.real(value)) for value in sweep.squares)
        return loop


def _define(statements: list[Any], prefix: str, text: str, boolean: bool) -> str:
    """The name of a statement with this text, which is added if there is none yet."""
    for statement in statements:
        if isinstance(statement, Statement) and statement.text == text:
            return statement.name
    statements.append(Statement(f"{prefix}{len(statements)}", text, boolean))
    return statements[-1].name


def operands_behind(values: Sequence[Any]) -> set[str]:
    """The operands whose elements these values depend on."""
    loop = Plan([Sweep(True, "float64", squares=values)]).loops[0]
    return {load.operand for load in loop.accesses}
