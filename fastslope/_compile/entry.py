"""Entry points of the statistics kernels."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fastslope._compile.jit import kernel


def on_values(*, nogil: bool = False, layout: str = "C") -> Callable[[Any], Any]:
    """For a kernel whose first argument is a float array of that `layout`, which it only reads.

    It is compiled on first use for each dtype, and read-only arrays share that build. It cannot
    allocate, which spares it Numba's reference counting. Later calls skip Numba's dispatch, so
    they must pass the same types and layouts as the first; NUMBA_BOUNDSCHECK=1 checks that too.
    A caller that counts nanoseconds can call `.builds[dtype]` itself.
    """

    def decorate(function: Any) -> Any:
        def first_call(values: np.ndarray, *arguments: Any) -> Any:
            dispatcher = kernel(function, values.dtype.name, nogil=nogil, _nrt=False)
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
