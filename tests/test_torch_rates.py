"""What is reported is the rate in use, and a cut is neither undone nor applied twice."""

import copy
import itertools
import math
import pickle

import numpy as np
import pytest

from tests.torch_models import groups, network, rates, through_a_file, torch, train

ft = pytest.importorskip("fastslope.torch")
schedules = torch.optim.lr_scheduler


def sgd():
    return torch.optim.SGD(groups(network()), 0.01)


def plateaus(scheduler, count):
    return [event for _ in range(3 * count) if (event := scheduler.step(1.0))]


class Ramp:
    """Like DeepSpeed's `WarmupLR`, it is no torch scheduler, and keeps its rates its own way."""

    def __init__(self, optimizer):
        self.target, self.ceilings, self.count = optimizer, rates(optimizer), -1
        self.step()

    def step(self):
        self.count += 1
        for group, ceiling in zip(self.target.param_groups, self.ceilings, strict=True):
            group["lr"] = ceiling * min(self.count / 8, 1)


@pytest.mark.parametrize(
    "make",
    [
        Ramp,
        lambda o: schedules.ExponentialLR(o, 0.9),
        lambda o: schedules.LambdaLR(o, lambda step: min(step / 8, 1)),
        lambda o: schedules.CosineAnnealingLR(o, 30, eta_min=0.002),
        lambda o: schedules.OneCycleLR(o, [0.1, 0.05], total_steps=30),
        lambda o: schedules.CyclicLR(o, 0.01, 0.1, 4),
        lambda o: schedules.SequentialLR(
            o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, 30)], [7]
        ),
    ],
)
def test_a_drop_lasts_under_another_scheduler(make):
    plain, dropped = sgd(), sgd()
    others = make(plain), make(dropped)
    scheduler = ft.PlateauScheduler(dropped, patience=3, schedulers=others[1])
    for _ in range(3):
        scheduler.step(1.0)
    for _ in range(20):
        for optimizer, other in zip((plain, dropped), others, strict=True):
            optimizer.step()
            other.step()
        assert rates(dropped) == pytest.approx(np.multiply(rates(plain), 0.1))


def test_events_and_the_other_scheduler_report_the_rate_in_use():
    optimizer = sgd()
    decay = schedules.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    keys, scheduler = (
        decay.state_dict().keys(),
        ft.PlateauScheduler(optimizer, patience=3, schedulers=decay),
    )
    reported = []
    for _ in range(12):
        optimizer.step()
        decay.step()
        if event := scheduler.step(1.0):
            reported.append(event.lr)
            assert rates(optimizer) == decay.get_last_lr() == [event.lr, event.lr / 2]
    assert reported == pytest.approx([1e-3 / 4, 1e-4 / 7, 1e-5 / 10, 1e-5 / 13])
    assert scheduler.done and through_a_file(decay.state_dict()).keys() == keys


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_run_keeps_its_drop(duplicate):
    optimizer = sgd()
    ramp = Ramp(optimizer)
    scheduler = ft.PlateauScheduler(optimizer, patience=3, schedulers=ramp)
    plateaus(scheduler, 1)
    twin, twin_ramp, _ = duplicate((optimizer, ramp, scheduler))
    for _ in range(9):
        twin_ramp.step()
    assert (rates(twin), rates(optimizer)) == (pytest.approx([1e-3, 5e-4]), [0, 0])


@pytest.mark.parametrize("every", [1, 7])
def test_a_scheduler_that_was_not_named_and_undoes_a_drop_is_an_error(every):
    optimizer = sgd()
    other = schedules.LambdaLR(optimizer, lambda step: 0.99**step)
    scheduler = ft.PlateauScheduler(optimizer, patience=5)
    with pytest.raises(RuntimeError, match="schedulers="):
        for step in range(1, 9):
            optimizer.step()
            if step % every == 0:
                other.step()
            scheduler.step(1.0)


def test_a_scheduler_that_was_not_named_and_undoes_autopilots_rate_is_an_error():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    other = schedules.LambdaLR(optimizer, lambda step: 1.0)
    pilot = ft.Autopilot(model, optimizer, steps=1000)
    loss = train(model, optimizer, [0])
    other.step()
    with pytest.raises(RuntimeError, match="schedulers="):
        pilot.step(loss)


def test_a_loop_that_undoes_a_drop_is_an_error():
    optimizer = sgd()
    scheduler = ft.PlateauScheduler(optimizer, patience=3)
    with pytest.raises(RuntimeError, match=r"put it back to 0\.01"):
        for _ in range(4):
            optimizer.param_groups[0]["lr"] = 0.01
            scheduler.step(1.0)


