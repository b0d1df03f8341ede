"""Prints plans as Numba loops, and launches them."""
