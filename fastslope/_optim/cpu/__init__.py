"""Optimizers in functions that Numba compiles."""
