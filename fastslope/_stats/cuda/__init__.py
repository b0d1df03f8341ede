"""Launches the statistics' CUDA kernels."""
