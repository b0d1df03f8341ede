"""Fixtures that run one test on the CPU, on emulated CUDA and on a real GPU."""

import contextlib
import functools
import os
import sys
import traceback
from collections import Counter

import numpy as np
import pytest

from tests.cuda import emulator, fake_cupy
from tests.cuda.nvrtc import ARCHITECTURES

# JAX would otherwise take three quarters of the card in each process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""

CUDA = [
    pytest.param("emulated", marks=pytest.mark.emulated),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


class Place:
    """Where a test's arrays live. It can be passed as a `device=` argument."""

    def __init__(self, kind):
        self.kind = kind
        self.name = "cpu" if kind == "cpu" else "cuda"

    def __str__(self):
        return self.name

    @property
    def xp(self):
        return np if self.kind == "cpu" else __import__("cupy")

    def put(self, values, dtype=None):
        """A copy of host values on this device."""
        return self.xp.asarray(np.array(values, dtype))

    def get(self, array):
        """A NumPy copy of an array, or of a plain number."""
        return array.get() if hasattr(array, "__cuda_array_interface__") else np.array(array)

    def delay(self, stream):
        """Holds a real stream up for about 0.1 s, so that work on any other overtakes it."""
        if self.kind == "gpu":
            self.xp.RawKernel(_SPIN, "spin")((1,), (1,), (200_000_000,), stream=stream)

    @contextlib.contextmanager
    def never_waiting(self):
        """Fails if the code within copies to or from the host, or waits for the device."""
        if self.kind == "gpu":  # CUDA itself refuses these during a capture
            with self.captured() as graph:
                yield
            graph.replay()
        else:
            with activity() as counts:
                yield
            assert (counts["wait"], counts["upload"]) == (0, 0)

    @contextlib.contextmanager
    def captured(self):
        """Records the work within as a CUDA graph, without running it. Call `.replay()` after."""
        graph = Graph(self.xp.cuda.Stream(non_blocking=True))
        self.xp.cuda.Device().synchronize()
        with graph.stream:
            graph.stream.begin_capture()
            try:
                yield graph
            finally:
                graph.recorded = graph.stream.end_capture()


class Graph:
    def __init__(self, stream):
        self.stream = stream

    def replay(self):
        sys.modules["cupy"].cuda.Device().synchronize()
        self.recorded.launch(self.stream)
        self.stream.synchronize()


@contextlib.contextmanager
def activity():
    """Counts each "launch", "array" operation, "alloc", "upload" and "wait" under emulation."""
    start, counts = len(fake_cupy.history), Counter()
    yield counts
    counts.update(what for what, _ in fake_cupy.history[start:])


def launches():
    """The devices and streams that kernels have been launched on under emulation."""
    return {detail[1:] for what, detail in fake_cupy.history if what == "launch"}


@functools.cache
def no_gpu():
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError) as error:
        return f"no CUDA device: {error}"
    return None


def _finish_on_the_device():
    """A kernel's fault shows only at a later wait, and then spoils the process for good."""
    try:
        sys.modules["cupy"].cuda.Device().synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            traceback.print_exc(file=sys.__stderr__)
            os._exit(1)  # xdist fails this test, and starts another worker for the rest
        raise


@pytest.fixture(autouse=True)
def _cuda_as_marked(request):
    if request.node.get_closest_marker("gpu"):
        if no_gpu():
            pytest.skip(no_gpu())
        request.addfinalizer(_finish_on_the_device)
    if request.node.get_closest_marker("emulated"):
        if emulator.missing():
            pytest.skip(emulator.missing())
        monkeypatch = request.getfixturevalue("monkeypatch")
        # The real CuPy has lazy modules, which would finish importing against the stand-in.
        for name in [name for name in sys.modules if name.startswith(("cupy.", "cupyx"))]:
            monkeypatch.delitem(sys.modules, name)
        monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
        fake_cupy.history.clear()


# These hold no state. Their scope lets Hypothesis tests use them.
@pytest.fixture(scope="module", params=["cpu", *CUDA])
def device(request):
    return Place(request.param)


@pytest.fixture(scope="module", params=CUDA)
def cuda(request):
    return Place(request.param)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.nvrtc) for name in ARCHITECTURES])
def architecture(request):
    return request.param
