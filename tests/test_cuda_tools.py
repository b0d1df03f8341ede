"""The tracer, the launch helper, and the emulator's own power to find faults."""

import math
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest

from fastslope import ops
from fastslope._compile.cuda.function import device_function
from fastslope._compile.cuda.program import Program, Struct
from fastslope._core.devices import device_named
from tests.cuda import fake_cupy
from tests.cuda.emulator import KernelFault
from tests.cuda.nvrtc import assert_compiles


def run(source, *arguments, blocks=1, **options):
    program = Program("common.cuh", source, **options)
    program.launch(device_named("cuda"), "test", blocks, *arguments)


class Pair(NamedTuple):
    count: float
    value: float


def formula(x, y):
    pair = ops.where((x > y) & ~(x > 3) | (y == 0), Pair(1, x), Pair(2, -y))
    return (
        ops.sqrt(x),
        ops.sign(x),
        ops.minimum(x, y),
        ops.maximum(x, y),
        ops.fma(x, y, -(x * y)),
        ops.where(ops.isfinite(x), abs(x) ** 2, -math.inf),
        ops.where(pair.count == 1, pair.value, y / x),
    )


def formula_source(real):
    return device_function(formula, float, float, real=real) + (
        "KERNEL test(const Real* x, const Real* y, Real* out) {\n"
        "    const auto result = formula(x[threadIdx.x], y[threadIdx.x]);\n"
        "    for (int i = 0; i < 7; i++) out[7 * threadIdx.x + i] = result[i];\n}"
    )


@pytest.mark.parametrize(("real", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_one_formula_gives_the_same_bits_in_python_numba_and_cuda(cuda, real, dtype):
    values = np.array([0.1, -2.7, 0, 7.3, 1 / 3, np.inf, -np.inf, np.nan], dtype)
    x, y = np.repeat(values, 8), np.tile(values, 8)
    with np.errstate(all="ignore"):
        expected = np.array([formula(a, b) for a, b in zip(x, y, strict=True)], dtype)
    compiled = numba.njit(formula, error_model="numpy")
    np.testing.assert_array_equal([compiled(a, b) for a, b in zip(x, y, strict=True)], expected)
    assert compiled.nopython_signatures[0].return_type.dtype == numba.from_dtype(dtype)
    out = cuda.xp.empty((64, 7), dtype)
    run(formula_source(real), cuda.put(x), cuda.put(y), out, types={"Real": dtype}, threads=64)
    np.testing.assert_array_equal(cuda.get(out), expected)
    assert np.any(expected[:, 4] > 0)  # an unfused multiply-add would give 0


def test_float_formulas_use_no_double_arithmetic(architecture):
    program = Program("common.cuh", formula_source("float"), {"Real": np.float32})
    assert ".f64" not in assert_compiles(program, architecture)


def nested(pair, moments, flag):
    return pair._replace(count=pair.count + 1), (moments[1], moments[0] * flag), ()


NESTED = device_function(nested, Pair, (float, float), bool) + (
    "KERNEL test(Pair pair, bool flag, double* out) {\n"
    "    const auto [next, moments, none] = nested(pair, {{2.0, 3.0}}, flag);\n"
    "    out[0] = next.count, out[1] = next.value, out[2] = moments[0], out[3] = moments[1];\n}"
)
PAIR = {"Pair": np.dtype([("count", "f8"), ("value", "f8")], align=True)}


def test_tuples_and_named_tuples_become_structs(cuda):
    out = cuda.xp.empty(4)
    run(NESTED, Pair(2**40, 0.5), True, out, types=PAIR)
    assert cuda.get(out).tolist() == [2**40 + 1, 0.5, 3, 2]


def test_a_struct_is_read_afresh_at_each_launch(cuda):
    out, pair = cuda.xp.empty((2, 4)), Struct(PAIR["Pair"])
    program = Program("common.cuh", NESTED, PAIR)
    for row in range(2):
        pair["value"] = 7 + row
        program.launch(device_named("cuda"), "test", 1, pair, True, out[row])
    assert cuda.get(out)[:, 1].tolist() == [7, 8]


@pytest.mark.parametrize("folder", ["kernels", "fastslope/kernels"])
def test_the_sources_are_found_in_a_checkout_and_once_installed(tmp_path, folder):
    root, caches = Path(__file__).parents[1], shutil.ignore_patterns("__pycache__")
    shutil.copytree(root / "fastslope", tmp_path / "fastslope", ignore=caches)
    shutil.copytree(root / "kernels", tmp_path / folder)
    (tmp_path / folder / "only_here.cu").write_text("KERNEL only_here(int n) {}")
    code = "from fastslope._compile.cuda.program import Program; Program('only_here.cu')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_structs_compile(architecture):
    assert_compiles(Program("common.cuh", NESTED, PAIR), architecture)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x if x > 0 else 0.0, "branches on a value"),
        (lambda x: max(x, 0.0), "branches on a value"),
        (lambda x: math.sqrt(x), r"fastslope\.ops"),
        (lambda x: np.sqrt(x), "ufunc"),
        (lambda x: None, "NoneType"),
    ],
)
def test_code_that_cannot_be_traced_is_refused(function, cause):
    with pytest.raises(TypeError, match=f"not straight-line arithmetic.*{cause}"):
        device_function(function, float, name="rule")


