"""Two real processes, joined by gloo on the loopback interface."""

import json
import math
import os
import socket
import subprocess
import sys
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import fastslope as fs
from tests import piloted_runs
from tests.torch_models import through_a_file, torch

ft = pytest.importorskip("fastslope.torch")

FRAMEWORKS = ("transformers", "keras", "lightning")
GRADS = np.random.default_rng(0).normal(size=(6, 10)) * np.repeat([1, 10], 5)
GRADS[3, 7] = math.nan
# Alone, one rank would see a fall and the other a rise.
LOSSES = np.random.default_rng(1).normal(5, 0.1, (2, 400)) + np.outer([-1, 1], np.arange(400) / 50)
CLIPPING = {"lr": 0.1, "momentum": 0.5, "clip_norm": 1.0, "skip_nonfinite": True}


def steps_of(events):
    return [[event.kind, event.step] for event in events if event]


def one_rank_has_nan(rank):
    weights, model = np.ones(1), torch.nn.Linear(1, 1)
    start = model.weight.item()
    core = fs.Autopilot(fs.SGD(weights, 0.1), restarts=0, all_reduce=ft.all_reduce)
    adapter = ft.Autopilot(model, torch.optim.SGD(model.parameters(), 0.1), restarts=0)
    for step in range(1, 6):
        weights += 1
        model.weight.data += 1
        for pilot in (core, adapter):
            pilot.step(math.nan if (rank, step) == (1, 5) else 1.0)
    restored = [weights[0].item() == 1, model.weight.item() == start]
    return [steps_of(core.events), steps_of(adapter.events), restored]


def schedulers(rank):
    core = fs.PlateauScheduler(0.1, patience=15, all_reduce=ft.all_reduce)
    adapter = ft.PlateauScheduler(ft.SGD(torch.nn.Linear(1, 1).parameters(), 0.1), patience=15)
    return [steps_of(map(scheduler.step, LOSSES[rank])) for scheduler in (core, adapter)]


def shards(rank):
    weights = np.zeros(5)
    core = fs.SGD(weights, **CLIPPING, all_reduce=ft.all_reduce)
    # One rank has a single group, and the other has two.
    pieces = torch.zeros(5, dtype=torch.float64).tensor_split(rank + 1)
    parameters = [torch.nn.Parameter(piece) for piece in pieces]
    adapter = ft.SGD([{"params": [p]} for p in parameters], **CLIPPING, all_reduce=ft.all_reduce)
    for grad in GRADS[:, 5 * rank : 5 * rank + 5]:
        core.step(grad)
        for parameter, piece in zip(
            parameters, torch.tensor(grad).tensor_split(rank + 1), strict=True
        ):
            parameter.grad = piece
        adapter.step()
    return [weights.tolist(), torch.cat(parameters).tolist()]


def lightning_callback(rank):
    from lightning.fabric.plugins.environments import LightningEnvironment

    from fastslope.lightning import PlateauCallback
    from tests.lightning_runs import Scripted, fit

    callback, plugins = PlateauCallback(patience=15), [LightningEnvironment()]
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False}
    fit(Scripted(LOSSES[rank]), [callback], plugins=plugins, **options)
    return steps_of(callback.events)


def transformers_callback(rank):
    from fastslope.transformers import PlateauCallback
    from tests.trainer_runs import build

    callback = PlateauCallback()
    trainer = build(sys.argv[1], callback, ddp_backend="gloo")
    trainer.penalty = lambda step: math.nan if rank else 0.0
    trainer.train()
    return steps_of(callback.events)


