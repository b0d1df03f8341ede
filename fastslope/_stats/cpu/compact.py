"""Copies the values in a range, four at a time with AVX2: LLVM cannot vectorise this loop."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastslope._compile.jit import inlined

LANES = 4


def _permutations() -> np.ndarray:
    """For each mask of kept lanes, the 32-bit words that bring those lanes to the front."""
    table = np.zeros((2**LANES, 2 * LANES), np.int32)
    for mask, row in enumerate(table):
        words = [word for word in range(2 * LANES) if mask >> word // 2 & 1]
        row[: len(words)] = words
    return table


_PERMUTATIONS = _permutations()


@inlined
def compact(values: np.ndarray, low: float, high: float, out: np.ndarray) -> int:
    """How many lie in [low, high]. `out` is float64, at least as long, and may be `values`."""
    whole, kept = len(values) & -LANES if _can_permute() else 0, 0
    for start in range(0, whole, LANES):
        kept += _compact_lanes(values, start, low, high, out, kept, _PERMUTATIONS)
    for i in range(whole, len(values)):
        out[kept] = value = values[i]
        kept += low <= value <= high
    return kept


def _has_avx2(context: Any) -> bool:
    return "+avx2" in context.codegen().magic_tuple()[2]


@intrinsic
def _can_permute(typing: Any) -> Any:
    return types.boolean(), lambda context, *_: ir.IntType(1)(_has_avx2(context))


@intrinsic
def _compact_lanes(
    typing: Any, values: Any, start: Any, low: Any, high: Any, out: Any, at: Any, table: Any
) -> Any:

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not _has_avx2(context):
            return args[5]  # never reached
        doubles, words = ir.VectorType(ir.DoubleType(), LANES), ir.VectorType(ir.IntType(32), 8)

        def address(argument: int, offset: Any, lanes: int) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            element = context.get_data_type(signature.args[argument].dtype)
            vector = ir.VectorType(element, lanes)
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        def spread(value: Any) -> Any:
            single = builder.insert_element(doubles(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(
                single, single, ir.VectorType(ir.IntType(32), LANES)(None)
            )

        lanes = builder.load(address(0, args[1], LANES), align=4)
        lanes = builder.fpext(lanes, doubles)
        keep = builder.and_(
            builder.fcmp_ordered(">=", lanes, spread(args[2])),
            builder.fcmp_ordered("<=", lanes, spread(args[3])),
        )
        mask = builder.zext(builder.bitcast(keep, ir.IntType(LANES)), args[5].type)
        order = builder.load(address(6, builder.mul(mask, mask.type(8)), 8), align=4)
        kind = ir.FunctionType(words, [words, words])
        permute = builder.module.declare_intrinsic("llvm.x86.avx2.permd", fnty=kind)
        packed = builder.call(permute, [builder.bitcast(lanes, words), order])
        builder.store(builder.bitcast(packed, doubles), address(4, args[5], LANES), align=8)
        return builder.ctpop(mask)

    real, index = types.float64, types.intp
    return index(values, index, real, real, out, index, table), generate
