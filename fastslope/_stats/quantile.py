"""Which element a quantile means."""

from fastslope._compile.jit import jitable


@jitable
def rank_position(count: float, quantile: float) -> float:
    """Rounded down, this is the quantile's index among `count` ascending values."""
    return (count - 1.0) * quantile + 0.5
