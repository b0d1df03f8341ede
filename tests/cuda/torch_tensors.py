"""Torch CUDA tensors for the `cuda` fixture. Under emulation a CPU tensor poses as one."""

import contextlib

import pytest

from tests.cuda import fake_cupy
from tests.cuda.plugin import Graph


class OnStream:
    """Plays `torch.cuda.stream`, and the class itself plays the current stream."""

    cuda_stream = 0

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        OnStream.cuda_stream = self.stream.ptr

    def __exit__(self, *error):
        OnStream.cuda_stream = 0


def cuda_torch(place, monkeypatch):
    """Torch; a function that moves a tensor to the device; and one that makes a stream current."""
    torch = pytest.importorskip("torch")
    if place.kind == "gpu":
        if not torch.cuda.is_available():
            pytest.skip("this torch has no CUDA")
        return (
            torch,
            torch.Tensor.cuda,
            lambda s: torch.cuda.stream(torch.cuda.ExternalStream(s.ptr)),
        )

    class Posing(torch.Tensor):
        is_cuda, is_cpu = True, False

        def get_device(self):
            return 0

        def numpy(self, **options):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

        def cpu(self):
            fake_cupy._wait("download")
            return self.as_subclass(torch.Tensor).clone()

        def item(self):
            return self.cpu().item()

        def __float__(self):
            return float(self.cpu())

        def __bool__(self):
            return bool(self.cpu())

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: OnStream)
    return torch, lambda tensor: tensor.clone().as_subclass(Posing), OnStream


@contextlib.contextmanager
def torch_captured(place):
    """`torch.cuda.graph`. Under emulation only our own launches are recorded."""
    if place.kind == "gpu":
        import torch

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
    else:
        graph = Graph(fake_cupy.Stream(non_blocking=True))
        graph.stream.begin_capture()
        try:
            with OnStream(graph.stream):
                yield graph
        finally:
            graph.recorded = graph.stream.end_capture()