def test_what_keeps_a_drop_or_loads_an_earlier_rate_is_no_error():
    optimizer = sgd()
    other, scheduler = (
        schedules.StepLR(optimizer, 2, 0.9),
        ft.PlateauScheduler(optimizer, patience=3),
    )
    earlier = through_a_file(optimizer.state_dict())
    for _ in range(4):
        optimizer.step()
        other.step()
        scheduler.step(1.0)
    assert rates(optimizer)[0] == pytest.approx(1e-3 * 0.81)
    optimizer.load_state_dict(earlier)
    assert plateaus(scheduler, 1)[0].lr == pytest.approx(1e-3)


def test_a_rate_set_by_hand_is_followed():
    optimizer = sgd()
    scheduler = ft.PlateauScheduler(optimizer, patience=3, min_lr=1e-3)
    optimizer.param_groups[0]["lr"] = 1.0
    events = plateaus(scheduler, 5)
    assert [event.kind for event in events] == ["drop"] * 3 + ["stop"]
    assert [event.lr for event in events] == pytest.approx([0.1, 0.01, 1e-3, 1e-3])


def test_groups_that_share_a_tensor_drop_once():
    lr, model = torch.tensor(0.5), network()
    optimizer = torch.optim.SGD([{"params": [p]} for p in model.parameters()], lr)
    plateaus(ft.PlateauScheduler(optimizer, patience=3), 1)
    assert all(group["lr"] is lr for group in optimizer.param_groups) and lr == pytest.approx(0.05)


def test_a_group_added_later_keeps_above_min_lr():
    optimizer = sgd()
    scheduler = ft.PlateauScheduler(optimizer, patience=3, min_lr=1e-4)
    optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))], "lr": 2e-4})
    plateaus(scheduler, 3)
    assert scheduler.done and rates(optimizer) == pytest.approx([1e-4] * 3)


@pytest.mark.parametrize("controller", ["plateau", "pilot"])
@pytest.mark.parametrize(
    "schedule", [schedules.CosineAnnealingLR, schedules.CosineAnnealingWarmRestarts]
)
def test_a_run_is_loaded_in_any_order(controller, schedule):
    def build():
        model = network()
        optimizer = torch.optim.SGD(groups(model), 0.01)
        other = schedule(optimizer, 200)
        if controller == "plateau":
            ours = ft.PlateauScheduler(optimizer, factor=0.5, patience=20, schedulers=other)
        else:
            ours = ft.Autopilot(model, optimizer, schedulers=other)
        return model, optimizer, other, ours

    def go_on(model, optimizer, other, ours, steps):
        for step in steps:
            train(model, optimizer, [step])
            other.step()
            ours.step(math.nan if 20 <= step < 25 else 1.0)
        return rates(optimizer)

    whole = build()
    assert go_on(*whole, range(50))[0] != pytest.approx(0.005 * (1 + math.cos(math.pi / 4)))
    saved = [through_a_file(part.state_dict()) for part in whole]
    expected = go_on(*whole, range(50, 55))
    for order in itertools.permutations((1, 2, 3)):
        resumed = build()
        for index in (0, *order):
            resumed[index].load_state_dict(saved[index])
        assert go_on(*resumed, range(50, 55)) == expected


def test_a_scheduler_made_after_the_optimizer_was_loaded_does_not_undo_a_drop():
    first = sgd()
    constant = schedules.LambdaLR(first, lambda step: 1.0)
    plateaus(ft.PlateauScheduler(first, patience=3, schedulers=constant), 2)
    optimizer = sgd()
    optimizer.load_state_dict(through_a_file(first.state_dict()))
    constant = schedules.LambdaLR(optimizer, lambda step: 1.0, last_epoch=5)
    ft.PlateauScheduler(optimizer, patience=3, schedulers=constant)
    assert rates(optimizer) == rates(first) == pytest.approx([1e-4, 5e-5])
    optimizer.step()
    constant.step()
    assert rates(optimizer) == rates(first)


def test_autopilot_tries_no_rate_until_another_scheduler_has_warmed_up():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    warm_up = schedules.LambdaLR(optimizer, lambda step: min(step / 50, 1))
    pilot = ft.Autopilot(model, optimizer, steps=500, schedulers=warm_up)
    for step in range(1, 500):
        loss = train(model, optimizer, [step])
        warm_up.step()
        if pilot.step(loss):
            break
        assert pilot.lr == rates(optimizer)[0] == pytest.approx(0.01 * min(step / 50, 1))
    assert 50 <= step < 70 and pilot.phase == "search"
