"""Spells a plan as the CUDA struct `Work`, which kernels/update.cu runs."""

from collections.abc import Callable, Collection, Iterator, Sequence

from fastslope._compile.cuda.program import C_TYPES
from fastslope._fused.buffers import ROW_MULTIPLE
from fastslope._fused.layout import ITEMSIZE
from fastslope._fused.plan import Access, Loop, Plan

_ACCESS_BYTES = 16
_BYTES_IN_FLIGHT = 64  # for each thread


def work_bytes(plan: Plan) -> int:
    """Room for the struct: a word for each loop's flag, constants, pointers and keys."""
    return 8 * sum(1 + len(loop.constants) + 2 * len(_firsts(loop)) for loop in plan.loops) + 8


def source(plan: Plan, columns: Sequence[str], inputs: int, prepared: bool) -> str:
    """One thread calls `prepare`, which fills in each loop's struct; then a block calls `run`.

    If `prepared`, that thread is in a launch of its own, and no block needs its registers.
    """
    numbers, fixed = range(len(plan.loops)), len(columns) - inputs
    light = prepared and all(map(_is_light, plan.loops))
    lines = [
        '#include "update.cuh"',
        f"constexpr int PREPARED_BYTES = {work_bytes(plan) if prepared else 0};",
        f"constexpr int RESIDENT_BLOCKS = {4 if light else 2};",
        *(line for n, loop in enumerate(plan.loops) for line in _struct(n, loop, bool(plan.noise))),
        "struct Work {",
        f"static constexpr int COLUMNS = {len(columns)}, INPUTS = {inputs}, SUMS = {plan.sums:d};",
        *(f"Loop{number} loop{number};" for number in numbers),
        "DEVICE void prepare(const i64* row, const i64* given, double argument,",
        "                    u32* ticket, u32 blocks) {",
        *(f"const i64 {name}_at = row[{i}];" for i, name in enumerate(columns[:fixed])),
        *(f"const i64 {name}_at = given[{i}];" for i, name in enumerate(columns[fixed:])),
        *(f"auto {name} = ({dtype}*){name}_at;" for name, dtype in plan.cells.items()),
        *(f"const auto {name} = {text};" for name, text, _ in plan.scalars),
        *(f"loop{n}.{line};" for n, loop in enumerate(plan.loops) for line in _fill(loop, plan)),
    ]
    if plan.counts:
        counts = " ".join(f"{cell} = {new};" for cell, new in plan.counts)
        lines.append(f"if (is_last(ticket, blocks)) {{ {counts} }}")
    lines += [
        "}",
        "DEVICE void run(i64 start, i64 stop, double* sums) const {",
        *(f"sweep(loop{number}, start, stop, sums);" for number in numbers),
        "}};",
        '#include "prepare.cuh"' if prepared else "",
    ]
    return "\n".join(lines)


def _firsts(loop: Loop) -> list[Access]:
    """The first access to each operand."""
    return list({access.operand: access for access in reversed(loop.accesses)}.values())


def _is_light(loop: Loop) -> bool:
    """Whether it fits in the 64 registers that let four blocks share a multiprocessor."""
    return not loop.rounded and len(_firsts(loop)) <= (5 if loop.real == "float32" else 3)


def _fill(loop: Loop, plan: Plan) -> Iterator[str]:
    yield f"when = {loop.when}"
    yield from (f"{name} = {scalar}" for name, scalar, _ in loop.constants)
    for operand, dtype, row, _, _ in _firsts(loop):
        pitch = f"(size_at + {ROW_MULTIPLE - 1}) / {ROW_MULTIPLE} * {ROW_MULTIPLE}"
        offset = "" if row is None else f" + (i64){row} * ({pitch})"
        yield f"{operand}_p = ({C_TYPES[dtype]}*){operand}_at{offset}"
    for index, store in enumerate(loop.rounded if plan.noise else ()):
        yield f"{store.operand}_key = noise_key({', '.join(plan.noise)}, index_at, {index})"


def _struct(number: int, loop: Loop, stochastic: bool) -> Iterator[str]:
    firsts, real = _firsts(loop), loop.real
    keyed = [store.operand for store in loop.rounded] if stochastic else []
    yield f"struct Loop{number} {{"
    width = _ACCESS_BYTES // max(ITEMSIZE[access.dtype] for access in firsts)
    loaded = width * sum(ITEMSIZE[access.dtype] for access in firsts if not access.stores)
    depth = next((n for n in (4, 2) if 0 < n * loaded <= _BYTES_IN_FLIGHT and n * width <= 16), 1)
    yield f"static constexpr int WIDTH = {width}, DEPTH = {depth};"
    yield "bool when;"
    yield from (f"{'bool' if boolean else real} {name};" for name, _, boolean in loop.constants)
    yield from (f"{C_TYPES[access.dtype]}* {access.operand}_p;" for access in firsts)
    yield from (f"u32 {operand}_key;" for operand in keyed)
    addresses = " | ".join(f"(u64){access.operand}_p" for access in firsts)
    yield f"DEVICE u64 addresses() const {{ return {addresses}; }}"
    yield "template <int N, int D> DEVICE void run(i64 i, double* sums) const {"
    yield from (f"Pack<{C_TYPES[access.dtype]}, N> {access.operand}[D];" for access in firsts)
    yield from _moves("load", [access for access in firsts if not access.stores])
    yield "#pragma unroll"
    yield "for (int n = 0; n < D * N; n++) {"
    yield "const int d = n / N, k = n % N;"
    index = "i + d * THREADS * N + k"
    yield from statements(loop, lambda access: f"{access.operand}[d].items[k]", index, keyed)
    yield "}"
    yield from _moves("store", [access for access in loop.accesses if access.stores])
    yield "}};"


def statements(
    loop: Loop, element: Callable[[Access], str], index: str, keyed: Collection[str]
) -> Iterator[str]:
    """The work on the elements at `index`. Stores to the `keyed` operands round at random."""
    for line in loop.body:
        if not isinstance(line, Access):
            yield f"const auto {line.name} = {line.text};"
        elif line.stores:
            noise = f"noise_at({line.operand}_key, {index})" if line.operand in keyed else "NEAREST"
            yield f"put({element(line)}, {line.value}, {noise});"
        else:
            yield f"const {loop.real} {line.value} = widen({element(line)});"
    for number, value in enumerate(loop.squares):
        yield f"sums[{number}] = fma((double){value}, (double){value}, sums[{number}]);"


def _moves(verb: str, accesses: list[Access]) -> Iterator[str]:
    yield "#pragma unroll"
    yield "for (int d = 0; d < D; d++) {"
    for operand in dict.fromkeys(access.operand for access in accesses):
        yield f"{verb}({operand}[d], {operand}_p + i + d * THREADS * N);"
    yield "}"
