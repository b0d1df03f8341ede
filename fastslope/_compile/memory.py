"""Memory by address, in kernels. One kernel then serves any number of arrays of any shape."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """`pointer(address, np.float32)[i]` reads or writes the `i`th float32 from there."""
    result = types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, kind), generate


@intrinsic
def row_at(typing: Any, address: Any, row: Any, shape: Any, kind: Any) -> Any:
    """`table[row]` of a contiguous table at an address, whose rows have that shape."""
    result = types.Array(kind.instance_type, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lengths = cgutils.unpack_tuple(builder, arguments[2])
        strides = [context.get_constant(types.intp, result.dtype.bitwidth // 8)]
        for length in reversed(lengths):
            strides.insert(0, builder.mul(strides[0], length))
        start = builder.add(arguments[0], builder.mul(arguments[1], strides[0]))
        array = context.make_array(result)(context, builder)
        data = builder.inttoptr(start, array.data.type)
        context.populate_array(
            array, data=data, shape=lengths, strides=strides[1:], itemsize=strides[-1], meminfo=None
        )
        return array._getvalue()

    return result(types.int64, types.intp, types.UniTuple(types.intp, len(shape)), kind), generate


@intrinsic
def record(typing: Any, address: Any, layout: Any) -> Any:
    """`record(address, LAYOUT).count += 1` changes a field of the structured dtype there."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(layout.dtype))

    return layout.dtype(types.int64, layout), generate


@intrinsic
def word(typing: Any, address: Any, index: Any) -> Any:
    """The `index`th int64 from an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.inttoptr(arguments[0], ir.IntType(64).as_pointer())
        return builder.load(builder.gep(words, [arguments[1]]))

    return types.int64(types.int64, types.int64), generate


@intrinsic
def at(typing: Any, address: Any) -> Any:
    """The float64 at an address that is given as a float64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = builder.fptosi(arguments[0], ir.IntType(64))
        return builder.load(builder.inttoptr(whole, ir.DoubleType().as_pointer()))

    return types.float64(types.float64), generate


# What `call` calls: it takes the address of a chunk of work, a number, and the address of its sums.
CHUNK = types.void(types.int64, types.float64, types.int64)


@intrinsic
def call(typing: Any, function: Any, chunk: Any, argument: Any, sums: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, *rest = arguments
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in rest])
        builder.call(builder.inttoptr(address, kind.as_pointer()), rest)
        return context.get_dummy_value()

    return types.void(types.int64, *CHUNK.args), generate


@intrinsic
def call_c(typing: Any, function: Any, first: Any, second: Any) -> Any:
    """Calls the C function at an address with two pointers, and returns its `int`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int32(types.int64, types.int64, types.int64), generate
