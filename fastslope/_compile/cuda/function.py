"""Prints a traced formula as a CUDA device function, and a NamedTuple class as a struct."""

import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from fastslope._compile import trace
from fastslope._compile.trace import Literal, Symbol


class _Printer:
    """A spec is float (the C type `real`), bool, a NamedTuple class, or a tuple of specs."""

    def __init__(self, real: str) -> None:
        self.real = real
        self.lines: list[str] = []
        self.structs: dict[str, str] = {}
        self._names: dict[int, tuple[Symbol, str]] = {}  # holding a symbol keeps its id its own

    def name(self, symbol: Symbol) -> str:
        if isinstance(symbol, Literal):
            return f"({self.real}){symbol.template}"
        if id(symbol) not in self._names:
            text = symbol.template.format(*map(self.name, symbol.arguments))
            name, kind = f"t{len(self.lines)}", "bool" if symbol.boolean else self.real
            self.lines.append(f"    const {kind} {name} = {text};\n")
            self._names[id(symbol)] = symbol, name
        return self._names[id(symbol)][1]

    def declare(self, spec: Any) -> str:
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
            return {float: self.real, bool: "bool"}[spec]
        self.structs[name] = (
            f"#ifndef HAS_{name}\n#define HAS_{name}\n"
            f"struct {name} {{ {' '.join(fields)} }};\n#endif\n"
        )
        return name

    def unpack(self, spec: Any, text: str) -> Any:
        """Symbols for the parts of a C value."""
        kind = self.declare(spec)
        if isinstance(spec, tuple):
            member = "{}[{}]" if kind.startswith("Tuple<") else "{}._{}"
            return tuple(self.unpack(item, member.format(text, i)) for i, item in enumerate(spec))
        if hasattr(spec, "_fields"):
            return spec(*(self.unpack(s, f"{text}.{name}") for name, s in _fields(spec).items()))
        return Symbol(text, boolean=spec is bool)

    def pack(self, spec: Any, value: Any) -> str:
        if spec in (float, bool):
            return self.name(trace.real(value) if spec is float else trace.truth(value))
        kind = self.declare(spec)
        specs = spec if isinstance(spec, tuple) else _fields(spec).values()
        items = ", ".join(self.pack(*pair) for pair in zip(specs, value, strict=True))
        return f"{kind}{{{{{items}}}}}" if kind.startswith("Tuple<") else f"{kind}{{{items}}}"


def _spec_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value) if hasattr(value, "_fields") else tuple(map(_spec_of, value))
    return bool if isinstance(value, Symbol) and value.boolean else float


def _fields(named: Any) -> dict[str, Any]:
    return typing.get_type_hints(named)


def record_dtype(spec: Any) -> np.dtype[Any]:
    """The layout of the struct that a NamedTuple class becomes, with double as the real type."""
    if not hasattr(spec, "_fields"):
        return np.dtype(spec)
    return np.dtype(
        [(name, record_dtype(kind)) for name, kind in _fields(spec).items()], align=True
    )


def device_function(
    function: Callable[..., Any], *parameters: Any, name: str | None = None, real: str = "double"
) -> str:
    """CUDA source for `function`, after the structs that it needs. It rests on common.cuh.

    Each of `parameters` is float (the C type `real`), bool, a NamedTuple class (a struct of that
    name) or a tuple of these. Like items make a `Tuple<T, N>`, indexed with brackets; unlike ones
    make a struct with members `_0`, `_1` and so on.
    """
    printer, name = _Printer(real), name or function.__name__
    symbols = [printer.unpack(spec, f"p{index}") for index, spec in enumerate(parameters)]
    try:
        result = function(*symbols)
        returns = _spec_of(result)
        packed = printer.pack(returns, result)
    except TypeError as error:
        raise TypeError(f"{name} is not straight-line arithmetic: {error}") from error
    declared = ", ".join(f"{printer.declare(spec)} p{i}" for i, spec in enumerate(parameters))
    head = f"DEVICE {printer.declare(returns)} {name}({declared}) {{\n"
    return "".join([*printer.structs.values(), head, *printer.lines, f"    return {packed};\n}}\n"])
