"""Has Numba optimise a kernel once, as a whole.

By itself it optimises each callee, with all that it calls, and makes machine code of it that
nothing runs. For a deep kernel that more than doubles the time to compile.
"""

from typing import Any

from numba.core import codegen, compiler

_SKIPPED = ("_optimize_final_module", "_finalize_final_module", "get_pointer_to_function")


class _NoEngine:
    """Numba's code generator, for a library that is never loaded."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)

    def set_env(self, name: str, environment: Any) -> None:
        pass


class _OnlyLinked(codegen.JITCodeLibrary):
    @property
    def codegen(self) -> Any:
        return _NoEngine(self._codegen)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class CalleeCompiler(compiler.Compiler):
    """A `pipeline_class`. These parts of Numba are private: if they differ, it does as usual."""

    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        if library is None and isinstance(target.codegen(), codegen.JITCPUCodegen):
            ours = _OnlyLinked(target.codegen(), "callee")
            overrides = all(hasattr(codegen.JITCodeLibrary, name) for name in _SKIPPED)
            library = ours if overrides and {"_codegen", "_finalized"} <= {*dir(ours)} else None
        super().__init__(typing, target, library, *rest)
