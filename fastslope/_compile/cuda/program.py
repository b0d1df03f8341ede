"""Builds a source in kernels/ and launches its kernels.

CuPy checks neither the number nor the types of a raw kernel's arguments, and ignores strides. Here
each argument is checked against, or converted to, the kernel's own declaration.
"""

import operator
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastslope._core.gpu import Gpu

# Without contraction, a formula rounds as it is written, and so as it does on the CPU.
OPTIONS = ("--std=c++17", "--fmad=false")
MAX_BLOCKS = 2**31 - 1

C_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "i64",
    "uint64": "u64",
    "int32": "int",
    "uint32": "u32",
    "uint16": "u16",
    "uint8": "u8",
    "bool": "bool",
}

_PACKAGE = Path(__file__).parents[2]
# Within the package once it is installed, and beside it in a checkout.
_SOURCES = (_PACKAGE if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent) / "kernels"
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
_KERNEL = re.compile(r"^KERNEL\s+(\w+)\(([^)]*)\)", re.MULTILINE)
_NOISE = re.compile(r"//.*|\bconst\b|\b__restrict__\b|\b__grid_constant__\b")

Convert = Callable[[Any], Any]


class Struct(np.ndarray):
    """One zeroed record that a kernel takes by value, to be refilled between launches.

    CuPy asks for the array interface at each launch, and NumPy is slow to describe a record.
    """

    __array_interface__: Any = None

    def __new__(cls, dtype: np.dtype[Any]) -> "Struct":
        plain = np.zeros(1, dtype)
        struct = plain.view(cls)
        struct.__array_interface__ = plain.__array_interface__
        return struct


class Program:
    """A .cu file, preceded by common.cuh, `types` and `prelude`. Nothing is built until it is used.

    `types` gives C names to dtypes: a plain one becomes an alias, a structured one a struct.
    """

    def __init__(
        self,
        file: str,
        prelude: str = "",
        types: Mapping[str, Any] | None = None,
        threads: int = 256,
    ) -> None:
        self.threads = threads
        self._types = {name: np.dtype(dtype) for name, dtype in (types or {}).items()}
        text = (
            f'constexpr int THREADS = {threads};\n#include "common.cuh"\n'
            + "".join(_definition(name, dtype, self._types) for name, dtype in self._types.items())
            + f'{prelude}\n#include "{file}"\n'
        )
        # CuPy's disk cache would not see an edit to an included file.
        self.source = _with_includes(text, set())
        self.parameters = {
            name: _NOISE.sub("", declared).replace("*", " * ").split(",")
            for name, declared in _KERNEL.findall(self.source)
        }
        self._kernels: dict[tuple[Gpu, str], tuple[Any, list[Convert]]] = {}

    def launch(self, device: Gpu, name: str, blocks: int, *arguments: Any) -> None:
        """Queues a kernel on the current stream. Call it within `device.active()`."""
        self.bind(device, name, blocks)(*arguments)

    def bind(self, device: Gpu, name: str, blocks: int, *first: Any) -> Callable[..., None]:
        """A launcher that takes the arguments after `first`, which are checked only once.

        Both this and the launcher are for calling within `device.active()`.
        """
        if not 0 <= blocks <= MAX_BLOCKS:
            raise ValueError(f"{name} would need {blocks:,} blocks, more than one launch can have")
        if (device, name) not in self._kernels:
            self._kernels[device, name] = (
                device.xp.RawKernel(self.source, name, OPTIONS).kernel,  # as built for this device
                [self._converter(device, name, text.split()) for text in self.parameters[name]],
            )
        kernel, converters = self._kernels[device, name]
        if len(first) > len(converters):
            raise TypeError(f"{name} takes {len(converters)} arguments, got {len(first)}")
        fixed = tuple(map(operator.call, converters, first))
        remaining = converters[len(first) :]
        grid, block = (blocks,), (self.threads,)

        def launch(*rest: Any) -> None:
            if len(rest) != len(remaining):
                given = len(first) + len(rest)
                raise TypeError(f"{name} takes {len(converters)} arguments, got {given}")
            if blocks:  # CuPy would round an empty grid up to one block
                kernel(grid, block, (*fixed, *map(operator.call, remaining, rest)))

        return launch

    def _converter(self, device: Gpu, kernel: str, words: list[str]) -> Convert:
        kind, label = words[0], f"{kernel}'s {words[-1]}"
        dtype = self._types.get(kind)
        plain = {c: name for name, c in C_TYPES.items()}.get(kind)
        if "*" in words:
            if dtype is not None and dtype.names is None:
                plain = dtype.name
            return _pointer(device, label, plain)
        if dtype is None:
            if plain is None:
                raise TypeError(f"{label} has the type {kind}, which is not among `types`")
            dtype = np.dtype(plain)
        if dtype.names is not None:
            return _record(dtype)
        if dtype in (np.int64, np.float64):  # which is how CuPy passes Python's own numbers
            return float if dtype.kind == "f" else operator.index
        scalar = dtype.type
        return (lambda value: scalar(operator.index(value))) if dtype.kind in "iu" else scalar


def _record(dtype: np.dtype[Any]) -> Convert:
    def convert(value: Any) -> Any:
        ready = type(value) is Struct and value.dtype is dtype
        return value if ready else np.asarray(value, dtype).reshape(1)

    return convert


def _pointer(device: Gpu, label: str, dtype_name: str | None) -> Convert:
    """Takes an array, None for null, or a bare address. Void and struct pointers take any dtype."""
    ndarray, index = device.xp.ndarray, device.index
    passed: set[Any] = set()  # `dtype.name` is slow

    def convert(array: Any) -> Any:
        if type(array) is int or array is None:
            return array or 0  # older CuPy does not pass None as a null pointer
        if not isinstance(array, ndarray) or array.data.device_id != index:
            raise TypeError(f"{label} must be an array on {device}, got {type(array).__name__}")
        if array.dtype not in passed:
            if dtype_name not in (None, array.dtype.name):
                raise TypeError(f"{label} must be {dtype_name}, got {array.dtype}")
            passed.add(array.dtype)
        if array.ndim and not array.flags.forc:
            raise ValueError(f"{label} must be contiguous")
        return array

    return convert


def _definition(name: str, dtype: np.dtype[Any], types: Mapping[str, np.dtype[Any]]) -> str:
    if dtype.fields is None:
        return f"using {name} = {C_TYPES[dtype.name]};\n"
    structs = {known: name for name, known in types.items() if known.fields}
    members = [
        f"{structs.get(kind.base) or C_TYPES[kind.base.name]} {field}"
        f"{''.join(f'[{size}]' for size in kind.shape)};"
        for field, (kind, *_) in dtype.fields.items()
    ]
    return (
        f"#define HAS_{name}\nstruct {name} {{ {' '.join(members)} }};\n"
        f'static_assert(sizeof({name}) == {dtype.itemsize}, "the dtype needs align=True");\n'
    )


def _with_includes(text: str, seen: set[str]) -> str:
    def contents(match: re.Match[str]) -> str:
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return _with_includes((_SOURCES / match[1]).read_text("utf-8"), seen)

    return _INCLUDE.sub(contents, text)
