"""Streaming trend tests that schedule, roll back and stop training, with fused update kernels."""

from fastslope.state import load, save

__all__ = [
    "load",
    "save",
]
