import copy
import math

import pytest

import fastslope as fs
from tests.interrupts import interrupted_at
from tests.torch_models import (
    assert_same,
    groups,
    loss_on,
    network,
    rates,
    through_a_file,
    torch,
    train,
)

ft = pytest.importorskip("fastslope.torch")
schedules = torch.optim.lr_scheduler


def sgd():
    return torch.optim.SGD(groups(network()), 0.01)


@pytest.mark.filterwarnings("error")
def test_scheduler_decides_as_the_core_does_through_any_resume(rng):
    losses = rng.normal(2, 0.1, 300)
    optimizer, events = sgd(), []
    scheduler = ft.PlateauScheduler(optimizer, "min", 0.1, 20)
    assert isinstance(scheduler, schedules.ReduceLROnPlateau)
    for loss in losses:
        state = through_a_file(scheduler.state_dict())
        scheduler = ft.PlateauScheduler(optimizer, patience=20)
        scheduler.load_state_dict(state)
        events.append(scheduler.step(torch.tensor(loss, requires_grad=True)))
    assert list(filter(None, events)) == fs.PlateauScheduler(0.01, patience=20).extend(losses)
    assert scheduler.done and scheduler.last_epoch == 300
    assert scheduler.get_last_lr() == pytest.approx([1e-5, 5e-6])


def test_scheduler_keeps_each_group_above_its_floor():
    optimizer = sgd()
    scheduler = ft.PlateauScheduler(optimizer, patience=3, min_lr=[1e-4, 2e-3])
    kinds = [event.kind for _ in range(20) if (event := scheduler.step(1))]
    assert (kinds, rates(optimizer)) == (["drop", "drop", "stop"], pytest.approx([1e-4, 2e-3]))
    with pytest.raises(ValueError, match="min_lr"):
        ft.PlateauScheduler(optimizer, min_lr=[0.0])
    with pytest.raises(TypeError, match="optimizer"):
        ft.PlateauScheduler(0.1)


def tensors(model, optimizer):
    return copy.deepcopy(
        [dict(model.named_buffers()), list(model.parameters()), optimizer.state_dict()["state"]]
    )


@pytest.mark.parametrize("make", [torch.optim.AdamW, ft.AdamW])
def test_a_rollback_restores_everything_from_one_step(make):
    model = network()
    model.register_buffer("cache", torch.zeros(0), persistent=False)
    optimizer, counter = make(groups(model), 0.01), {"step": 0}
    pilot = ft.Autopilot(model, optimizer, restarts=0, save=lambda: counter, restore=counter.update)
    history = {}
    for step in range(1, 300):
        loss = train(model, optimizer, [step])
        model.cache, counter["step"] = torch.zeros(step), step
        history[step] = tensors(model, optimizer)
        assert pilot.step(loss) is None
    model[0].weight.data.fill_(math.nan)
    assert pilot.step(train(model, optimizer, [0])).kind == "rollback"
    assert_same(tensors(model, optimizer), history[counter["step"]])
    assert rates(optimizer) == pytest.approx([pilot.lr, pilot.lr / 2]) and pilot.lr < 0.01
    assert model[0].weight.grad is None
    assert train(model, optimizer, range(3)).isfinite()


def test_a_rollback_covers_outside_parameters_and_survives_new_groups():
    model, outside = network(), torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.Adam([outside, *model[0].parameters()], 0.01)
    start, pilot = tensors(model, optimizer), ft.Autopilot(model, optimizer, restarts=0)
    optimizer.add_param_group({"params": model[3].parameters()})
    outside.data.fill_(math.nan)
    train(model, optimizer, [0])
    assert pilot.step(math.nan).kind == "rollback"
    assert_same(tensors(model, optimizer), start)
    assert (outside.item(), rates(optimizer)) == (1, [pilot.lr] * 2)


