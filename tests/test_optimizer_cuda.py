"""What only a GPU has: launches, streams, graphs, devices and the compiled code."""

import functools
import re

import numpy as np
import pytest

import fastslope as fs
from fastslope._fused.cuda import update
from tests.cuda import fake_cupy
from tests.cuda.foreign import interface_only
from tests.cuda.nvrtc import assert_compiles
from tests.cuda.plugin import Place, activity, launches
from tests.cuda.torch_tensors import cuda_torch
from tests.cuda.update_programs import programs_of
from tests.optimizer_oracle import HALVES, Lion, assert_close, assert_same_state


def whole_step(weights, lr=0.01):
    return fs.AdamW(weights, lr, clip_norm=1.0, skip_nonfinite=True, average=fs.EMA(0.9))


def anchored(weights):
    optimizer = fs.SVRG(weights, clip_norm=1.0)
    optimizer.anchor(weights.copy())
    optimizer.step(weights.copy(), weights.copy())


def averaged(average, weights):
    average.update(weights)
    with average.swapped(weights):
        pass


FAMILIES = {
    "sgd": lambda w: fs.SGD(w, momentum=0.9, nesterov=True).step(w.copy()),
    "adagrad": lambda w: fs.AdaGrad(w).step(w.copy()),
    "rmsprop": lambda w: fs.RMSProp(w, bias_correction=True).step(w.copy()),
    "adam": lambda w: fs.Adam(w, amsgrad=True, state_dtype="bfloat16").step(w.copy()),
    "lion": lambda w: Lion(w, average=fs.SWA(window=2)).step(w.copy()),
    "whole": lambda w: whole_step(list(w)).step(list(w.copy()), zero_grad=True),
    "svrg": anchored,
    "polyak": lambda w: averaged(fs.Polyak(), w),
    "window": lambda w: averaged(fs.SWA(window=2), w),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32, *HALVES])
def test_every_family_compiles_with_wide_accesses(architecture, dtype, monkeypatch):
    monkeypatch.setattr(fs.SWA, "count", 1)
    monkeypatch.setattr(fs.Polyak, "count", 1)
    programs = programs_of(
        lambda: [run(np.ones((20, 2), dtype)) for run in FAMILIES.values()],
        large=architecture != "sm_80",  # both forms on every architecture would take minutes
    )
    assert len(programs) == 14
    for built in programs:
        ptx = assert_compiles(built, architecture)
        assert re.search(r"(ld|st)\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)", ptx)
        assert not re.search(r"st\.local\S* \t\[%rd\d+\+\d{3,}\]", ptx)  # no copy of the inputs


@pytest.mark.emulated
@pytest.mark.parametrize(("make", "passes"), [(fs.Adam, 1), (whole_step, 2)])
def test_a_list_takes_one_launch_a_pass_and_nothing_else(make, passes):
    cuda = Place("emulated")
    weights, first, second = ([cuda.put(np.ones(n), np.float32) for n in range(161)] for _ in "abc")
    optimizer = make(weights)
    optimizer.step(first)
    with activity() as counts:
        optimizer.step(second)
    assert counts == {"launch": passes}


@pytest.mark.parametrize("unprepared", [0, 256])
def test_a_captured_step_follows_the_count_the_rate_and_skips(cuda, rng, monkeypatch, unprepared):
    monkeypatch.setattr(update, "_MOST_UNPREPARED", unprepared)
    start, *grads = rng.normal(size=(71, 100)).astype(np.float32)
    grads[5][0] = np.nan
    weights, grad, rate, scale = cuda.put(start), cuda.put(grads[0]), cuda.put(0.01), cuda.put(0.5)
    ours, reference = whole_step(weights, rate), whole_step(start)
    ours.step(grad, grad_scale=scale)
    reference.step(grads[0], grad_scale=0.5)
    with cuda.captured() as graph:
        stepped = ours.step(grad, grad_scale=scale)
    ours.step(cuda.put(grads[0]), grad_scale=scale)  # other arrays do not disturb the graph
    reference.step(grads[0], grad_scale=0.5)
    for step, host in enumerate(grads[1:], 1):
        grad.set(host)
        rate[...] = reference.lr = 0.01 / step
        graph.replay()
        assert bool(stepped) == reference.step(host, grad_scale=0.5)
    assert_close(cuda.get(weights), start, np.float32)
    assert_close(cuda.get(ours.average.value), reference.average.value, np.float32)
    assert (ours.steps, ours.skipped_steps) == (70, 1)


