"""Series that are hard on a fit, and the functions that take one."""

import numpy as np
from hypothesis import strategies as st

import fastslope as fs


def _with(values, at, value):
    values[at] = value
    return values


# Each takes step numbers and unit noise.
HARD = {
    "noise": lambda t, noise: noise,
    "offset": lambda t, noise: 1e9 + noise,
    "huge offset": lambda t, noise: -1e13 + noise - 0.01 * t,
    "small": lambda t, noise: 1e-12 * (noise - 0.01 * t),
    "tiny": lambda t, noise: 1e-300 * (noise - 0.01 * t),
    "vast": lambda t, noise: 1e300 * (noise - 0.01 * t) / len(t),
    "1e17 leaves": lambda t, noise: _with(noise, len(t) // 3, 1e17),
    "1e30 inside": lambda t, noise: _with(noise, slice(5, None, 37), 1e30),
    "twelve decades": lambda t, noise: 10.0 ** (-12 * t / len(t)) * (1 + 0.01 * noise),
    "steep": lambda t, noise: -1e3 * (t - len(t) / 2) + 1e-6 * noise,
    "kinked": lambda t, noise: 1e3 * abs(t - len(t) / 2) + 1e-5 * noise,
    "line": lambda t, noise: 7.0 - 3 * t,
    "constant": lambda t, noise: 0.1 + 0 * t,
    "tied": lambda t, noise: np.round(noise),
    "a tenth tied": lambda t, noise: np.where(noise > 1.28, 50.0, np.round(noise, 2)),
    "two levels": lambda t, noise: (t % 10 == 0) * 1.0,
    "gaps": lambda t, noise: np.where(
        abs(noise) > 1.5, noise * np.inf, _with(noise, t % 9 == 0, np.nan)
    ),
    "long gap": lambda t, noise: _with(noise - 0.1 * t, slice(len(t) // 4, len(t) // 2), np.nan),
}


def hard(name, size, seed=0):
    noise = np.random.default_rng(seed).normal(size=size)
    return HARD[name](np.arange(size, dtype=float), noise)


hostile = st.one_of(
    st.sampled_from([np.nan, np.inf, -np.inf, 1e300, -1e300, 1e-300, 5e-324, 0.0, 1.0, 1e17]),
    st.integers(-2, 2).map(float),
    st.floats(-1e3, 1e3),
)

FUNCTIONS = {
    "fit": lambda y, **axis: fs.fit(y, quantile_discard=0.1, **axis).stderr,
    "rolling_fit": lambda y, **axis: fs.rolling_fit(y, 9, **axis).sigma,
    "trimmed": lambda y, **axis: fs.rolling_fit(y, 9, quantile_discard=0.2, **axis).sigma,
    "rolling_slope": lambda y, **axis: fs.rolling_slope(y, 9, **axis),
    "rolling_quantile": lambda y, **axis: fs.rolling_quantile(y, 9, 0.3, **axis),
    "count": fs.count_steps_without_decrease,
    "robust": fs.count_steps_without_decrease_robust,
    "increase": fs.count_steps_without_increase,
    "probability": fs.probability_that_sequence_is_increasing,
}
