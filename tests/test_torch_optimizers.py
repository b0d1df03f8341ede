import copy
import math
import pickle

import pytest

import fastslope as fs
from tests.torch_models import assert_same, groups, loss_on, network, through_a_file, torch, train

ft = pytest.importorskip("fastslope.torch")

PAIRS = {
    "SGD": (ft.SGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "AdaGrad": (ft.AdaGrad, torch.optim.Adagrad, {"eps": 1e-6}),
    "RMSProp": (ft.RMSProp, torch.optim.RMSprop, {"momentum": 0.5, "eps": 1e-6}),
    "Adam": (ft.Adam, torch.optim.Adam, {"amsgrad": True, "eps": 1e-6}),
    "AdamW": (ft.AdamW, torch.optim.AdamW, {"eps": 1e-6}),
}


def both(name, **ours):
    mine, theirs, options = PAIRS[name]
    a, b = network(torch.float64), network(torch.float64)
    return (a, mine(groups(a), 0.01, **options, **ours)), (b, theirs(groups(b), 0.01, **options))


def assert_agree(runs):
    torch.testing.assert_close(*(model.state_dict() for model, _ in runs), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", PAIRS)
def test_matches_torch_and_swaps_checkpoints_with_it(name):
    runs = both(name)
    for run in runs:
        train(*run, range(5))
    assert_agree(runs)
    ours, theirs = (through_a_file(optimizer.state_dict()) for _, optimizer in runs)
    runs = [(model, fresh) for (model, _), (_, fresh) in zip(runs, both(name), strict=True)]
    for model, optimizer in runs:
        for group, live in zip(optimizer.param_groups, groups(model), strict=True):
            group["params"] = list(live["params"])
    runs[0][1].load_state_dict(theirs)
    runs[1][1].load_state_dict({**theirs, "state": ours["state"]})
    for run in runs:
        train(*run, range(5, 10))
    assert_agree(runs)


def test_follows_what_loops_do_to_an_optimizer():
    runs = both("AdamW")
    for model, optimizer in runs:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=30)
        extra = torch.nn.Parameter(torch.ones((), dtype=torch.float64))
        model[0].bias.requires_grad_(False)
        for step in range(24):
            optimizer.zero_grad(set_to_none=step % 4 > 0)
            (loss_on(model, step) * extra).backward()
            if step % 3 == 0:
                model[3].weight.grad = None
            optimizer.step()
            if step < 10:
                schedule.step()
            if step == 4:
                model[0].bias.requires_grad_(True)
            if step == 8:
                optimizer.state[model[0].weight]["exp_avg"] = torch.ones(8, 4).double()
            if step == 12:
                optimizer.add_param_group({"params": [extra], "weight_decay": 0.5})
            if step == 16:
                optimizer.state.clear()
            if step == 20:
                model[0].weight.data = model[0].weight.data.clone()
    assert_agree(runs)


def test_momentum_that_starts_later_is_in_the_state():
    model = network()
    optimizer = ft.SGD(model.parameters(), 0.1)
    train(model, optimizer, [0])
    optimizer.param_groups[0]["momentum"] = 0.9
    train(model, optimizer, [1])
    assert_same(optimizer.state[model[0].weight]["momentum_buffer"], model[0].weight.grad)


def test_clipping_and_skipping_span_all_groups():
    runs = both("SGD", clip_norm=0.1, skip_nonfinite=True)
    model, theirs = runs[1]

    def clip(*_):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    theirs.register_step_pre_hook(clip)
    for run in runs:
        train(*run, range(5))
    runs[0][0][3].bias.grad.fill_(math.nan)
    runs[0][1].step()
    assert_agree(runs)


def test_grad_scaler():
    results = []
    for make in (ft.AdamW, torch.optim.AdamW):
        model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=1024.0)
        optimizer = make(model.parameters(), eps=1e-3)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_on(model, step) * (math.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert (scaler.get_scale(), optimizer.state[model[0].weight]["step"]) == (512, 3)
        results.append(model.state_dict())
    torch.testing.assert_close(*results)


def test_hooks_and_the_profiler_see_each_step():
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    optimizer, calls = ft.SGD(network().parameters()), []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda called, *_: calls.append(called)):
            optimizer.step()
    assert calls == [optimizer] * 4
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]


