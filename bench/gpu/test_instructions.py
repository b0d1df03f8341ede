"""Instructions, registers and memory traffic, from the disassembly and the launch sizes."""

import numpy as np
import pytest

import fastslope as fs
from bench.gpu.disassembly import count
from fastslope._stats.cuda import counts, fits, rolling
from fastslope._stats.cuda.statistics import PART, WARP, divide_up
from tests.cuda.update_programs import programs_of

pytestmark = pytest.mark.nvrtc
each_dtype = pytest.mark.parametrize("dtype", [np.dtype("f4"), np.dtype("f8")], ids=str)


@pytest.fixture
def show(record_property):
    """show(what, figure, limit, more): records a figure, which must not be above its limit."""

    def record(what, figure, limit, more=""):
        text = f"{what}: {figure:.3g} (at most {limit}){more}"
        record_property("counted", text)
        print(text)
        assert figure <= limit

    return record


@each_dtype
def test_fit(show, dtype):
    found = count(fits.fit_program(dtype), "summarise_parts")
    each = found.in_loop / found.loads + found.outside / (PART / WARP)
    show(f"fit, {dtype}, float64 instructions a value", each, 15, f", {found.registers} registers")
    assert found.loads == 8 and found.divisions == 0


@each_dtype
@pytest.mark.parametrize("window", [20, 200, 1000, 10_000])
def test_rolling_slope(show, dtype, window):
    code, dealt = rolling.rolling_program(dtype), rolling.tiling(10**8, window)
    found = count(code, "finite_slopes")
    shared = window - 1 - dealt.lanes * dealt.run - dealt.covered
    each = (
        found.outside + found.in_loop * divide_up(shared, dealt.lanes * found.loads)
    ) / dealt.run
    if dealt.covered:
        tiles, spans = count(code, "summarise_tiles"), count(code, "widen_spans")
        doublings = (dealt.covered // rolling.TILE).bit_length() - 1
        each += tiles.outside / rolling.RUN + doublings * spans.outside / rolling.TILE
    what = f"rolling_slope of {window:,}, {dtype}, float64 instructions a value"
    show(what, each, 50, f", {found.registers} registers")


@each_dtype
def test_counts(show, dtype):
    found = count(counts.counts_program(dtype), "sum_tiles")
    threads = f", {divide_up(10**8, counts.RUN):,} threads for a row of 1e8"
    show(f"counts, {dtype}, registers", found.registers, 96, threads)


@pytest.mark.parametrize("window", [100, 1024])
def test_rolling_quantile(show, window):
    """A block loads its tile once, and stores a result for each window inside it."""
    threads = rolling.quantile_threads(window)
    found = count(rolling.quantiles_program(np.dtype(float), threads), "tile_quantiles")
    tile = threads * rolling.ITEMS
    traffic = 8 * tile / (tile - window + 1) + 8
    what = f"rolling_quantile of {window:,}, float64, bytes of traffic a value"
    show(what, traffic, 100, f", {found.registers} registers")
    assert found.loads == 0


def test_a_whole_step(show):
    weights = np.ones(8, np.float32)
    programs = programs_of(
        lambda: fs.AdamW(weights, clip_norm=1.0, average=fs.EMA(0.9)).step(weights.copy()),
        large=True,
    )
    show("clip + AdamW + EMA, registers", max(count(p, "update").registers for p in programs), 64)
