"""Prints traced formulas as CUDA, and builds and launches the sources in kernels/."""