def test_a_compiled_training_step():
    runs = both("AdamW")
    runs[0][1].step = torch.compile(runs[0][1].step, backend="eager")
    for run in runs:
        train(*run, range(3))
    assert_agree(runs)


def test_version_counters():
    moved, idle = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    optimizer = ft.AdamW([moved, idle])
    moved.grad = torch.ones(3)
    for _ in range(2):  # the first step takes another route than later ones
        stale, fresh = moved.square().sum(), idle.square().sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()
        assert torch.autograd.grad(fresh, idle)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_and_copying_are_exact(dtype):
    model = network(dtype)
    optimizer = ft.AdamW(groups(model), 0.01)
    train(model, optimizer, range(3))
    loaded = copy.deepcopy(model)
    runs = [(loaded, ft.AdamW(groups(loaded), 9.0))]
    runs[0][1].load_state_dict(through_a_file(optimizer.state_dict()))
    runs += [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    for run in ((model, optimizer), *runs):
        train(*run, range(3, 6))
        assert_same(run[0].state_dict(), model.state_dict())


def test_state_that_does_not_fit_changes_nothing():
    model = network()
    optimizer, other = ft.AdamW(model.parameters()), torch.optim.Adagrad(model.parameters())
    train(model, optimizer, [0])
    before, damaged = (copy.deepcopy(optimizer.state_dict()) for _ in range(2))
    damaged["param_groups"][0]["lr"] = 5.0
    damaged["state"][5]["exp_avg"] = torch.zeros(7)
    for state, cause in [
        (damaged, "exp_avg has shape"),
        (other.state_dict(), "another optimizer"),
        (ft.AdamW(groups(model)).state_dict(), "number of parameter groups"),
        (torch.optim.AdamW(model.parameters(), differentiable=True).state_dict(), "differentiable"),
    ]:
        with pytest.raises(ValueError, match=cause):
            optimizer.load_state_dict(state)
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


def test_unusual_tensors_a_closure_and_a_rule_of_ones_own():
    class Halving(fs.Optimizer):
        def rule(w, g, last, *, lr=0.5):
            return w - lr * g, g

    class TorchHalving(ft.Optimizer):
        core = Halving

    image = torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last)
    starts = [image, torch.ones(()), torch.ones(0, 3)]
    parameters = [torch.nn.Parameter(start.clone()) for start in starts]
    optimizer = TorchHalving(parameters)

    def closure():
        loss = sum(parameter.square().sum() for parameter in parameters) / 2
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == 2162.5
    assert_same(parameters, [start / 2 for start in starts])
    assert_same([optimizer.state[parameter]["last"] for parameter in parameters], starts)


def test_bad_arguments():
    model = network()
    for make, error, cause in [
        (lambda p: ft.AdamW(p, momentum=0.9), TypeError, "no option 'momentum'"),
        (lambda p: ft.AdamW(p, differentiable=True), ValueError, "no option 'differentiable'"),
        (lambda p: ft.AdamW(p, -1), ValueError, "lr"),
        (lambda p: ft.AdamW([{"params": p, "betas": (1, 1)}]), ValueError, "betas"),
        (lambda p: ft.SGD(p, nesterov=True), ValueError, "nesterov"),
        (lambda p: ft.RMSprop(p, alpha=0.5, rho=0.9), TypeError, "another name"),
        (lambda p: ft.RMSprop(p, alpha=2), ValueError, "alpha"),
        (lambda p: ft.SparseAdam(p, weight_decay=0.1), TypeError, "weight_decay"),
    ]:
        with pytest.raises(error, match=cause):
            make(model.parameters())
