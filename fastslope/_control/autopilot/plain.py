"""What a `save=` callback returned, as plain data that a state file can hold, and back."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastslope._core.interop import is_tensor

_SEQUENCES = {"list": list, "tuple": tuple}


def to_plain(value: Any) -> Any:
    """Types that JSON would confuse become a pair of a tag and the content."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return ["array" if isinstance(value, np.ndarray) else "scalar", np.array(value)]
    if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16":
        return ["bfloat16 array", value.astype(np.float32)]
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
        return ["jax", to_plain(np.asarray(value))]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if is_tensor(value):
        if str(value.dtype) == "torch.bfloat16":  # which NumPy lacks
            return ["bfloat16", value.float().numpy(force=True)]
        return ["tensor", value.numpy(force=True).copy()]
    if isinstance(value, Mapping):
        return ["dict", [[to_plain(key), to_plain(item)] for key, item in value.items()]]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [to_plain(item) for item in value]]
    of = f" of {value.dtype}" if hasattr(value, "dtype") else ""
    raise TypeError(
        f"save() returned a {type(value).__name__}{of}, which a state cannot hold; return numbers, "
        "strings, or numeric NumPy, JAX or torch arrays, alone or in plain dicts, lists and tuples"
    )


def from_plain(plain: Any) -> Any:
    if not isinstance(plain, list):
        return plain
    tag, content = plain
    if tag == "array":
        return content.copy()
    if tag == "scalar":
        return content[()]
    if tag in ("tensor", "bfloat16"):
        import torch

        tensor = torch.from_numpy(content.copy())
        return tensor.bfloat16() if tag == "bfloat16" else tensor
    if tag == "bfloat16 array":
        import ml_dtypes

        return content.astype(ml_dtypes.bfloat16)
    if tag == "jax":
        import jax

        return jax.numpy.asarray(from_plain(content))
    if tag == "dict":
        return {from_plain(key): from_plain(item) for key, item in content}
    return _SEQUENCES[tag](map(from_plain, content))
