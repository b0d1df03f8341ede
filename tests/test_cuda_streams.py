"""What is particular to streams and the scheduler on a GPU, besides their answers."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import fastslope as fs
from fastslope._control.cuda import plateau as schedule
from tests.cuda import fake_cupy
from tests.cuda.foreign import interface_only
from tests.cuda.plugin import activity, launches
from tests.cuda.torch_tensors import cuda_torch

# How to make each kind of object, and the method that takes one value.
STREAMS = {
    "totals": (fs.RunningTrend, "push"),
    "window": (lambda **at: fs.RunningTrend(90, quantile_discard=0.1, **at), "push"),
    "quantile": (lambda **at: fs.RunningQuantile(0.3, 90, **at), "push"),
    "history": (lambda **at: fs.RunningQuantile(0.3, **at), "push"),
    "scheduler": (lambda **at: fs.PlateauScheduler(1.0, patience=90, min_lr=0, **at), "step"),
}
BOUNDED = [name for name in STREAMS if name != "history"]


def make(name, device):
    maker, verb = STREAMS[name]
    made = maker(device=device)
    return made, getattr(made, verb)


def reading(made):
    if isinstance(made, fs.RunningTrend):
        trend = made.trend()
        return [float(field) for field in (trend.n, trend.slope, trend.intercept, trend.stderr)]
    if isinstance(made, fs.RunningQuantile):
        return [float(made.value)]
    return [made.state_dict()["steps"], float(made.lr), made.steps_without_decrease]


def assert_as_cpu(made, name, losses):
    on_cpu, _ = make(name, "cpu")
    on_cpu.extend(losses)
    assert reading(made) == pytest.approx(reading(on_cpu), rel=1e-9)


@pytest.fixture
def losses(rng):
    return np.exp(-np.arange(1000) / 50) + 0.01 * rng.normal(size=1000)


@pytest.mark.parametrize("name", BOUNDED)
def test_device_scalars_are_never_copied_to_the_host(cuda, name, losses):
    made, push = make(name, cuda)
    scalars = list(cuda.put(losses))
    push(scalars[0])
    with cuda.never_waiting():
        for scalar in scalars[1:]:
            push(scalar)
    assert_as_cpu(made, name, losses)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", BOUNDED)
def test_a_push_is_one_launch_and_nothing_else(name, dtype, losses):
    made, push = make(name, "cuda")
    losses = losses[:300].astype(dtype)
    scalars = list(fake_cupy.asarray(losses))
    with activity() as counts:
        for scalar in scalars:
            push(scalar)
        push(0.5)
    assert counts == {"launch": 301}
    assert_as_cpu(made, name, [*losses.astype(float), 0.5])


@pytest.mark.parametrize("name", STREAMS)
def test_other_scalars_are_converted_or_refused(cuda, name):
    made, push = make(name, cuda)
    for value in (cuda.put(3), cuda.put([[2.5]]), interface_only(cuda.put(1.5)), np.float16(2)):
        push(value)
    for bad in (cuda.xp.ones(2), cuda.xp.ones(0), cuda.put(1j)):
        with pytest.raises((TypeError, ValueError), match=r"^(y|loss) must"):
            push(bad)
    assert_as_cpu(made, name, [3, 2.5, 1.5, 2])


@pytest.mark.emulated
def test_growing_a_history_does_not_wait(losses):
    made, push = make("history", "cuda")
    scalars = list(fake_cupy.asarray(losses))
    with activity() as counts:
        for scalar in scalars:
            push(scalar)
    assert (counts["launch"], counts["wait"], counts["upload"]) == (1000, 0, 0)
    assert_as_cpu(made, "history", losses)


@pytest.mark.parametrize("window", [None, 12])
def test_thousands_of_strided_series(cuda, rng, window):
    ys = rng.normal(size=(1500, 20)).astype(np.float32)
    running = fs.RunningTrend(window, series=1500, device=cuda)
    columns = list(cuda.put(ys)[::-1].T)
    running.push(columns[0])
    with cuda.never_waiting():
        for column in columns[1:]:
            running.push(column)
    expected = fs.fit(ys[::-1, -(window or 20) :])
    np.testing.assert_allclose(cuda.get(running.trend().stderr), expected.stderr, rtol=1e-10)


@pytest.mark.parametrize("name", BOUNDED)
def test_a_graph_replays_and_outlives_loading(cuda, name, losses):
    made, push = make(name, cuda)
    loss = cuda.put(losses[0])
    push(loss)
    early = made.state_dict()
    with cuda.captured() as graph:
        push(loss)
    for _ in range(2):
        for value in losses[1:500]:
            loss.fill(value)
            graph.replay()
        assert_as_cpu(made, name, losses[:500])
        made.load_state_dict(early)


def test_a_graph_follows_loaded_options(cuda):
    scheduler = fs.PlateauScheduler(1.0, patience=3, device=cuda)
    scheduler.step(1.0)
    with cuda.captured() as graph:
        scheduler.step(1.0)
    scheduler.load_state_dict(fs.PlateauScheduler(4.0, patience=3, factor=0.5).state_dict())
    for _ in range(7):
        graph.replay()
    assert [(event.step, event.lr) for event in scheduler.poll()] == [(3, 2), (6, 1)]


@pytest.mark.parametrize("window", [None, 5])
def test_a_position_refuses_capture(cuda, window):
    running = fs.RunningTrend(window, device=cuda)
    running.push(1.0, x=3)
    with cuda.captured(), pytest.raises(RuntimeError, match="the same x"):
        running.push(2.0, x=4)
    assert running.state_dict()["count"] == 1


def test_a_history_refuses_capture(cuda):
    made, push = make("history", cuda)
    with cuda.captured(), pytest.raises(RuntimeError, match="give a window"):
        push(1.0)
    assert made.state_dict()["count"] == 0


@pytest.mark.parametrize("name", STREAMS)
def test_state_moves_between_back_ends(cuda, name, losses):
    state = make(name, "cpu")[0].state_dict()
    for part, on_gpu in zip(np.split(losses, [300, 555, 800]), [False, True] * 2, strict=True):
        made, _ = make(name, cuda if on_gpu else "cpu")
        made.load_state_dict(state)
        made.extend(cuda.put(part) if on_gpu else part)
        assert made.state_dict().keys() == state.keys()
        state = made.state_dict()
    assert_as_cpu(made, name, losses)


def test_events_wait_on_the_device_until_polled(cuda, monkeypatch):
    monkeypatch.setattr(schedule, "HELD", 8)
    scheduler = fs.PlateauScheduler(1.0, patience=3, factor=0.9999, min_lr=0, device=cuda)
    drops = schedule.HELD + 2
    assert len(scheduler.extend(cuda.xp.ones(3 * drops))) == drops
    assert {scheduler.step(1.0) for _ in range(3 * drops)} == {None}
    with pytest.warns(UserWarning, match="the 2 oldest events"):
        events = scheduler.poll()
    assert [event.step for event in events] == list(range(3 * drops + 9, 6 * drops + 1, 3))
    assert scheduler.poll() == []


def test_a_whole_block_schedules_as_the_cpu_does(cuda, rng):
    losses = 1 + 5 * np.exp(-np.arange(4000) / 100) + 0.05 * rng.standard_t(2, 4000)
    on_cpu = fs.PlateauScheduler(1.0, patience=1000).extend(losses)
    found = fs.PlateauScheduler(1.0, patience=1000, device=cuda).extend(cuda.put(losses))
    assert [event.reason for event in found] == [event.reason for event in on_cpu] != []
    assert [event.step for event in found] == [event.step for event in on_cpu]


@pytest.mark.parametrize("name", STREAMS)
def test_a_mix_of_devices_is_refused(cuda, name):
    with pytest.raises(ValueError, match="is on cuda:0, but this object is on cpu"):
        make(name, "cpu")[1](cuda.put(1.0))
    with pytest.raises(ValueError, match="is on cpu, but this object is on cuda:0"):
        make(name, cuda)[0].extend(np.ones(3))


@pytest.mark.emulated
@pytest.mark.parametrize("name", STREAMS)
def test_a_second_device(name, losses):
    made, push = make(name, "cuda:1")
    with fake_cupy.cuda.Device(1):
        on_second = fake_cupy.asarray(losses[:200])
    made.extend(on_second[:50])
    for index in range(50, 200, 2):
        push(on_second[index])
        push(float(losses[index + 1]))
    with pytest.raises(ValueError, match="is on cuda:0, but this object is on cuda:1"):
        push(fake_cupy.ones(1))
    assert_as_cpu(pickle.loads(pickle.dumps(made)), name, losses[:200])


@pytest.mark.parametrize("name", STREAMS)
def test_torch_losses_on_a_side_stream(cuda, monkeypatch, name, losses):
    torch, to_cuda, torch_on = cuda_torch(cuda, monkeypatch)
    stream = cuda.xp.cuda.Stream(non_blocking=True)
    with torch_on(stream):
        made, push = make(name, cuda)
        given = to_cuda(torch.tensor(losses[:200], requires_grad=True))
        for step, loss in enumerate(given):
            if step in (0, 199):
                cuda.delay(stream)
            push(loss * 2)
        push(0.5)
    if cuda.kind == "emulated":
        assert launches() == {(0, stream.ptr)}
    stream.synchronize()
    assert_as_cpu(made, name, [*2 * losses[:200], 0.5])
