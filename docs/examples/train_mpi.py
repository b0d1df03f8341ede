"""Least squares with the weights sharded over MPI ranks: `mpiexec -n 2 python train_mpi.py`."""

import numpy as np
from mpi4py import MPI

import fastslope as fs

world = MPI.COMM_WORLD
rng = np.random.default_rng(0)  # the same on every rank
true_weights = rng.normal(size=32)
mine = np.array_split(np.arange(32), world.size)[world.rank]

shard = np.zeros(len(mine))
optimizer = fs.AdamW(shard, weight_decay=0.0, clip_norm=1.0, all_reduce=world.allreduce)
pilot = fs.Autopilot(optimizer, steps=600, all_reduce=world.allreduce)

while not pilot.done:
    x = rng.normal(size=(64, 32))
    y = x @ true_weights + 0.1 * rng.normal(size=64)
    error = world.allreduce(x[:, mine] @ shard) - y
    optimizer.step(x[:, mine].T @ error / 64)
    pilot.step(np.mean(error**2) / 2)

distance = world.allreduce(np.sum((shard - true_weights[mine]) ** 2)) ** 0.5
if world.rank == 0:
    print(*pilot.events, f"distance from the true weights {distance:.6f}", sep="\n")
