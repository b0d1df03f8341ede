"""The CPU back end: Numba kernels and the code that launches them."""
