"""The statistics' Numba kernels, and the code that launches them."""
