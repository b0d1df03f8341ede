"""Revises a plain fit for correlated noise, in one more pass over its values."""

import numpy as np

from fastslope._compile.jit import inlined, jitable
from fastslope._stats.correlation import Scatter, block_count, inflation, student_probabilities
from fastslope._stats.cpu.summarise import accumulate, is_kept
from fastslope._stats.line import residual


@jitable
def revise(
    ring: np.ndarray, xs: np.ndarray, oldest: int, ceiling: float, n: int, fit: np.ndarray
) -> None:
    """`fit` is a column of a table of fields. The values start at slot `oldest` of the ring."""
    slope, sigma = fit[0], fit[2]
    line = (slope, sigma, fit[6], fit[7])
    blocks = int(block_count(float(n)))
    total = squares = explained = spread = jumps = last = 0.0
    step = taken = 0
    for block in range(1, blocks + 1):
        first, sum_r, sum_x = taken, 0.0, 0.0
        end = (block * n + blocks - 1) // blocks
        while taken < end and step < len(ring):
            slot = oldest + step - len(ring) * (oldest + step >= len(ring))
            if is_kept(ring[np.uintp(slot)], ceiling):
                dx, r = _deviations(ring, xs, slot, float(step - slot), line)
                jumps += (r - last) * (r - last) if taken else 0.0
                sum_r, sum_x, spread = sum_r + r, sum_x + dx, spread + dx * dx
                last, taken = r, taken + 1
            # Where all are kept, the values that follow need no test, and are summed in vectors.
            more = min(end - taken, n - 1 - slot) if n == len(ring) else 0
            if more > 0:
                run, at = ring[slot:], xs[slot:]
                for i in range(more):
                    dx, r = _deviations(run, at, i + 1, float(step), line)
                    jump = r - _deviations(run, at, i, float(step), line)[1]
                    jumps, spread = accumulate(jumps, jump * jump), accumulate(spread, dx * dx)
                    sum_r, sum_x = accumulate(sum_r, r), accumulate(sum_x, dx)
                last = _deviations(run, at, more, float(step), line)[1]
                taken, step = taken + more, step + more
            step += 1
        total += sum_r
        squares += sum_r * sum_r / (taken - first)
        explained += sum_x * sum_x / (taken - first)
    scatter = Scatter(squares - total * total / n, explained / spread, jumps)
    fit[8] = inflation(float(n), sigma, scatter)
    fit[3] *= fit[8]
    fit[4], fit[5] = student_probabilities(slope, fit[3], float(n))


@inlined
def _deviations(
    values: np.ndarray, xs: np.ndarray, i: int, first_x: float, line: tuple[float, ...]
) -> tuple[float, float]:
    """Of x from its mean, and of the value from the line, in units of sigma."""
    slope, sigma, centre, level = line
    dx = (xs[np.uintp(i)] if len(xs) else first_x + i) - centre
    return dx, residual(dx, np.float64(values[np.uintp(i)]), level, slope) / sigma
