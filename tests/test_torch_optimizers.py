import copy
import inspect
import math
import os
import pickle
import socket
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import fastslope as fs
from tests.cuda.torch_tensors import cuda_torch
from tests.torch_models import assert_same, groups, loss_on, network, through_a_file, torch, train

ft = pytest.importorskip("fastslope.torch")
_hooks = pytest.importorskip("fastslope.torch._hooks")

# By class and options. The positional ones follow the rate.
CASES = {
    "SGD": ("SGD", (0.9, 0, 0.1), {}),
    "plain SGD": ("SGD", (), {"maximize": True}),
    "dampened SGD": ("SGD", (0.5, 0.2), {"fused": True}),
    "Nesterov": ("SGD", (0.9, 0, 0, True), {"foreach": True}),
    "Adagrad": ("Adagrad", (0.1, 0.1, 0.5, 1e-6), {"maximize": True}),
    "RMSprop": ("RMSprop", (0.5, 1e-6), {}),
    "centered RMSprop": ("RMSprop", (0.9, 1e-6, 0.1, 0.5, True), {"maximize": True}),
    "Adam": ("Adam", ((0.8, 0.9), 1e-6, 0.1, True), {"maximize": True}),
    "decoupled Adam": (
        "Adam",
        (),
        {"weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 1e-6},
    ),
    "AdamW": ("AdamW", (), {"eps": 1e-6}),
}
CLASSES = ["SGD", "Adagrad", "RMSprop", "Adam", "AdamW", "SparseAdam"]


def both(case, model=lambda: network(torch.float64), grouped=groups, **ours):
    name, positional, options = CASES[case]
    a, b = model(), model()
    return (
        (a, getattr(ft, name)(grouped(a), 0.01, *positional, **options, **ours)),
        (b, getattr(torch.optim, name)(grouped(b), 0.01, *positional, **options)),
    )


def assert_agree(runs):
    torch.testing.assert_close(*(model.state_dict() for model, _ in runs), rtol=1e-8, atol=1e-9)


def assert_checkpoints_agree(runs):
    ours, theirs = (optimizer.state_dict() for _, optimizer in runs)
    assert ours.keys() == theirs.keys() and ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-8, atol=1e-9)


def trade_checkpoints(runs):
    states = [through_a_file(optimizer.state_dict()) for _, optimizer in runs]
    for (_, optimizer), state in zip(runs, states[::-1], strict=True):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("name", CLASSES)
def test_signatures_and_defaults_are_torchs(name):
    def described(kind):
        parameters = inspect.signature(kind).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.kind is not p.VAR_KEYWORD]

    ours, theirs = getattr(ft, name), getattr(torch.optim, name)
    assert described(ours) == described(theirs)
    assert ours([torch.ones(1)]).defaults == theirs([torch.ones(1)]).defaults


@pytest.mark.parametrize("case", CASES)
def test_matches_torch_and_trades_checkpoints_with_it(case):
    runs = both(case)
    assert_checkpoints_agree(runs)
    for batches in (range(3), range(3, 6), range(6, 9)):
        for model, optimizer in runs:
            model[0].bias.requires_grad_(batches[0] > 0 or "fused" in CASES[case][2])
            train(model, optimizer, batches)
        assert_agree(runs)
        assert_checkpoints_agree(runs)
        trade_checkpoints(runs)


@pytest.mark.parametrize(
    ("case", "option"),
    [
        ("Adam", {"decoupled_weight_decay": True}),
        ("RMSprop", {"alpha": 0.25}),
        ("SGD", {"maximize": 1}),
    ],
)
def test_an_option_in_a_group_or_a_checkpoint_counts(case, option):
    runs = both(case, grouped=lambda model: [groups(model)[0] | option, groups(model)[1]])
    loaded = both(case)[0]
    loaded[1].load_state_dict(runs[1][1].state_dict())
    for run in (*runs, loaded):
        train(*run, range(3))
    assert_agree(runs)
    assert_agree([loaded, runs[1]])


def test_the_cores_spellings_work():
    runs = both("RMSprop")
    model = runs[0][0]
    optimizer = ft.RMSProp(
        [groups(model)[0], groups(model)[1] | {"rho": 0.25}], 0.01, rho=0.5, eps=1e-6
    )
    runs[1][1].param_groups[1]["alpha"] = 0.25
    for (model, each), name in (((model, optimizer), "rho"), (runs[1], "alpha")):  # noqa: B020
        train(model, each, range(2))
        each.param_groups[0][name] = 0.75
        train(model, each, range(2))
    assert_agree(runs)
    assert ft.AdaGrad is ft.Adagrad


