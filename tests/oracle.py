"""Slow, obvious statistics in exact rational arithmetic, which every back end must match."""

import math
from dataclasses import astuple, replace
from fractions import Fraction
from statistics import NormalDist

import mpmath
import numpy as np
from scipy import stats

import fastslope as fs


def quantile(values, q):
    finite = sorted(float(value) for value in values if math.isfinite(value))
    return finite[math.floor((len(finite) - 1) * q + 0.5)] if finite else math.nan


def root(value):
    return float(mpmath.sqrt(mpmath.mpf(value.numerator) / value.denominator))


def centred(n, sx, sxx, sy, sxy, syy):
    """The slope, the intercept, the spread of x and the squared residuals."""
    spread, covariance = sxx - Fraction(sx * sx, n), sxy - Fraction(sx * sy, n)
    slope = covariance / spread
    return slope, (sy - slope * sx) / n, spread, syy - Fraction(sy * sy, n) - slope * covariance


def from_sums(n, *sums, nonfinite=0):
    if n < 2 or n * sums[1] == sums[0] ** 2:  # no spread of x
        return fs.Trend(n, nonfinite, math.nan, math.nan, math.nan, math.nan, 0.5, 0.5)
    slope, intercept, spread, squares = centred(n, *sums)
    sigma = stderr = math.nan
    score = 0.0
    if n > 2:
        sigma, stderr = root(squares / (n - 2)), root(squares / (n - 2) / spread)
        if slope:
            score = root(slope**2 * spread * (n - 2) / squares) if squares else math.inf
    score *= 1 if slope > 0 else -1
    tails = (math.erfc(sign * score / math.sqrt(2)) / 2 for sign in (1, -1))
    return fs.Trend(n, nonfinite, float(slope), float(intercept), sigma, stderr, *tails)


def terms(x, y):
    x, y = Fraction(x), Fraction(float(y))
    return 1, x, x * x, y, x * y, y * y


def fit(values, discard=0.0, x=None):
    kept = [terms(*point) for point in kept_points(values, discard, x)]
    nonfinite = sum(not math.isfinite(value) for value in values)
    return from_sums(*map(sum, zip([0] * 6, *kept, strict=True)), nonfinite=nonfinite)


def kept_points(values, discard=0.0, x=None):
    cutoff = quantile(values, 1 - discard)
    points = zip(range(len(values)) if x is None else map(float, x), values, strict=True)
    return [(x, y) for x, y in points if -math.inf < float(y) <= cutoff]


def prediction(values, at, discard=0.0, x=None):
    """The line's value at a position, and that value's standard error."""
    sums = list(map(sum, zip(*(terms(*p) for p in kept_points(values, discard, x)), strict=True)))
    (n, sx, *_), (slope, intercept, spread, squares) = sums, centred(*sums)
    variance = squares / (n - 2) * (Fraction(1, n) + (Fraction(at) - sx / n) ** 2 / spread)
    return float(intercept + slope * Fraction(at)), root(variance)


