"""Entry points of the statistics kernels."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fastslope._cpu.jit import kernel


def on_values(*, nogil: bool = False) -> Callable[[Any], Callable[..., Any]]:
    """For a kernel whose first argument is a C-contiguous float array that it only reads.

    It is compiled on first use for each dtype, and read-only arrays share that build. It cannot
    allocate, which spares it Numba's reference counting.
    """

    def decorate(function: Any) -> Callable[..., Any]:
        builds: dict[np.dtype, Any] = {}

        def call(values: np.ndarray, *arguments: Any) -> Any:
            build = builds.get(values.dtype)
            if build is None:
                build = kernel(function, values.dtype.name, nogil=nogil, _nrt=False)
                element = numba.from_dtype(values.dtype)
                first = numba.types.Array(element, values.ndim, "C", readonly=True)
                build.compile((first, *map(numba.typeof, arguments)))
                build.disable_compile()
                builds[values.dtype] = build
            return build(values, *arguments)

        return call

    return decorate
