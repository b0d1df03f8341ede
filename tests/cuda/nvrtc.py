"""Compiles CUDA sources for real GPUs, which needs no GPU."""

import re
from typing import NamedTuple

import pytest

from fastslope._compile.cuda.program import OPTIONS

ARCHITECTURES = ["sm_75", "sm_80", "sm_90"]


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    report: str  # the assembler's


def compile_source(source, architecture):
    """Under the options that CuPy would use."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    options = [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"source.cu", 0, [], [])

    def fetch(what):
        data = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        report = fetch("ProgramLog").decode()
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, report
        return Compiled(fetch("PTX").decode(), fetch("CUBIN"), report)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def registers(report):
    """Of each kernel."""
    found = re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", report, re.DOTALL)
    return {name: int(count) for name, count in found}


def assert_compiles(program, architecture):
    """Every kernel of a `Program` builds, and spills no register. Returns the PTX."""
    ptx, _, report = compile_source(program.source, architecture)
    spills = re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", report)
    assert set(program.parameters) <= {name for name, _ in spills}, report
    assert all(size == "0" for _, size in spills), report
    return ptx
