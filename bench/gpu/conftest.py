"""Races on a GPU. Under emulation each is small and brief, only to keep its code working."""

import numpy as np
import pytest

from tests.cuda.plugin import _cuda_as_marked, cuda  # noqa: F401


@pytest.fixture
def size(cuda):  # noqa: F811
    """size(on a GPU, under emulation)"""
    return lambda real, emulated: real if cuda.kind == "gpu" else emulated


@pytest.fixture
def copy_of(cuda):  # noqa: F811
    """copy_of(traffic): as a peer, a copy that reads and writes this many bytes in all."""

    def peers(traffic):
        source, target = cuda.xp.zeros((2, traffic // 2), np.uint8)
        return {"copy": lambda: cuda.xp.copyto(target, source)}  # contiguous, so cudaMemcpyAsync

    return peers


@pytest.fixture
def gpu_race(cuda, race, size):  # noqa: F811
    """`race`, where a turn queues `calls` calls and then waits for the device."""

    def waited(function, calls):
        def turn():
            for _ in range(calls):
                function()
            cuda.xp.cuda.Device().synchronize()

        return turn

    def run(label, ours, peers, *, target=None, calls=5):
        calls, label = size(calls, 1), size(label, f"emulated, {label}")
        turns = {name: waited(peer, calls) for name, peer in peers.items()}
        options = {"target": size(target, None), "rounds": size(9, 1)}
        return race(label, waited(ours, calls), turns, per=calls, **options)

    yield run
    if cuda.kind == "gpu":
        cuda.xp.get_default_memory_pool().free_all_blocks()
