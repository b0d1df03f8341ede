"""Optimizers and averages of format 1, which had no groups, and one decay for a whole run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_BLOCK = 64


def optimizer(state: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**state, "groups": None}


def average(state: Mapping[str, Any]) -> Mapping[str, Any]:
    arrays = state["arrays"]
    if arrays is not None and "recent" in arrays:
        arrays = {
            **arrays,
            "masses": _masses(state["options"], arrays["updates"], arrays["dtypes"]),
        }
    return {**state, "arrays": arrays, "gives_tensors": False}


def upgraded_snapshot(
    parts: Mapping[str, Any], options: Mapping[str, Any], dtypes: Sequence[str]
) -> Mapping[str, Any]:
    """A snapshot has no format of its own, nor the `options` of its optimizer's average."""
    if "average's recent" not in parts or "average's masses" in parts:
        return parts
    return {**parts, "average's masses": _masses(options, parts["average's updates"], dtypes)}


def upgraded_torch_optimizer(groups: Sequence[Any], states: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A parameter that had had no gradient yet had zeros for state, which stood for none."""
    if not all("state_dtype" in group and "maximize" not in group for group in groups):
        return states
    return {key: state for key, state in states.items() if state.get("step", 1) != 0}


def _masses(options: Mapping[str, Any], updates: np.ndarray, dtypes: Sequence[str]) -> np.ndarray:
    """For each array, the summed weights of all snapshots, and of those in the latest block."""
    start = options.get("start", options.get("warmup", 0))
    count = np.maximum(updates[:, 0] - start, 0) // options.get("every", 1)
    in_block = np.where(np.array(dtypes) == "float64", count, (count - 1) % _BLOCK + (count > 0))
    counts, decay = np.stack([count, np.minimum(in_block, count)], axis=1), options.get("decay")
    if decay in (None, 1):
        return counts.astype(np.float64)
    masses = 1.0 - decay**counts
    if "bias_correction" not in options:  # an SWA's newest snapshot weighs 1
        return masses / (1 - decay)
    holds_first = (counts == count[:, None]) & (counts > 0)
    return masses if options["bias_correction"] else np.where(holds_first, 1.0, masses)
