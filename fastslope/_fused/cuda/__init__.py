"""Prints plans as CUDA, and launches them."""
