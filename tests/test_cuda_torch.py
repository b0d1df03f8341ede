"""`fastslope.torch` on CUDA tensors, against torch's own classes, and inside `torch.cuda.graph`."""

import copy

import numpy as np
import pytest

import fastslope as fs
from tests.cuda.torch_tensors import cuda_torch, torch_captured

torch = pytest.importorskip("torch")
ft = pytest.importorskip("fastslope.torch")

needs_cuda_torch = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA")

SHAPES = [(70, 90), (5,), ()]
OPTIONS = {
    "SGD": {"momentum": 0.9},
    "Adagrad": {},
    "RMSprop": {"centered": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
}


@pytest.fixture
def to_cuda(cuda, monkeypatch):
    torch.manual_seed(0)
    return cuda_torch(cuda, monkeypatch)[1]


def twins(to_cuda, shapes=SHAPES):
    """Parameters on the device and on the host, with the same values."""
    values = [torch.randn(shape) for shape in shapes]
    return [to_cuda(v).requires_grad_() for v in values], [v.requires_grad_() for v in values]


def in_groups(parameters):
    return [{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.03}]


def give_gradients(to_cuda, ours, theirs):
    """Into the tensors that are there, as a graph needs."""
    for p, twin in zip(ours, theirs, strict=True):
        twin.grad = torch.randn(twin.shape)
        p.grad = to_cuda(twin.grad) if p.grad is None else p.grad.copy_(twin.grad)


def assert_same(ours, theirs):
    for p, twin in zip(ours, theirs, strict=True):
        torch.testing.assert_close(p.detach().cpu(), twin.detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", OPTIONS)
def test_optimizers_follow_torchs_through_a_checkpoint(to_cuda, name):
    ours, theirs = twins(to_cuda)
    optimizer = getattr(ft, name)(in_groups(ours), lr=0.01, **OPTIONS[name])
    peer = getattr(torch.optim, name)(in_groups(theirs), lr=0.01, **OPTIONS[name])
    for step in range(6):
        if step == 3:
            optimizer = getattr(ft, name)(in_groups(ours), lr=0.01, **OPTIONS[name])
            optimizer.load_state_dict(copy.deepcopy(peer.state_dict()))
        give_gradients(to_cuda, ours, theirs)
        for each in (optimizer, peer):
            each.param_groups[0]["lr"] *= 0.9
            each.step()
    assert_same(ours, theirs)


def test_a_clipped_step_of_two_groups_replays_from_a_torch_graph(cuda, to_cuda):
    """A capture fails if anything waits for the device."""
    ours, theirs = twins(to_cuda)
    lr = to_cuda(torch.tensor(0.01))
    optimizer = ft.AdamW(in_groups(ours), lr=lr, clip_norm=1.0)
    peer, graph = torch.optim.AdamW(in_groups(theirs)), None
    for step in range(1, 8):
        give_gradients(to_cuda, ours, theirs)
        peer.param_groups[0]["lr"] = 0.01 / step
        lr.fill_(0.01 / step)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        peer.step()
        if graph is None:
            optimizer.step()
            with torch_captured(cuda) as graph:
                optimizer.step()
        else:
            graph.replay()
    assert_same(ours, theirs)
    assert optimizer.state[ours[0]]["step"].item() == 7


def test_the_core_objects_replay_from_a_torch_graph(cuda, to_cuda):
    weights, grad, loss = (to_cuda(torch.ones(shape)) for shape in (9, 9, ()))
    scheduler = fs.PlateauScheduler(1.0, patience=5, factor=0.5, device=cuda)
    running, optimizer = fs.RunningTrend(device=cuda), fs.SGD(weights, scheduler.lr)

    def step():
        optimizer.step(grad)
        running.push(loss)
        scheduler.step(loss)

    step()
    with torch_captured(cuda) as graph:
        step()
    for _ in range(10):
        graph.replay()
    assert [event.step for event in scheduler.poll()] == [5, 10]
    assert weights.cpu().tolist() == [1 - 5 - 2.5 - 0.25] * 9
    assert int(running.trend().n) == 11


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
    model, inputs = torch.nn.Sequential(*layers).cuda(), torch.randn(256, 8).cuda()
    return model, lambda: (model(inputs)[:, 0] - inputs[:, 0].sin()).square().mean()


def train(optimizer, loss_of):
    optimizer.zero_grad()
    loss = loss_of()
    loss.backward()
    optimizer.step()
    return loss.detach()


@pytest.mark.gpu
@needs_cuda_torch
def test_a_network_trains_inside_a_torch_graph():
    (model, loss_of), (twin, twins_loss) = network(), network()
    optimizer, peer = ft.AdamW(model.parameters()), torch.optim.AdamW(twin.parameters())
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            train(optimizer, loss_of)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train(optimizer, loss_of)  # the gradients move into the graph's own memory
    for _ in range(20):
        graph.replay()
    for _ in range(23):
        train(peer, twins_loss)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@needs_cuda_torch
def test_mixed_precision_with_a_gradient_scaler():
    results = []
    for kind in (ft.SGD, torch.optim.SGD):
        model, loss_of = network()
        optimizer = kind(model.parameters(), lr=0.05, momentum=0.9)
        scaler = torch.amp.GradScaler("cuda", init_scale=2.0**24)  # the first steps overflow
        for _ in range(30):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = loss_of()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        results.append((model.state_dict(), scaler.get_scale()))
    torch.testing.assert_close(*results, rtol=0, atol=2e-3)
    assert results[0][1] < 2**24


@pytest.mark.gpu
@needs_cuda_torch
@pytest.mark.parametrize("name", ["Adagrad", "SparseAdam"])
def test_sparse_embeddings_follow_torchs(name):
    results = []
    for module in (ft, torch.optim):
        torch.manual_seed(0)
        table = torch.nn.Embedding(500, 24, sparse=True).cuda()
        optimizer = getattr(module, name)(table.parameters(), lr=0.1)
        for rows in torch.randint(500, (5, 300)).cuda():
            optimizer.zero_grad()
            table(rows).square().sum().backward()
            optimizer.step()
        results.append(table.weight.detach())
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@needs_cuda_torch
def test_an_average_is_swapped_into_a_network():
    model, loss_of = network()
    optimizer, seen = ft.SGD(model.parameters(), lr=0.1, average=fs.Polyak()), []
    for _ in range(10):
        train(optimizer, loss_of)
        seen.append(model[0].weight.detach().clone())
    with optimizer.average.swapped(list(model.parameters())):
        torch.testing.assert_close(model[0].weight.detach(), torch.stack(seen).mean(0))
    assert torch.equal(model[0].weight, seen[-1])


@pytest.mark.gpu
@needs_cuda_torch
def test_a_rollback_restores_a_network_in_place():
    model, loss_of = network()
    optimizer = ft.AdamW(model.parameters(), lr=0.01)
    pilot, first = ft.Autopilot(model, optimizer, steps=600, restarts=0), loss_of().item()
    for step in range(600):
        if step == 300:
            moment = optimizer.state[model[0].weight]["exp_avg"].data_ptr()
            model[0].weight.data.fill_(np.nan)
        pilot.step(train(optimizer, loss_of))
    assert pilot.done and "rollback" in [event.kind for event in pilot.events]
    assert optimizer.state[model[0].weight]["exp_avg"].data_ptr() == moment
    assert loss_of().item() < first / 10


@pytest.mark.gpu
@needs_cuda_torch
def test_the_plateau_scheduler_takes_cuda_losses():
    optimizer = ft.SGD(network()[0].parameters(), lr=1.0)
    scheduler = ft.PlateauScheduler(optimizer, patience=5)
    for _ in range(7):
        scheduler.step(torch.ones(()).cuda())
    assert scheduler.get_last_lr() == [0.1]


@pytest.mark.gpu
@needs_cuda_torch
def test_a_process_group_with_no_named_back_end_reduces_and_its_dtensors_are_refused(tmp_path):
    from torch.distributed.tensor import distribute_tensor, init_device_mesh

    torch.distributed.init_process_group(init_method=f"file://{tmp_path}/s", rank=0, world_size=1)
    try:
        assert ft.all_reduce(1.5) == 1.5
        sharded = distribute_tensor(torch.arange(5.0).cuda(), init_device_mesh("cuda", (1,)))
        with pytest.raises(TypeError, match="full_tensor"):
            fs.fit(sharded)
        assert float(fs.fit(sharded.full_tensor()).slope) == 1
    finally:
        torch.distributed.destroy_process_group()
