"""How kernels are compiled and cached, decided once."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
from numba.extending import register_jitable

from fastslope._compile.callees import CalleeCompiler

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# Unless a callee says otherwise, Numba inlines it whenever its caller is inlined.
_CALLEE = {**_OPTIONS, "pipeline_class": CalleeCompiler, "forceinline": False}
INLINED = {**_CALLEE, "forceinline": True}


def _sources() -> list[Path]:
    return sorted(Path(__file__).parents[1].rglob("*.py"))


@functools.cache
def source_digest() -> str:
    """Numba's cache misses edits to a callee in another file, so its key covers the package."""
    digest = hashlib.sha256(f"{numba.config.BOUNDSCHECK}".encode())  # it ignores flags too
    for path in _sources():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def jitable(function: F) -> F:
    """Leaves a function plain Python, and lets kernels call it."""
    return register_jitable(**_CALLEE)(function)


def inlined(function: F) -> F:
    """`jitable`, for a helper in a hot loop: a call would pass each array as seven arguments."""
    return register_jitable(**INLINED)(function)


def returns_view(function: F) -> F:
    """`inlined`, for a helper that returns an array, which Numba allows only with its runtime."""
    return register_jitable(**INLINED, _nrt=True)(function)


def kernel(function: Any, variant: str = "", **options: Any) -> Any:
    """A compiled entry point, cached on disk.

    Call it with one set of argument types, and name a `variant` for each other set: processes
    that add different signatures to one cache index at the same time can mix them up.
    """
    return _cached(functools.partial(numba.njit, **_OPTIONS), function, variant, options)


def c_function(function: Any, signature: Any) -> Any:
    """Likewise, with C's calling convention."""
    return _cached(functools.partial(numba.cfunc, signature), function, "", {})


def _cached(decorator: Any, function: Any, variant: str, options: dict[str, Any]) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    suffix = hashlib.sha256(f"{source_digest()}{variant}{options}".encode()).hexdigest()[:16]
    copy.__qualname__ = f"{function.__name__}_{suffix}"  # Numba names the cache files after it
    try:
        return decorator(cache=True, **options)(copy)
    except RuntimeError:  # no folder is writable
        return decorator(**options)(copy)
