"""Entry points of the statistics kernels."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from fastslope._compile.jit import kernel


def on_values(*, nogil: bool = False, layout: str = "C", variant: str = "") -> Callable[[Any], Any]:
    """For a kernel whose first argument is a float array of that `layout`, which it only reads.

    It is compiled on first use for each dtype, and read-only arrays share that build. It cannot
    allocate, which spares it Numba's reference counting. Later calls skip Numba's dispatch, so
    they must pass the same types and layouts as the first; NUMBA_BOUNDSCHECK=1 checks that too.
    A caller that counts nanoseconds can call `.builds[dtype]` itself. Other types of the
    later arguments need a `variant` of their own.
    """

    def decorate(function: Any) -> Any:
        def first_call(values: np.ndarray, *arguments: Any) -> Any:
            dispatcher = kernel(function, values.dtype.name + variant, nogil=nogil, _nrt=False)
            first = numba.types.Array(numba.from_dtype(values.dtype), values.ndim, layout, True)
            build = dispatcher.compile((first, *map(numba.typeof, arguments)))
            dispatcher.disable_compile()
            builds[values.dtype] = dispatcher if numba.config.BOUNDSCHECK else build
            return dispatcher(values, *arguments)

        def call(values: np.ndarray, *arguments: Any) -> Any:
            return builds[values.dtype](values, *arguments)

        builds: dict[np.dtype, Any] = defaultdict(lambda: first_call)
        vars(call)["builds"] = builds
        return call

    return decorate


class Entry:
    """A kernel of scalars that is compiled, or loaded, on first use. It cannot allocate.

    Python calls `call`, which skips Numba's dispatch. Compiled code gives `address` to
    `call_kernel`.
    """

    __slots__ = ("_address", "_dispatcher", "_function", "_variant", "call", "signature")

    def __init__(self, function: Any, signature: Any, variant: str = "") -> None:
        self._function, self.signature, self._variant = function, signature, variant
        self._address = 0
        self.call: Callable[..., Any] = self._first_call

    def _compiled(self) -> int:
        with global_compiler_lock:
            if not self._address:
                self._dispatcher = dispatcher = kernel(self._function, self._variant, _nrt=False)
                direct = dispatcher.compile(self.signature)
                dispatcher.disable_compile()
                self.call = dispatcher if numba.config.BOUNDSCHECK else direct
                build = dispatcher.overloads[self.signature.args]
                self._address = build.library.get_pointer_to_function(build.fndesc.llvm_func_name)
        return self._address

    def _first_call(self, *arguments: Any) -> Any:
        self._compiled()
        return self.call(*arguments)

    @property
    def address(self) -> int:
        return self._address or self._compiled()


@intrinsic
def call_kernel(typing: Any, address: Any, result: Any, arguments: Any) -> Any:
    """`call_kernel(entry.address, np.float64, (a, b))`, with exactly the entry's types."""
    returns, kinds = result.instance_type, tuple(map(numba.types.unliteral, arguments))

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        convention = context.call_conv
        kind = convention.get_function_type(returns, kinds)
        function = builder.inttoptr(given[0], kind.as_pointer())
        values = cgutils.unpack_tuple(builder, given[2])
        status, value = convention.call_function(builder, function, returns, kinds, values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return value

    return returns(numba.types.intp, result, arguments), generate
