"""The complementary error function as arithmetic that vectorises, good to 1e-12 of its value.

The C library's takes longer than all the rest of a rolling fit.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

LIMIT = 26.0  # erfc is below 1e-295 from here on, and reads as 0
SQUARINGS = 10


@functools.cache
def _coefficients() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Two polynomials of odd degree: a smooth factor of erfc in (x - 4)/(x + 4), and exp."""

    def smooth(q: float) -> float:
        x = 4 * (1 + q) / (1 - q)
        return math.erfc(x) * math.exp(x * x) * (x + 4)

    domain = [-1, (LIMIT - 4) / (LIMIT + 4)]
    factor = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), 19, domain)
    powers = factor.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()
    return tuple(powers), tuple(1 / math.factorial(power) for power in range(15, -1, -1))


@intrinsic
def _polynomial(typing: Any, x: Any, terms: Any) -> Any:
    """Horner's rule, unrolled, on the odd and even powers side by side."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        square = builder.fmul(args[0], args[0])
        values = [builder.extract_value(args[1], index) for index in range(len(terms))]
        odd, even = (
            functools.reduce(lambda total, term: builder.fma(total, square, term), values[start::2])
            for start in (0, 1)
        )
        return builder.fma(odd, args[0], even)

    return types.float64(types.float64, terms), generate


def vector_erfc(x: Any) -> Callable[[Any], float]:
    """The implementation that Numba compiles."""
    factor_terms, exp_terms = _coefficients()

    def erfc(x: Any) -> float:
        size = LIMIT if abs(x) > LIMIT else abs(np.float64(x))
        inverse = 1 / (size + 4)
        bell = _polynomial(size * size * -(0.5**SQUARINGS), exp_terms)
        for _ in range(SQUARINGS):
            bell *= bell
        tail = _polynomial((size - 4) * inverse, factor_terms) * inverse * bell
        tail = 1.0 if size == 0 else 0.0 if size == LIMIT else tail
        return 2 - tail if x < 0 else tail

    return erfc
