"""Threads, forks, the disk cache and the generated machine code."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import fastslope as fs
from fastslope._compile import memory
from fastslope._fused.cpu import threads, update, update_source
from tests.optimizer_oracle import BFLOAT16, Lion, assert_same_state

LARGE = """
import numpy as np, fastslope as fs
def train(steps=20):
    weights, grad = np.random.default_rng(0).standard_normal((2, 200_001), np.float32)
    optimizer = fs.SGD(weights, clip_norm=1.0)
    for _ in range(steps):
        optimizer.step(grad)
    return optimizer.grad_norm, float(weights.sum())
"""


def output_of(code, **environment):
    command, environment = [sys.executable, "-c", code], {**os.environ, **environment}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_results_do_not_depend_on_the_number_of_threads():
    code = LARGE + "print(train(2))"
    assert output_of(code, NUMBA_NUM_THREADS="1") == output_of(code, NUMBA_NUM_THREADS="3")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_two_threads_and_a_forked_child_after_a_threaded_step(layer):
    code = """
import multiprocessing, os
from concurrent.futures import ThreadPoolExecutor
environment, expected = dict(os.environ), train()
assert dict(os.environ) == environment
with ThreadPoolExecutor(2) as pool:
    assert set(pool.map(train, [20] * 4)) == {expected}
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(train).get(60) == expected
"""
    output_of(LARGE + code, NUMBA_NUM_THREADS="2", NUMBA_THREADING_LAYER=layer)


@pytest.mark.parametrize(("threaded_seconds", "share"), [(5e-5, 1), (8e-3, 0)])
def test_threads_are_used_only_while_they_save_time(monkeypatch, threaded_seconds, share):
    spent = {"serial": 0.0, "threaded": 0.0}

    def taking(name, seconds):
        return lambda: spent.update({name: spent[name] + seconds})

    monkeypatch.setattr(threads, "time", SimpleNamespace(perf_counter=lambda: sum(spent.values())))
    monkeypatch.setattr(threads, "run", lambda serial, threaded: threaded())
    faster = threads.Faster(taking("serial", 1e-4), taking("threaded", threaded_seconds))
    for _ in range(20_000):
        faster.run()
    assert spent["threaded"] / sum(spent.values()) == pytest.approx(share, abs=0.06)


def test_torchs_thread_count_is_left_alone():
    pytest.importorskip("torch")
    code = "import torch; torch.set_num_threads(1); torch.ones(10**6).sum()" + LARGE
    assert (
        output_of(code + "train(1); print(torch.get_num_threads())", NUMBA_NUM_THREADS="2") == "1\n"
    )


def test_one_optimizer_shared_by_two_threads_loses_no_step():
    weights = np.zeros(20_000)
    optimizer = fs.SGD(weights, lr=1.0)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: optimizer.step(np.ones(20_000), zero_grad=n % 3 == 0), range(500)))
    assert optimizer.steps == 500 and (weights == -500).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_within_a_step_gets_an_error_and_does_not_hang():
    code = """
import multiprocessing, threading, numpy as np, fastslope as fs
inside, forked = threading.Event(), threading.Event()
def all_reduce(value):
    inside.set()
    return forked.wait() and value
optimizer = fs.SGD(np.ones(2), clip_norm=1.0, all_reduce=all_reduce, average=fs.Polyak())
def ask(name):
    try:
        return {"optimizer": optimizer, "average": optimizer.average}[name].state_dict()["kind"]
    except RuntimeError as error:
        return "forked" in str(error)
def in_a_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map_async(ask, ["optimizer", "average"]).get(30)
thread = threading.Thread(target=optimizer.step, args=[np.ones(2)], daemon=True)
thread.start()
inside.wait()
print(in_a_child())
forked.set()
thread.join()
print(in_a_child())
"""
    assert output_of(code) == "[True, True]\n['SGD', 'Polyak']\n"


def test_a_second_process_compiles_nothing_and_a_changed_rule_is_not_stale(tmp_path):
    code = """
import numpy as np, fastslope as fs
class Mine(fs.Optimizer):
    def rule(w, g, *, lr=1.0):
        return w - FACTOR * lr * g
weights = np.zeros(1)
Mine(weights).step(np.ones(1))
print(weights)
"""

    def run(factor):
        printed = output_of(f"FACTOR = {factor}" + code, NUMBA_CACHE_DIR=str(tmp_path))
        return printed, {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")}

    first, again, changed = run(2), run(2), run(3)
    assert first == again and first[0] == "[-2.]\n"
    assert not any("threaded" in path.name for path in first[1])
    assert changed[0] == "[-3.]\n" and len(changed[1]) == len(first[1]) + 1


def test_fetching_ahead_changes_no_bit(monkeypatch, rng):
    start, grad = rng.normal(size=(2, 70_001)).astype(BFLOAT16)
    runs = []
    for large_from in (1, 2**40):
        monkeypatch.setattr(update, "_LARGE_FROM", large_from)
        runs.append(fs.Adam([start[:3].copy(), start[3:].copy()]))
        runs[-1].step([grad[:3], grad[3:]])
    assert_same_state(*runs)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="tuned on x86 only")
@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        (fs.AdamW, np.float64, {"clip_norm": 1.0}),
        (fs.Adam, BFLOAT16, {"amsgrad": True, "state_dtype": "bfloat16", "clip_norm": 1.0}),
        (Lion, np.float16, {}),
    ],
)
@pytest.mark.parametrize("large_from", [1, 2])
def test_every_loop_is_vectorised(monkeypatch, kind, dtype, options, large_from):
    monkeypatch.setattr(update, "_LARGE_FROM", large_from)
    texts = []
    monkeypatch.setattr(update, "compiled", lambda t: texts.append(t) or update_source.compiled(t))
    kind(np.ones(1, dtype), average=fs.EMA(0.9), **options).step(np.ones(1, dtype), zero_grad=True)
    for text in texts:
        function = numba.cfunc(memory.CHUNK, error_model="numpy")(update_source.defined(text))
        labels = [
            line for line in function.inspect_llvm().splitlines() if line.startswith("vector.body")
        ]
        assert len(labels) >= text.count("for i in") > 0
