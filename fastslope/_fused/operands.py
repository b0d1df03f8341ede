"""The symbols through which a fused pass reads memory."""

from fastslope._compile.trace import Symbol


class Cell(Symbol):
    """A number in device memory, at `index` within an operand. It reads as a float64."""

    def __init__(self, operand: str, index: int, dtype: str = "float64") -> None:
        self.operand, self.dtype, self.place = operand, dtype, f"{operand}[{index}]"
        super().__init__(self.place if dtype == "float64" else f"float64({self.place})")


class Setting(Cell):
    """An option that is not zero. Zero is traced as a plain number, so `if option:` works."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


class Given(Symbol):
    """Whether the caller passed an array for this operand, not None."""

    def __init__(self, operand: str) -> None:
        super().__init__(f"{operand}_at != 0", boolean=True)


class Element(Symbol):
    """An element of an operand; of its `row`th copy if it has several."""

    def __init__(self, operand: str, dtype: str, row: Symbol | None = None) -> None:
        super().__init__(operand)
        self.operand, self.dtype, self.row, self.varying = operand, dtype, row, True


# The one number that is passed to each launch by value.
ARGUMENT = Symbol("argument")


def at(address: Symbol) -> Symbol:
    """The float64 at an address that is itself held as a number."""
    return Symbol("at({})", address)