class Lookups(torch.nn.Module):
    """Its gradients are sparse in rows, and in single elements."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(30, 3, sparse=True, dtype=torch.float64)
        self.grid = torch.nn.Parameter(torch.randn(3, 30, dtype=torch.float64).T)

    def forward(self, x):
        rows = (x[:, :3] * 4 + 15).long().clamp(0, 29)
        picked = self.grid.gather(0, rows, sparse_grad=True)
        return (self.table(rows).sum(1) * picked).sum(1, keepdim=True)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("SparseAdam", {"eps": 0.01, "maximize": True}),
    ],
)
def test_sparse_gradients(name, options):
    models = Lookups(), Lookups()
    runs = [
        (model, getattr(module, name)(model.parameters(), 0.05, **options))
        for model, module in zip(models, (ft, torch.optim), strict=True)
    ]
    for batches in (range(4), range(4, 8)):
        for run in runs:
            train(*run, batches)
        assert_agree(runs)
        if name != "SGD":  # whose sparse momentum is dense here
            assert_checkpoints_agree(runs)
        trade_checkpoints(runs)


@pytest.mark.parametrize(
    ("make", "sparse"),
    [
        (ft.Adam, True),
        (ft.RMSprop, True),
        (lambda p: ft.Adagrad(p, 1, 0, 1), True),
        (ft.SparseAdam, False),
    ],
)
def test_gradients_that_torch_refuses_are_refused(make, sparse):
    table = torch.nn.Embedding(3, 2, sparse=sparse)
    table(torch.tensor([0])).sum().backward()
    with pytest.raises(RuntimeError, match=f"does not support {'sparse' if sparse else 'dense'}"):
        make(table.parameters()).step()


@pytest.mark.parametrize("case", ["AdamW", "Adagrad"])
def test_complex_parameters_and_those_with_gaps(case):
    def model():
        torch.manual_seed(0)
        whole = torch.randn(4, 6, dtype=torch.float64)
        return torch.nn.ParameterList([torch.randn(3, 2, dtype=torch.complex128), whole[:, :3]])

    runs = both(case, model, lambda model: model.parameters())
    for _ in range(3):
        for parameters, optimizer in runs:
            optimizer.zero_grad()
            sum((p - 1).abs().pow(3).sum() for p in parameters).backward()
            optimizer.step()
        assert_agree(runs)
        trade_checkpoints(runs)


def share_state(model, optimizer):
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.share_memory_()


def replace_data(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"].data = state["exp_avg"].data * 2
        state["step"] += 5


def free_and_refill(model, optimizer):
    """As sharded trainers do. Meanwhile there is a step with no gradients."""
    tensors = [*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
    tensors += [parameter.grad for parameter in model.parameters()]
    copies = [tensor.detach().clone() for tensor in tensors]
    optimizer.zero_grad()
    for tensor in tensors:
        tensor.untyped_storage().resize_(0)
    optimizer.step()
    for tensor, values in zip(tensors, copies, strict=True):
        tensor.untyped_storage().resize_(values.nbytes)
        tensor.data.copy_(values)


def convolutions():
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(2, 3, 2, padding=1), nn.Flatten(), nn.Linear(18, 1)
    return nn.Sequential(nn.Unflatten(1, (2, 2, 1)), *layers).double()


@pytest.mark.parametrize(
    "move",
    [
        share_state,
        replace_data,
        free_and_refill,
        lambda model, _: model.to(memory_format=torch.channels_last),
        lambda model, _: model.share_memory(),
        lambda model, _: model.float().double(),
    ],
)
def test_training_goes_on_after_tensors_move(move):
    runs = both("AdamW", convolutions)
    for run in runs:
        train(*run, range(2))
        move(*run)
        train(*run, range(2, 5))
    assert_agree(runs)
    assert_checkpoints_agree(runs)


def test_state_that_is_dropped_is_freed_at_once():
    model = network()
    optimizer = ft.AdamW(model.parameters())
    train(model, optimizer, range(2))
    moment = weakref.ref(optimizer.state[model[0].weight]["exp_avg"])
    optimizer.state.clear()
    assert moment() is None


def test_a_load_copies_all_but_the_live_tensors():
    (model, optimizer), (other, theirs) = runs = both("AdamW")
    for run in runs:
        train(*run, range(2))
    live, engine = optimizer.state[model[0].weight]["exp_avg"], optimizer._engine
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, [2])
    assert optimizer.state[model[0].weight]["exp_avg"] is live and optimizer._engine is engine
    optimizer.load_state_dict(theirs.state_dict())
    train(model, optimizer, [2])
    assert theirs.state[other[0].weight]["step"] == 2


@pytest.mark.parametrize("steps", [0, 2])
def test_a_refused_step_changes_nothing(steps):
    model = network()
    optimizer = ft.AdamW(groups(model))
    for batch in range(steps):
        train(model, optimizer, [batch])
    loss_on(model, 0).backward()
    before, last = (
        copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]]),
        model[3].bias,
    )
    for group, grad in [
        ({"eps": -1}, last.grad),
        ({"lr": math.nan}, last.grad),
        ({}, last.grad.to_sparse()),
    ]:
        kept, last.grad = dict(optimizer.param_groups[1]), grad
        optimizer.param_groups[1].update(group)
        with pytest.raises((ValueError, RuntimeError)):
            optimizer.step()
        optimizer.param_groups[1].update(kept)
        assert_same([model.state_dict(), optimizer.state_dict()["state"]], before)


def test_tensors_as_the_rate_and_the_betas_are_followed():
    runs = both("AdamW")
    for model, optimizer in runs:
        group = optimizer.param_groups[0]
        group.update(lr=torch.tensor(2.0**-6), betas=tuple(torch.tensor([0.5, 0.75]).double()))
        group["lr"] = group["lr"].double()
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in range(4):
            train(model, optimizer, [batch])
            group["lr"].share_memory_()
            group["betas"][0].mul_(0.5)
            schedule.step()
    assert_agree(runs)


def test_the_count_goes_on_past_the_reach_of_float32():
    model = network()
    optimizer = ft.AdamW(model.parameters())
    train(model, optimizer, [0])
    optimizer.state[model[0].weight]["step"] = torch.tensor(2.0**24)
    train(model, optimizer, [0])
    assert optimizer.state[model[0].weight]["step"].item() == 2**24 + 1


def test_a_captured_step_of_two_groups_with_clipping_follows_tensor_rates(cuda, monkeypatch):
    _, to_device, on_stream = cuda_torch(cuda, monkeypatch)
    runs = []
    for put in (to_device, torch.clone):
        parameters, rate = [put(torch.ones(3)), put(torch.ones(2))], put(torch.tensor(0.5))
        for parameter in parameters:
            parameter.grad = put(torch.full(parameter.shape, 3.0))
        listed = [{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.1}]
        runs.append((parameters, rate, ft.AdamW(listed, rate, capturable=True, clip_norm=1.0)))
        runs[-1][2].step()
    with cuda.captured() as graph, on_stream(graph.stream):
        runs[0][2].step()
    for _ in range(2):
        for _, rate, _ in runs:
            rate /= 2
        graph.replay()
        runs[1][2].step()
    torch.testing.assert_close([parameter.cpu() for parameter in runs[0][0]], runs[1][0])
    assert runs[0][2].grad_norm == pytest.approx(45**0.5)


def test_parameters_on_two_devices_share_one_norm(cuda, monkeypatch):
    _, to_device, _ = cuda_torch(cuda, monkeypatch)
    there, here = to_device(torch.zeros(1)), torch.zeros(1)
    there.grad, here.grad = to_device(torch.tensor([3.0])), torch.tensor([4.0])
    if cuda.kind == "emulated":
        monkeypatch.setattr(type(there), "device", torch.device("cuda:0"))
    optimizer = ft.SGD([there, here], 1.0, clip_norm=1.0)
    for _ in range(2):
        optimizer.step()
    assert [there.item(), here.item(), optimizer.grad_norm] == pytest.approx([-1.2, -1.6, 5])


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
    assert runs[0][1].grad_norm > 0.1
    runs[0][1].step()
    assert_agree(runs)
    assert runs[0][1].skipped_steps == 1 and math.isnan(runs[0][1].grad_norm)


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


@pytest.mark.parametrize("known_tables", [True, False])
def test_hooks_and_the_profiler_see_each_step(known_tables, monkeypatch):
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    if not known_tables:
        monkeypatch.setattr(_hooks, "_tables", lambda _: ({},) * 4)
    monkeypatch.setattr(
        _hooks, "_tables_are_as_expected", _hooks._tables_are_as_expected.__wrapped__
    )
    assert _hooks._tables_are_as_expected() == known_tables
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


@pytest.mark.parametrize("kind", [ft.AdamW, ft.SGD])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_and_copying_are_exact(kind, dtype):
    model = network(dtype)
    optimizer = kind(groups(model), 0.01)
    train(model, optimizer, range(3))
    loaded = copy.deepcopy(model)
    runs = [(loaded, kind(groups(loaded), 9.0))]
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
    assert [state["step"] for state in optimizer.state.values()] == [1, 1, 1]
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


def test_dtensors_on_two_processes_agree_with_a_whole_model(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharded_optimizers", rank, tmp_path],
            cwd=Path(__file__).parents[1],
            env={**os.environ, "GLOO_SOCKET_IFNAME": loopback},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        assert [process.communicate(timeout=300)[0] for process in processes] == ["agreed\n"] * 2
    finally:
        for process in processes:
            process.kill()
