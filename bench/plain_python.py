"""The monitor that a user would write: raw sums, no window, and no care for rounding."""

import math


class RawSums:
    def __init__(self):
        self.n = self.sy = self.sxy = self.syy = 0.0

    def push(self, y):
        self.sxy += self.n * y
        self.n += 1.0
        self.sy += y
        self.syy += y * y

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
