"""One of two ranks. Each run on DTensors must agree with torch's AdamW on a whole model."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fastslope as fs
import fastslope.torch as ft
from tests.torch_models import loss_on

CLIP = 0.05


def network():
    """One rank's shard of the last layer is empty."""
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1)).double()


def groups(model):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_agree(ours, theirs):
    torch.testing.assert_close(list(map(whole, ours)), list(theirs), rtol=1e-9, atol=1e-12)


def sharded_run(mesh, kind=ft.AdamW, **options):
    model = fully_shard(network(), mesh=mesh)
    return model, kind(groups(model), 0.01, eps=1e-3, **options)


def fully_sharded(mesh, folder):
    plain, average = network(), fs.EMA(0.5)
    theirs = torch.optim.AdamW(groups(plain), 0.01, eps=1e-3)
    model, ours = sharded_run(mesh, clip_norm=CLIP, average=fs.EMA(0.5))
    for step in range(6):
        ours.zero_grad()
        theirs.zero_grad()
        loss_on(model, 2 * step + distributed.get_rank()).backward()
        ((loss_on(plain, 2 * step) + loss_on(plain, 2 * step + 1)) / 2).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), CLIP)
        ours.step()
        theirs.step()
        average.update(plain)
        assert norm > CLIP and abs(ours.grad_norm / norm - 1) < 1e-9
        assert_agree(model.parameters(), plain.parameters())
        if step == 2:
            with ours.average.swapped(model):
                assert_agree(model.parameters(), average.value.values())
            dcp.save(dict(enumerate(get_state_dict(model, ours))), checkpoint_id=folder)
            for kind, options in ((torch.optim.AdamW, {}), (ft.AdamW, {"clip_norm": CLIP})):
                model, ours = sharded_run(mesh, kind, **options)
                state = dict(enumerate(get_state_dict(model, ours)))
                dcp.load(state, checkpoint_id=folder)
                set_state_dict(model, ours, model_state_dict=state[0], optim_state_dict=state[1])
                assert_agree(*([s["exp_avg"] for s in o.state.values()] for o in (ours, theirs)))


def mixed_placements(mesh):
    """Sharded, replicated, replicated with a gradient that is yet to be summed, and plain."""
    ones = torch.ones(4, dtype=torch.float64)
    placed = [
        distribute_tensor(ones.clone(), mesh, [p]) for p in (Shard(0), Replicate(), Replicate())
    ]
    parameters = list(map(torch.nn.Parameter, [*placed, ones.clone()]))
    for options in ({}, {"all_reduce": ft.all_reduce}):
        optimizer = ft.SGD(parameters, 1.0, clip_norm=2.0, skip_nonfinite=True, **options)
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        parameters[2].grad = DTensor.from_local(ones / 2, mesh, [Partial()])
        optimizer.step()
        assert abs(optimizer.grad_norm - 4) < 1e-12
        parameters[0].grad.to_local()[0] = torch.nan if distributed.get_rank() else 1
        optimizer.step()
        assert optimizer.skipped_steps == 1
    assert all(whole(parameter).abs().max() < 1e-6 for parameter in parameters)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    line = init_device_mesh("cpu", (2,))
    fully_sharded(line, folder / "sharded")
    fully_sharded(
        init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")), folder / "copies"
    )
    mixed_placements(line)
    distributed.destroy_process_group()
    print("agreed")