def fully_sharded(make, rank=None):
    """With no rank, it is one process with the whole batch, which clips by torch's function."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    if rank is not None:
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
    ours = make is ft.AdamW
    optimizer = make(
        model.parameters(), 1.0, weight_decay=0.01, **{"clip_norm": 0.5} if ours else {}
    )
    pilot = ft.Autopilot(model, optimizer, steps=120)
    for step in range(120):
        x = torch.randn(16, 4, dtype=torch.float64)
        x[12] *= math.nan if step == 80 else 1
        x = x if rank is None else x.chunk(2)[rank]
        loss = (model(x) - x[:, :1].sin()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if not ours:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if step == 80:
            with torch.no_grad():
                model(x)  # which leaves the root's weights gathered
            saved = through_a_file(pilot.state_dict())
            pilot = ft.Autopilot(model, optimizer, restarts=0)
            pilot.load_state_dict(saved)
        pilot.step(loss)
    if rank is not None:
        with pytest.raises(ValueError, match=f"{rank}-of-2"):
            pilot.load_state_dict({**saved, "shard": f"{1 - rank}-of-2"})
    weights = [p if rank is None else p.full_tensor() for p in model.parameters()]
    return [steps_of(pilot.events), torch.cat([w.flatten() for w in weights]).tolist()]


def sharded_autopilots(rank):
    return [fully_sharded(make, rank) for make in (torch.optim.AdamW, ft.AdamW)]


def autopilot_callback(framework, rank):
    """One rank has a NaN batch, after both were killed and have resumed."""
    options = {"ddp_backend": "gloo"}
    if framework == "lightning":
        from lightning.fabric.plugins.environments import LightningEnvironment

        options = {"devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()]}

    def fit(**run):
        folder = Path(sys.argv[1], framework + str(rank) * (framework == "keras"))
        callback = import_module(f"fastslope.{framework}").AutopilotCallback()
        run = piloted_runs.Run(folder, callback, lr=1.0, epochs=12, options=options, **run)
        return getattr(piloted_runs, framework)(run)

    with pytest.raises(InterruptedError):
        fit(act=piloted_runs.killed_at(63))
    torch.distributed.barrier()
    run = fit(resume=True, spoilt=[85] * rank)
    return [steps_of(run.callback.events), run.weights[1].tolist(), run.loss]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    shared = {"GLOO_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    shared["KERAS_BACKEND"] = "torch"  # the other tests have JAX
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, folder],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    results = [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]
    return {name: [result[name] for result in results] for name in results[0]}


def test_both_ranks_roll_back_at_the_same_step(ranks):
    assert ranks["one_rank_has_nan"] == [[[["rollback", 5]], [["rollback", 5]], [True, True]]] * 2


def test_ranks_schedule_on_their_mean_loss(ranks):
    expected = steps_of(fs.PlateauScheduler(0.1, patience=15).extend(LOSSES.mean(axis=0)))
    assert len(expected) == 4 and ranks["schedulers"] == [[expected] * 2] * 2


def test_shards_clip_and_skip_by_the_global_norm(ranks):
    whole = torch.nn.Parameter(torch.zeros(10, dtype=torch.float64))
    optimizer = torch.optim.SGD([whole], lr=0.1, momentum=0.5)
    for grad in GRADS[np.isfinite(GRADS).all(axis=1)]:
        whole.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(whole, 1.0)
        optimizer.step()
    np.testing.assert_allclose(np.hstack(ranks["shards"]), [whole.tolist()] * 2, rtol=1e-12)


def test_lightning_ranks_agree(ranks):
    pytest.importorskip("lightning")
    assert ranks["lightning_callback"] == [ranks["schedulers"][0][0]] * 2


def test_transformers_ranks_agree(ranks):
    pytest.importorskip("transformers")
    assert ranks["transformers_callback"] == [[["stop", 20]]] * 2


def test_a_fully_sharded_run_is_the_run_of_one_process(ranks):
    events, weights = fully_sharded(torch.optim.AdamW)
    assert ["rollback", 81] in events and events[0][0] == "rollback"
    for rank in ranks["sharded_autopilots"]:
        for found_events, found_weights in rank:
            assert found_events == events
            np.testing.assert_allclose(found_weights, weights, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_piloted_ranks_resume_and_roll_back_together(ranks, framework):
    if framework not in ranks:
        pytest.skip(f"{framework} is not installed")
    first, second = ranks[framework]
    assert first == second and first[2] < 0.1
    assert first[0][0][1] < 60 and ["rollback", 86] in first[0] and first[0][-1][0] == "stop"


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    torch.distributed.init_process_group(
        "gloo", (folder / "store").as_uri(), timedelta(seconds=200), world_size=2, rank=rank
    )
    jobs = [one_rank_has_nan, schedulers, shards, sharded_autopilots]
    jobs += [transformers_callback] * bool(find_spec("transformers"))
    jobs += [lightning_callback] * bool(find_spec("lightning"))
    results = {job.__name__: job(rank) for job in jobs}
    results |= {name: autopilot_callback(name, rank) for name in FRAMEWORKS if find_spec(name)}
    (folder / f"{rank}.json").write_text(json.dumps(results))
