"""Counts the instructions of a kernel as it is built for sm_90, which needs no GPU."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from typing import NamedTuple

import pytest

from tests.cuda.nvrtc import compile_source, registers

# Arithmetic, comparisons, conversions, and the first guesses of divisions and roots.
FLOAT64 = re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|\S*F64|MUFU\S*64H")


class Counts(NamedTuple):
    """Of the main loop, which is the innermost with the most loads, and of the rest."""

    registers: int
    in_loop: int  # float64 instructions
    loads: int  # in the loop
    divisions: int  # in the loop, with roots
    outside: int  # float64 instructions, whether or not their branch is taken


@functools.cache
def disassembled(source):
    wheel = os.path.join(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    nvdisasm = shutil.which("nvdisasm", path=wheel) or shutil.which("nvdisasm")
    if nvdisasm is None:
        pytest.skip("counting needs nvdisasm, from the CUDA toolkit or nvidia-cuda-nvdisasm")
    _, cubin, report = compile_source(source, "sm_90")
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([nvdisasm, "-c", file.name], text=True), registers(report)


def count(program, kernel):
    """Subroutines are left out: they are the slow paths, for extreme values."""
    text, used = disassembled(program.source)
    body = re.split(r"\n//-|\n\$|\n\s+\.(?:type|weak)", text.split(f"\n.text.{kernel}:")[1])[0]
    code, labels, loops = [], {}, []
    for label, name, operands in re.findall(r"^(\.L\w+):|\*/\s+(?:@\S+ )?(\S+)(.*);", body, re.M):
        if label:
            labels[label] = len(code)
            continue
        code.append(name)
        target = re.search(r"\.L\w+", operands)
        if name.startswith("BRA") and target[0] in labels:
            loops.append((labels[target[0]], len(code)))

    def among(span, pattern):
        return sum(bool(re.match(pattern, name)) for name in code[slice(*span)])

    innermost = [a for a in loops if not any(a != b and a[0] <= b[0] < b[1] <= a[1] for b in loops)]
    loop = max(innermost, key=lambda span: among(span, "LDG"), default=(0, 0))
    inside = among(loop, FLOAT64)
    outside = among((0, None), FLOAT64) - inside
    return Counts(used[kernel], inside, among(loop, "LDG"), among(loop, "MUFU"), outside)
