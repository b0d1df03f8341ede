"""What the generated update loops tell LLVM, for which Numba has no spelling."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastslope._compile.jit import inlined

CACHE_LINE = 64  # bytes


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in one instruction where the CPU has it; `fma` would be a slow call if not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real = arguments[0].type
        kind = ir.FunctionType(real, [real] * 3)
        return builder.call(
            builder.module.declare_intrinsic("llvm.fmuladd", [real], kind), arguments
        )

    return a(a, a, a), generate


@intrinsic
def add_square(typing: Any, total: Any, value: Any) -> Any:
    """The only arithmetic of a step that may be reordered, which it must to vectorise a sum."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        square = builder.fmul(arguments[1], arguments[1], flags=("contract",))
        return builder.fadd(arguments[0], square, flags=("reassoc", "contract"))

    return types.float64(types.float64, types.float64), generate


@intrinsic
def interleave_loops_above(typing: Any) -> Any:
    """Has each loop work on several vectors at once, to fill the wait for roots and quotients."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        module, blocks = builder.module, builder.function.blocks
        hint = module.add_metadata(["llvm.loop.interleave.count", ir.IntType(32)(2)])
        for index, block in enumerate(blocks):
            jump = block.terminator
            if isinstance(jump, ir.Branch) and jump.operands[0] in blocks[:index]:
                loop = module.add_metadata([block.name, hint])
                loop.operands = (loop, hint)  # LLVM knows a loop's hints by this self-reference
                jump.set_metadata("llvm.loop", loop)
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def prefetch_line(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        to_write, into_every_cache, data = word(1), word(3), word(1)
        builder.call(
            function, [builder.inttoptr(arguments[0], byte), to_write, into_every_cache, data]
        )
        return context.get_dummy_value()

    return types.void(types.int64), generate


@inlined
def prefetch(address: int, nbytes: int) -> None:
    """Starts to fetch a range. After its first lines, the CPU follows a long one by itself."""
    for line in range(address & -CACHE_LINE, address + min(nbytes, 8 * CACHE_LINE), CACHE_LINE):
        prefetch_line(line)
