"""Where arrays live. The layers above a `Device` never ask which kind they have."""

import functools
import importlib
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

Array = Any  # a NumPy or CuPy array


class Device:
    """The CPU. `fastslope._cuda.device` overrides each member for a GPU."""

    name = "cpu"
    package = "fastslope._cpu"
    xp: Any = np

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return device_named, (self.name,)

    def backend(self, subject: str) -> Any:
        """This device's module for a subject; both packages have modules of the same names."""
        return _backend(self.package, subject)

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

    def supersede(self, old: Any, new: Any) -> Any:
        """The store to use in place of `old`, if there is one, with the contents of `new`."""
        return new


_NOTHING_TO_DO = nullcontext()
CPU = Device()


@functools.cache
def _backend(package: str, subject: str) -> Any:
    return importlib.import_module(f"{package}.{subject}")


def device_named(name: str) -> Device:
    """The device that a `device=` argument names."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    if match[0] == "cpu":
        return CPU
    return _backend("fastslope._cuda", "device").cuda_device(int(match[1]) if match[1] else None)
