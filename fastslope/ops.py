"""Scalar primitives for arithmetic that is written once and runs on both back ends.

Each works on Python and NumPy numbers, inside Numba kernels, and on the symbols that become CUDA
source. So do `+ - * / **`, `abs`, comparisons, and `&` and `|` between comparisons. Such code
cannot branch on a value: use `where`. In a kernel, a primitive with a float32 argument returns
float32, so that a constant beside it does not widen the arithmetic.

>>> maximum(sqrt(9.0), 2.0), sign(-0.5), where(1 > 2, 1.0, 0.0)
(3.0, -1.0, 0.0)
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, overload

from fastslope._compile.erfc import vector_erfc
from fastslope._compile.jit import INLINED, jitable
from fastslope._compile.trace import Symbol, call, select

__all__ = ["erfc", "fma", "isfinite", "maximum", "minimum", "sign", "sqrt", "where"]


def sqrt(x: Any) -> Any:
    """The square root; NaN below zero."""
    if isinstance(x, Symbol):
        return call("sqrt", x)
    if isinstance(x, np.ndarray):
        return np.sqrt(x)
    root = math.sqrt(x) if x >= 0 else math.nan
    return type(x)(root) if isinstance(x, np.floating) else root


def erfc(x: Any) -> Any:
    """The complementary error function."""
    return call("erfc", x) if isinstance(x, Symbol) else math.erfc(x)


def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` if `condition` holds, else `b`. Both are evaluated, and both may be tuples."""
    if isinstance(condition, Symbol):
        return select(condition, a, b)
    return a if condition else b


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` with a single rounding.

    >>> fma(0.1, 10.0, -1.0)
    5.551115123125783e-17
    """
    if any(isinstance(value, Symbol) for value in (a, b, c)):
        return call("fma", a, b, c)
    rounded = a * b + c
    if not math.isfinite(rounded):
        return rounded
    return type(rounded)(float(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))))


@jitable
def sign(x: Any) -> Any:
    """1, -1 or 0; NaN stays NaN."""
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


@jitable
def minimum(a: Any, b: Any) -> Any:
    """The smaller; NaN if either is."""
    return where((a < b) | (a != a), a, b)


@jitable
def maximum(a: Any, b: Any) -> Any:
    """The larger; NaN if either is."""
    return where((a > b) | (a != a), a, b)


@jitable
def isfinite(x: Any) -> Any:
    """Whether `x` is neither NaN nor infinite."""
    return abs(x) < math.inf


def _float_type(*kinds: Any) -> Any:
    return types.float32 if types.float32 in kinds else types.float64


@intrinsic
def _select(typing: Any, condition: Any, a: Any, b: Any) -> Any:
    floats = isinstance(a, types.Float) or isinstance(b, types.Float)
    result = _float_type(a, b) if floats else typing.unify_pairs(a, b)
    signature = result(types.boolean, result, result)
    return signature, lambda context, builder, signature, args: builder.select(*args)


@intrinsic
def _fused(typing: Any, a: Any, b: Any, c: Any) -> Any:
    real = _float_type(a, b, c)
    return real(real, real, real), lambda context, builder, signature, args: builder.fma(*args)


overload(sqrt, strict=False)(lambda x: lambda x: np.sqrt(x))
overload(where, strict=False)(
    lambda condition, a, b: lambda condition, a, b: _select(condition, a, b)
)
overload(fma, strict=False)(lambda a, b, c: lambda a, b, c: _fused(a, b, c))
overload(erfc, strict=False, jit_options=INLINED)(vector_erfc)
