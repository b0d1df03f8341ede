"""What a `save=` callback returned, as plain data that a state file can hold, and back."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastslope._core.interop import is_tensor

_SEQUENCES = {"list": list, "tuple": tuple}


def to_plain(value: Any, pickling: bool = False) -> Any:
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
        return ["dict", [[to_plain(part, pickling) for part in pair] for pair in value.items()]]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [to_plain(item, pickling) for item in value]]
    if pickling:
        return ["object", value]
    if _is_named_tuple(value):
        return ["named tuple", [_signature(type(value)), to_plain(list(value))]]
    of = f" of {value.dtype}" if hasattr(value, "dtype") else ""
    raise TypeError(
        f"save() returned a {type(value).__name__}{of}, which a state cannot hold; return numbers, "
        "strings, or numeric NumPy, JAX or torch arrays, alone or in dicts, lists and tuples"
    )


def from_plain(plain: Any, example: Any = None) -> Any:
    """Named tuples get their classes from `example`, so that a file can name no code."""
    return _from_plain(plain, {_signature(kind): kind for kind in _named_tuples(example)})


def _from_plain(plain: Any, classes: Mapping[str, Any]) -> Any:
    if not isinstance(plain, list):
        return plain
    tag, content = plain
    if tag == "object":
        return content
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
        return {_from_plain(key, classes): _from_plain(item, classes) for key, item in content}
    if tag == "named tuple":
        if content[0] not in classes:
            raise ValueError(f"state holds a {content[0]}, but save() has returned none")
        return classes[content[0]]._make(_from_plain(content[1], classes))
    return _SEQUENCES[tag](_from_plain(item, classes) for item in content)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _signature(kind: Any) -> str:
    return f"{kind.__name__}({', '.join(kind._fields)})"


def _named_tuples(value: Any) -> Iterator[type]:
    if _is_named_tuple(value):
        yield type(value)
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _named_tuples(item)