def correlated_fit(values, discard=0.0, x=None):
    """The formula of docs/method.md, on exact residuals."""
    plain, points = fit(values, discard, x), [terms(*p) for p in kept_points(values, discard, x)]
    n = plain.n
    if n < 4 or not plain.sigma > 0:
        return (
            plain if n > 3 else replace(plain, stderr=math.nan, p_decreasing=0.5, p_increasing=0.5)
        )
    sums = list(map(sum, zip(*points, strict=True)))
    slope, intercept, spread, squares = centred(*sums)
    r = np.array([y - intercept - slope * x for _, x, _, y, _, _ in points])
    dx = np.array([point[1] - sums[1] / n for point in points])
    count = min(n // 2 * 2, 8)
    blocks = [np.arange(n) * count // n == block for block in range(count)]
    between, explained = (sum(v[b].sum() ** 2 / int(b.sum()) for b in blocks) for v in (r, dx))
    ratio = max(float(between / (count - 1 - explained / spread) / squares * (n - 2)), 0.25)
    jumps = float((np.diff(r) ** 2).sum() / squares)
    memory = 4 / jumps - 1
    of_blocks = ratio * (1 + 8 * np.clip((memory - 1) / n, 0, 0.25))
    of_a_walk = n * (n - 2) * jumps / 10 * min(7 * memory / n, 1) ** 4
    stderr = plain.stderr * math.sqrt(max(of_blocks, of_a_walk))
    tails = (stats.t.sf(sign * plain.slope / stderr, count - 2) for sign in (1, -1))
    return fs.Trend(*astuple(plain)[:5], stderr, *tails)


def count(values, probability=0.51, discard=None):
    cutoff = quantile(values, 1 - (discard or 0))
    z2 = Fraction(NormalDist().inv_cdf(probability)) ** 2
    sums, best = [0] * 6, 0
    for length, value in enumerate(reversed(values), 1):
        if not math.isfinite(value) and best == length - 1 and not sums[0]:
            best = length
        if -math.inf < float(value) <= cutoff:
            x = -length if discard is None else -sums[0]
            sums = [a + b for a, b in zip(sums, terms(x, value), strict=True)]
        if sums[0] >= 3:
            slope, _, spread, squares = centred(*sums)
            if not (slope < 0 and slope**2 * spread * (sums[0] - 2) >= z2 * squares):
                best = length
    return best


def on_host(trend, device, index=()):
    """One series' trend, or one window's, as Python numbers."""
    names = fs.Trend.__dataclass_fields__
    return fs.Trend(*(device.get(getattr(trend, name))[index].item() for name in names))


def assert_slope(slope, exact):
    if math.isnan(exact.slope):
        assert math.isnan(slope)
    else:  # no float can be nearer than its own spacing
        allowed = 1e-6 * np.nan_to_num(exact.stderr) + 4 * math.ulp(exact.slope) + 1e-320
        assert abs(slope - exact.slope) <= allowed, (slope, exact)


def assert_trend(trend, exact, reach=0):
    """The promised accuracy: 1e-6 standard errors in the slope, and 1e-6 of the standard error.

    `reach` is how far the positions are from x = 0, if they are given.
    """
    assert (trend.n, trend.nonfinite) == (exact.n, exact.nonfinite), (trend, exact)
    assert np.array_equal(np.isnan(astuple(trend)), np.isnan(astuple(exact))), (trend, exact)
    assert_slope(trend.slope, exact)
    if math.isnan(exact.stderr):
        assert trend.p_decreasing == trend.p_increasing == 0.5
        return
    floor = 1e-20 * abs(exact.slope) * exact.n**1.5 + 1e-318  # below this, a line is perfect
    assert abs(trend.sigma - exact.sigma) <= 1e-6 * exact.sigma + floor, (trend, exact)
    assert abs(trend.stderr - exact.stderr) <= 1e-6 * exact.stderr + floor, (trend, exact)
    scale = (
        abs(exact.intercept) + abs(exact.slope) * max(exact.n, reach) + 1e8 * exact.stderr * reach
    )
    assert abs(trend.intercept - exact.intercept) <= 1e-6 * exact.sigma + 1e-14 * scale + 1e-315
    if not 0 < abs(exact.slope) + abs(exact.intercept) + exact.sigma < 1e-312:  # few digits
        assert abs(trend.p_decreasing - exact.p_decreasing) <= 1e-6, (trend, exact)
        assert abs(trend.p_increasing - exact.p_increasing) <= 1e-6, (trend, exact)


def assert_correlated(trend, exact):
    assert (trend.n, trend.nonfinite) == (exact.n, exact.nonfinite), (trend, exact)
    assert_slope(trend.slope, exact)
    np.testing.assert_allclose(trend.stderr, exact.stderr, rtol=1e-3)
    np.testing.assert_allclose(astuple(trend)[6:], astuple(exact)[6:], rtol=0.01)


def assert_counts(device, y, probability=0.51):
    given = device.put(y, float)
    found = (
        fs.count_steps_without_decrease(given, probability),
        fs.count_steps_without_decrease_robust(given, probability),
        fs.count_steps_without_increase(given, probability),
    )
    assert [device.get(each) for each in found] == [
        count(y, probability),
        count(y, probability, 0.1),
        count([-value for value in y], probability),
    ]
