"""Compiles CUDA sources for real GPUs, which needs no GPU."""

import re

import pytest

from fastslope._compile.cuda.program import OPTIONS

ARCHITECTURES = ["sm_75", "sm_80", "sm_90"]


def compile_source(source, architecture):
    """The PTX and the assembler's report, under the options that CuPy would use."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    options = [*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"source.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
        nvrtc.nvrtcGetPTX(program, ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode(), log.decode()


def assert_compiles(program, architecture):
    """Every kernel of a `Program` builds, and spills no register. Returns the PTX."""
    ptx, report = compile_source(program.source, architecture)
    spills = re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", report)
    assert set(program.parameters) <= {name for name, _ in spills}, report
    assert all(size == "0" for _, size in spills), report
    return ptx
