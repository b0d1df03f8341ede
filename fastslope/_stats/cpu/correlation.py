"""Revises a plain fit for correlated noise, in one more pass over its values."""

import numpy as np

from fastslope._compile.jit import jitable
from fastslope._stats.correlation import Scatter, block_count, inflation, student_probabilities
from fastslope._stats.cpu.summarise import is_kept
from fastslope._stats.line import residual


@jitable
def revise(
    ring: np.ndarray, xs: np.ndarray, oldest: int, ceiling: float, n: int, fit: np.ndarray
) -> None:
    """`fit` is a column of a table of fields. The values start at slot `oldest` of the ring."""
    slope, sigma, centre, level = fit[0], fit[2], fit[6], fit[7]
    blocks = int(block_count(float(n)))
    total = squares = explained = spread = jumps = last = 0.0
    step = taken = 0
    for block in range(1, blocks + 1):
        first, sum_r, sum_x = taken, 0.0, 0.0
        while taken * blocks < block * n and step < len(ring):
            slot = np.uintp(oldest + step - len(ring) * (oldest + step >= len(ring)))
            if is_kept(ring[slot], ceiling):
                dx = (xs[slot] if len(xs) else step) - centre
                r = residual(dx, np.float64(ring[slot]), level, slope) / sigma
                jumps += (r - last) * (r - last) if taken else 0.0
                sum_r, sum_x, spread = sum_r + r, sum_x + dx, spread + dx * dx
                last, taken = r, taken + 1
            step += 1
        total += sum_r
        squares += sum_r * sum_r / (taken - first)
        explained += sum_x * sum_x / (taken - first)
    scatter = Scatter(squares - total * total / n, explained / spread, jumps)
    fit[8] = inflation(float(n), sigma, scatter)
    fit[3] *= fit[8]
    fit[4], fit[5] = student_probabilities(slope, fit[3], float(n))