SCALE = "KERNEL test(float* x, i64 n, float by) { if (threadIdx.x < n) x[threadIdx.x] *= by; }"


def test_arguments_are_converted_or_refused(cuda):
    x = cuda.put([1, 2, 3], np.float32)
    run(SCALE, x, 3, 2)
    run(SCALE, x, 3, 0.0, blocks=0)
    for arguments, cause in [
        ((x, 3), "takes 3 arguments, got 2"),
        ((x, 3, 1.0, 1.0), "takes 3 arguments, got 4"),
        ((x, 3.0, 1.0), "integer"),
        ((x.astype(float), 3, 1.0), "x must be float32"),
        ((np.ones(1, np.float32), 1, 1.0), "x must be an array on cuda:0"),
        ((x[::2], 2, 1.0), "contiguous"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            run(SCALE, *arguments)
    assert cuda.get(x).tolist() == [2, 4, 6]


@pytest.mark.parametrize("threads", [32, 256])
def test_a_block_reduces_in_thread_order(cuda, threads):
    source = """struct Span { int first, last, gaps; };
KERNEL test(int* out) {
    const int me = threadIdx.x;
    const auto join = [](Span a, Span b) {
        return Span{a.first, b.last, a.gaps + b.gaps + (a.last + 1 != b.first)};
    };
    const Span all = block_join(warp_reduce(Span{me, me, 0}, join), join);
    out[thread_in_grid()] = block_sum(all.last - all.first + all.gaps);
}"""
    out = cuda.xp.empty(3 * threads, np.int32)
    run(source, out, blocks=3, threads=threads)
    assert set(cuda.get(out)) == {threads * (threads - 1)}


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("if (threadIdx.x < 64) __syncthreads();", "part of a block missed a barrier"),
        ("if (threadIdx.x % 2) from_lane(1, 0);", "part of a warp missed"),
        ("x[threadIdx.x / 255 * 8] = 0;", "wrote outside an array"),
        ("struct alignas(16) V { float v[4]; }; ((V*)(x + 1))->v[0] = 0;", "misaligned"),
        ("__shared__ float s[4]; x[0] = s[threadIdx.x];", "out of bounds"),
    ],
)
def test_the_emulator_finds_faults(body, fault):
    with pytest.raises(KernelFault, match=fault):
        run(f"KERNEL test(float* x) {{ {body} }}", fake_cupy.zeros(8, np.float32))


@pytest.mark.emulated
def test_the_emulator_exposes_a_missing_barrier_and_unset_shared_memory():
    source = """KERNEL test(int* out, bool wait) {
    __shared__ int s[THREADS];
    s[threadIdx.x] = 0;
    if (wait) __syncthreads();
    out[threadIdx.x] = s[THREADS - 1 - threadIdx.x];
}"""
    out = fake_cupy.empty(256, np.int32)
    for wait in (True, False, False):
        run(source, out, wait)
        assert out.get().any() != wait


@pytest.mark.emulated
def test_the_stand_in_passes_scalars_as_cupy_does():
    kernel = fake_cupy.RawKernel(Program("common.cuh", SCALE).source, "test").kernel
    with pytest.raises(KernelFault, match="takes"):
        kernel((1,), (32,), (fake_cupy.zeros(3, np.float32), 3, 2.0))


@pytest.mark.gpu
def test_the_stand_in_has_nothing_that_cupy_lacks():
    import cupy

    pairs = [(fake_cupy.ndarray, cupy.ndarray), (fake_cupy.cuda, cupy.cuda)]
    pairs += [(fake_cupy.Stream, cupy.cuda.Stream), (fake_cupy.cuda.runtime, cupy.cuda.runtime)]
    for fake, real in pairs:
        assert {name for name in dir(fake) if name[0] != "_"} <= set(dir(real))
    assert {*fake_cupy.COMPUTED, *fake_cupy.VIEWED} <= set(dir(cupy))