def test_too_high_a_rate_ends_well():
    model = network()
    optimizer = ft.SGD(model.parameters(), 100.0, momentum=0.9)
    pilot = ft.Autopilot(model, optimizer, patience=100)
    first = loss_on(model, 0)
    for step in range(5000):
        loss = train(model, optimizer, [step % 4])
        if pilot.step(loss) and pilot.done:
            break
    assert pilot.events[0].kind == "rollback" and loss < first / 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autopilot_resumes_exactly(dtype, tmp_path):
    def build():
        model = network(dtype)
        optimizer = ft.AdamW(groups(model), 0.01)
        return model, optimizer, ft.Autopilot(model, optimizer, patience=50)

    def fly(run, steps):
        for step in steps:
            loss = train(*run[:2], [step])
            run[2].step(math.nan if step == 125 else loss)

    first, second, third = build(), build(), build()
    fly(first, range(120))
    fs.save(tmp_path / "pilot", pilot=first[2])
    for ours, *others in zip(first, second, third, strict=True):
        for other in others[: 1 if ours is first[2] else 2]:
            other.load_state_dict(through_a_file(ours.state_dict()))
    fs.load(tmp_path / "pilot", pilot=third[2])
    for run in (first, copy.deepcopy(first), second, third):
        fly(run, range(120, 160))
        assert_same(tensors(*run[:2]), tensors(*first[:2]))
        assert run[2].events == first[2].events
    assert "rollback" in [event.kind for event in first[2].events]
    small = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="shapes"):
        ft.Autopilot(small, ft.AdamW(small.parameters())).load_state_dict(first[2].state_dict())


def ready_to_roll_back(make):
    """A run whose snapshots hold moments."""
    model = network()
    optimizer = make(groups(model), 0.01)
    train(model, optimizer, range(3))
    start, pilot = tensors(model, optimizer), ft.Autopilot(model, optimizer, restarts=0)
    train(model, optimizer, range(3))
    model[0].weight.data.fill_(math.nan)
    return model, optimizer, pilot, start


@pytest.mark.parametrize("make", [torch.optim.Adam, ft.AdamW])
def test_a_rollback_loads_the_moments_in_place(make):
    model, optimizer, pilot, start = ready_to_roll_back(make)
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    assert pilot.step(math.nan).kind == "rollback"
    assert_same(tensors(model, optimizer), start)
    now = [state["exp_avg"].data_ptr() for state in optimizer.state.values()]
    assert now == [moment.data_ptr() for moment in moments]


def test_training_goes_on_after_a_rollback_in_inference_mode():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    pilot = ft.Autopilot(model, optimizer, monitor="validation", restarts=0)
    pilot.step(train(model, optimizer, range(3)))
    with torch.inference_mode():
        pilot.validate(1.0)
        optimizer.state.clear()  # so that the rollback has to make the moments
        assert pilot.validate(math.nan).kind == "rollback"
    assert train(model, optimizer, range(3)).isfinite()
    assert optimizer.state[model[0].weight]["step"] == 6


def test_an_interrupted_rollback_is_all_or_nothing():
    for line in range(0, 10_000, 23):
        model, optimizer, pilot, start = ready_to_roll_back(torch.optim.Adam)
        before = tensors(model, optimizer)
        if not interrupted_at(line, lambda pilot=pilot: pilot.step(math.nan)):
            break
        expected = start if model[0].weight.isfinite().all() else before
        torch.testing.assert_close(tensors(model, optimizer), expected, equal_nan=True)
    assert 200 < line < 9000


@pytest.mark.parametrize(
    "config, device", [("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu"), ("xpu:xccl", "xpu")]
)
def test_all_reduce_uses_a_device_that_the_group_can_reduce(monkeypatch, config, device):
    devices, tensor = [], torch.tensor
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda group: config)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda value, group: value.mul_(2))
    monkeypatch.setattr(
        torch, "tensor", lambda x, dtype, device: devices.append(device) or tensor(x)
    )
    assert (ft.all_reduce(1.5), devices) == (3.0, [device])