def test_constants_that_are_computed_once_give_the_same_bits(cuda, rng, monkeypatch):
    """With more arrays than one launch takes, one of several blocks, and some left out at times."""
    sizes = [9000, *rng.integers(0, 5, 500)]
    grads = [cuda.put(rng.normal(size=size), np.float32) for size in sizes]
    optimizers = []
    for unprepared in (0, 1000):
        monkeypatch.setattr(update, "_MOST_UNPREPARED", unprepared)
        optimizers.append(whole_step([cuda.xp.ones(size, np.float32) for size in sizes]))
        for given in (grads, [*grads[:-2], None, None], grads):
            optimizers[-1].step(given)
    assert_same_state(*optimizers)
    assert optimizers[0].steps == 3


def test_setting_the_rate_does_not_wait(cuda):
    weights, grad = cuda.put([0.0]), cuda.put([1.0])
    optimizer, average = fs.SGD(weights, lr=1.0), fs.SWA(window=2)
    optimizer.step(grad)
    average.update(weights)
    with cuda.never_waiting():
        optimizer.lr = 2.0
        optimizer.step(grad)
        average.update(weights)
    assert cuda.get(average.value) == -2


@pytest.mark.parametrize("dtype", HALVES)
def test_state_moves_between_devices_which_round_alike(cuda, rng, dtype):
    start, grad = rng.normal(size=(2, 9000)).astype(dtype)

    def make(weights):
        return Lion([weights[:8], weights[8:]], 1e-3, state_dtype="bfloat16", average=fs.Polyak())

    here, there = make(start), make(cuda.put(np.zeros_like(start)))
    here.step([grad[:8], grad[8:]])
    there.load_state_dict(here.state_dict())
    here.step([grad[:8], grad[8:]])
    there.step([cuda.put(grad[:8]), cuda.put(grad[8:])])
    assert_same_state(here, there)
    back = make(np.zeros_like(start))
    back.load_state_dict(there.state_dict())
    assert_same_state(back, here)


def test_devices_do_not_mix(cuda):
    on_device, on_host = cuda.put([1.0]), np.ones(1)
    for refused in (
        lambda: fs.SGD([on_device, on_host]),
        lambda: fs.SGD(on_device).step(on_host),
        lambda: fs.SGD(on_host).step(on_device),
        lambda: fs.SGD(on_host, lr=on_device),
        lambda: fs.SGD(on_host).step(np.ones(1), grad_scale=on_device),
    ):
        with pytest.raises(ValueError, match="on cpu"):
            refused()
    assert cuda.get(on_device) == on_host == 1


@pytest.mark.emulated
def test_a_step_runs_on_the_arrays_own_device_and_current_stream():
    with fake_cupy.cuda.Device(1):
        weights, grad, stream = fake_cupy.zeros(3), fake_cupy.ones(3), fake_cupy.cuda.Stream()
    optimizer = whole_step(weights)
    optimizer.step(grad)
    with fake_cupy.cuda.Device(1), stream:
        optimizer.step(grad)
    places = [detail[1:] for what, detail in fake_cupy.history if what == "launch"]
    assert places == [(1, 0)] * 2 + [(1, stream.ptr)] * 2
    with pytest.raises(ValueError, match="grad is on cuda:0"):
        optimizer.step(fake_cupy.ones(3))
    assert optimizer.average.value.data.device_id == 1


def test_torch_tensors_are_updated_in_place_on_torchs_stream(cuda, monkeypatch):
    torch, to_device, on_stream = cuda_torch(cuda, monkeypatch)
    weight, grad = to_device(torch.zeros(5, dtype=torch.bfloat16)), to_device(torch.ones(5))
    optimizer, version = fs.SGD([weight], lr=1.0), weight._version
    stream = cuda.xp.cuda.Stream(non_blocking=True)
    cuda.xp.cuda.Device().synchronize()
    with on_stream(stream):
        for _ in range(2):  # the first step builds the kernel, and so may wait
            cuda.delay(stream)
            grad *= 2
            optimizer.step([grad])
    cuda.xp.cuda.Device().synchronize()
    assert weight.cpu().tolist() == [-6] * 5 and weight._version > version
    if cuda.kind == "emulated":
        assert launches() == {(0, stream.ptr)}


@pytest.mark.parametrize("writable", [True, False])
def test_an_array_interface_producer_is_written_only_if_it_allows(cuda, writable):
    offer = functools.partial(interface_only, read_only=not writable)
    weights, grad = cuda.put([0], np.float32), cuda.put([1], np.float32)
    fs.SGD(weights, lr=1.0).step(offer(grad))
    if writable:
        fs.SGD(offer(weights), lr=1.0).step(grad)
    else:
        with pytest.raises(ValueError, match="read-only"):
            fs.SGD(offer(weights))
    assert cuda.get(weights) == -1 - writable
