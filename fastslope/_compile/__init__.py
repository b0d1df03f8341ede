"""How Python becomes machine code: Numba's settings, intrinsics, and the tracer."""
