"""Where arrays live. The layers above a `Device` never ask which kind they have."""

import functools
import importlib
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

Array = Any  # a NumPy or CuPy array


class Device:
    """The CPU. `gpu.Gpu` overrides each member for a GPU."""

    name = "cpu"
    kind = "cpu"
    xp: Any = np

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return device_named, (self.name,)

    def backend(self, name: str) -> Any:
        """This device's side of a subject: "_stats.series" is `_stats.cpu.series` on the CPU."""
        return _backend(self.kind, name)

    def active(self, source: Any = None) -> AbstractContextManager[Any]:
        """Makes this device current, with the stream of the framework that `source` is from."""
        return _NOTHING_TO_DO

    def to_host(self, array: Array) -> np.ndarray:
        """The array in host memory, which is the array itself if it is there already."""
        return array

    def scalar_in_place(self, value: Any) -> Any:
        """A quick way for this back end to take a common kind of device scalar, or None."""
        return None

    def capturing(self) -> bool:
        """Whether work is being recorded in a CUDA graph, to be replayed without the host."""
        return False


_NOTHING_TO_DO = nullcontext()
CPU = Device()


@functools.cache
def _backend(kind: str, name: str) -> Any:
    subject, module = name.split(".")
    return importlib.import_module(f"fastslope.{subject}.{kind}.{module}")


def device_named(name: str) -> Device:
    """The device that a `device=` argument names."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    if match[0] == "cpu":
        return CPU
    from fastslope._core.gpu import cuda_device

    return cuda_device(int(match[1]) if match[1] else None)
