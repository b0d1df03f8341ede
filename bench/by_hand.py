"""The statistics as a user would write them for speed, with no care for rounding or gaps."""

import math

import numpy as np
import talib
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special


class RawSums:
    """Of a stream, with no window. Values may be arrays, if `p_of_each` reads them."""

    def __init__(self):
        self.n = self.sx = self.sxx = self.sy = self.sxy = self.syy = 0.0

    def push(self, y):
        self.sxy += self.n * y
        self.n += 1.0
        self.sy += y
        self.syy += y * y

    def extend(self, y):
        self.sxy += np.arange(self.n, self.n + len(y)) @ y
        self.n += len(y)
        self.sy += y.sum()
        self.syy += y @ y

    def p_decreasing(self):
        n = self.n
        if n < 3:
            return 0.5
        spread = n * (n * n - 1) / 12
        covariance = self.sxy - (n - 1) / 2 * self.sy
        slope = covariance / spread
        squares = self.syy - self.sy * self.sy / n - slope * covariance
        stderr = math.sqrt(max(squares, 1e-300) / (n - 2) / spread)
        return 0.5 * math.erfc(slope / stderr / math.sqrt(2))

    def p_of_each(self):
        n = self.n
        covariance = self.sxy - (n - 1) / 2 * self.sy
        return p_from(n, n * (n * n - 1) / 12, covariance, self.syy - self.sy * self.sy / n)

    def push_at(self, y, x):
        self.n += 1.0
        self.sx += x
        self.sxx += x * x
        self.sy += y
        self.sxy += x * y
        self.syy += y * y

    def p_at_positions(self):
        n = self.n
        if n < 3:
            return 0.5
        spread = self.sxx - self.sx * self.sx / n
        covariance = self.sxy - self.sx * self.sy / n
        slope = covariance / spread
        squares = self.syy - self.sy * self.sy / n - slope * covariance
        stderr = math.sqrt(max(squares, 1e-300) / (n - 2) / spread)
        return 0.5 * math.erfc(slope / stderr / math.sqrt(2))


def p_from(n, spread, covariance, squares):
    """`p_decreasing`, from the sums of squares and products about the means."""
    return special.ndtr(-covariance * ((n - 2) / (squares * spread - covariance**2)) ** 0.5)


def fit(y, x=None):
    n = y.shape[-1]
    x = np.arange((1 - n) / 2, n / 2) if x is None else x - x.sum() / n
    squares = np.vecdot(y, y) if y.flags.c_contiguous else np.einsum("...i,...i", y, y)
    return p_from(n, x @ x, y @ x, squares - y.sum(-1) ** 2 / n)


def trimmed_fit(y, quantile=0.9):
    rank = int((y.shape[-1] - 1) * quantile + 0.5)
    kept = y <= np.partition(y, rank)[..., rank, None]
    x = np.arange(y.shape[-1], dtype=np.float64)
    if y.ndim == 1:
        return fit(y[kept], x[kept])
    weight = kept.astype(np.float64)
    y = y * weight
    n, sx, sy = weight.sum(-1), weight @ x, y.sum(-1)
    squares = np.vecdot(y, y) - sy * sy / n
    return p_from(n, weight @ (x * x) - sx * sx / n, y @ x - sx * sy / n, squares)


def fit_of_blocks(y, blocks=8):
    """Student's test of the blocks' means, the plain fit, and how far neighbours differ."""
    jumps = y[..., 1:] - y[..., :-1]
    means = np.add.reduceat(y, np.arange(blocks) * (y.shape[-1] // blocks), axis=-1)
    x = np.arange((1 - blocks) / 2, blocks / 2)
    covariance, squares = means @ x, np.vecdot(means, means) - means.sum(-1) ** 2 / blocks
    t = covariance * ((blocks - 2) / (squares * (x @ x) - covariance**2)) ** 0.5
    return special.stdtr(blocks - 2, -t), fit(y), np.vecdot(jumps, jumps)


def rolling_fit(y, window):
    spread = window * (window * window - 1) / 12
    covariance = talib.LINEARREG_SLOPE(y, window) * spread
    return p_from(window, spread, covariance, talib.VAR(y, window) * window)


def rolling_fit_at(y, x, window):
    sx, sxx, sy, sxy, syy = (talib.SUM(each, window) for each in (x, x * x, y, x * y, y * y))
    return p_from(window, sxx - sx * sx / window, sxy - sx * sy / window, syy - sy * sy / window)


def rolling_trimmed_fit(y, window):
    return trimmed_fit(sliding_window_view(y, window, axis=-1))
