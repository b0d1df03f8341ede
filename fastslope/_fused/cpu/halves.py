"""Half precision as uint16, which is all that Numba knows of it. kernels/halves.cuh matches this.

A store adds noise below the last bit kept and then truncates. A random `key` makes the rounding
unbiased, so updates smaller than that bit add up. `NEAREST`, at index 0, rounds to nearest.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fastslope._compile.jit import jitable

NEAREST = 0x8000
# The key is new at each step, and this stride spreads the noise evenly over the elements.
_STRIDE = 0x9E3779B9

_SMALLEST_NORMAL = np.float32(2.0**-14)
_EXPONENT_GAP = (127 - 15) << 23


def _bitcast(source: Any, result: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(result))

    return intrinsic(lambda typing, value: (result(source), generate))


_bits = _bitcast(types.float32, types.uint32)
_float = _bitcast(types.uint32, types.float32)


@jitable
def noise_key(seed: float, step: float, array: int, store: int) -> Any:
    """The finaliser of SplitMix64, on a blend of the four."""
    z = np.uint64(seed) * np.uint64(0xD1342543DE82EF95) + np.uint64(step)
    z = z * np.uint64(0x9E3779B97F4A7C15) + np.uint64(array * 256 + store)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.uint32(z >> np.uint64(48))


@jitable
def from_bfloat16(bits: Any) -> Any:
    return _float(np.uint32(bits) << 16)


@jitable
def _noise(key: Any, index: int) -> Any:
    """16 bits. All stores of an element share the work on its index."""
    return np.uint32((key & 0xFFFF) ^ (np.uint32(index * _STRIDE) >> 16))


@jitable
def to_bfloat16(value: Any, key: Any, index: int) -> Any:
    # Noise could carry a NaN whose payload is all ones into the sign, and leave a zero.
    noise = _noise(key, index) if value == value else np.uint32(0)
    return np.uint16(np.uint32(_bits(value) + noise) >> 16)


@jitable
def to_bfloat16_moment(value: Any, key: Any, index: int) -> Any:
    """Without the costly test for that NaN, which has reached the weight in the same step."""
    return np.uint16(np.uint32(_bits(value) + _noise(key, index)) >> 16)


@jitable
def from_float16(bits: Any) -> Any:
    # Choices are made on floats: Numba would compare integers in 64 bits, half as many at a time.
    size = _float(((bits & 0x7FFF) << 13) + _EXPONENT_GAP)
    subnormal, special = size + size - _SMALLEST_NORMAL, _float(_bits(size) | 0x7F800000)
    size = subnormal if size < _SMALLEST_NORMAL else size
    size = special if size >= np.float32(65536) else size
    return _float(_bits(size) | ((bits & 0x8000) << 16))


@jitable
def to_float16(value: Any, key: Any, index: int) -> Any:
    size = abs(value)
    # Below the smallest normal, the spacing is that of the binade just above it.
    small = size < _SMALLEST_NORMAL
    lifted = size + _SMALLEST_NORMAL if small else size
    gap = np.uint32(_EXPONENT_GAP + (1 << 23)) if small else np.uint32(_EXPONENT_GAP)
    bits = np.uint32(np.uint32(_bits(lifted) - gap + np.uint32(_noise(key, index) >> 3)) >> 13)
    if not size <= np.float32(65504):
        bits = np.uint32(0x7C00) if size >= np.float32(65520) else np.uint32(0x7BFF)
        bits = bits if size == size else np.uint32(0x7E00)
    return np.uint16(bits | ((_bits(value) >> 16) & 0x8000))
