"""Builds CUDA sources with g++ and runs their kernels on the CPU."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".pytest_cache" / "emulated"
COMMON = ["g++", "-std=c++17", "-shared", "-fPIC", "-fcf-protection=none", f"-I{HERE}"]
KERNEL_FLAGS = [
    *("-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno", "-fno-gnu-unique"),
    *("-fsanitize=alignment,null,bounds", "-nostdlib", "-Wl,-Bsymbolic", "-Werror=narrowing"),
    *("-include", "emulator.h"),
]


class KernelFault(AssertionError):
    """The launch would have been an error, a hang or undefined on a GPU."""


def missing():
    """Why the emulator cannot run here, if it cannot."""
    if sys.platform != "linux" or shutil.which("g++") is None:
        return "emulating CUDA needs g++ on Linux"
    return None


def build(source, flags, mode=ctypes.RTLD_LOCAL):
    key = f"{source}{flags}{(HERE / 'emulator.h').read_text()}"
    library = CACHE / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = [*COMMON, *flags, "-x", "c++", "-", "-o", partial, "-lm", "-lc", "-lgcc"]
        result = subprocess.run(command, input=source, text=True, capture_output=True)
        library.with_suffix(".cu").write_text(source)
        if result.returncode:
            raise KernelFault(f"g++ refused {library.with_suffix('.cu')}:\n{result.stderr[:4000]}")
        partial.replace(library)
    return ctypes.PyDLL(library, mode)  # keeps the GIL, as the scheduler has one set of fibers


@functools.cache
def scheduler():
    source = (HERE / "scheduler.cpp").read_text()
    return build(source, ["-O2", "-U_FORTIFY_SOURCE"], ctypes.RTLD_GLOBAL)


@functools.cache
def module(source):
    scheduler()
    names = re.findall(r"^KERNEL\s+(\w+)", source, re.MULTILINE)
    return build(source + "".join(f"\nEMULATE({name})" for name in names), KERNEL_FLAGS)


class Kernel:
    def __init__(self, source, name):
        self.name = name
        library = module(source)
        describe = library[f"parameters_of_{name}"]
        describe.restype = ctypes.POINTER(ctypes.c_int)
        codes = itertools.takewhile(bool, describe())
        self.parameters = [(chr(code % 256), code // 256) for code in codes]
        self.entry = library[f"launch_{name}"]
        self.entry.restype = ctypes.c_char_p

    def run(self, blocks, threads, arguments):
        """Each argument is its kind ("p", "i", "f" or "V" for a struct) and its bytes."""
        given = [(kind, len(data)) for kind, data in arguments]
        fits = zip(given, self.parameters, strict=False)
        if len(given) != len(self.parameters) or not all(
            ours == theirs or (ours, theirs) == (("i", 8), ("p", 8)) for ours, theirs in fits
        ):
            raise KernelFault(f"{self.name} takes {self.parameters}, got {given}")
        # The allocator aligns these to 16 bytes.
        buffers = [ctypes.create_string_buffer(data, len(data) + 32) for _, data in arguments]
        addresses = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        if failure := self.entry(addresses, blocks, threads):
            raise KernelFault(f"{self.name}: {failure.decode()}")
