"""How often a report is wrong about smoothed noise, and right about a fall. It takes minutes.

python -m bench.verdicts
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastslope.logs import Comparison, report
from tests import smoothing

SERIES = {20: 300, 50: 300, 100: 300, 300: 300, 1000: 200, 10_000: 100, 100_000: 20}
SMOOTHERS: list[tuple[Any, float, dict[str, int]]] = [
    *[(smoothing.from_first, weight, {}) for weight in (0, 0.9, 0.98, 0.99, 0.999)],
    (smoothing.from_first, 0.99, {"every": 10}),
    (smoothing.from_first, 0.99, {"digits": 3}),
    (smoothing.from_first, 0.99, {"lead": 600}),
    (smoothing.from_zero, 0.99, {}),
    (smoothing.debiased, 0.98, {}),
    (smoothing.moving_mean, 20, {}),
    (smoothing.moving_median, 20, {}),
    *[(smoothing.cumulative, epochs, {}) for epochs in (1, 3, 10)],
]
FALLS = {
    "line": lambda t: 3 - t,
    "exponential": lambda t: 1 + 3 * np.exp(-2 * t),
    "power": lambda t: 1 + (t + 0.02) ** -0.5,
}

rng = np.random.default_rng(0)
NOISES: dict[str, Callable[[int], np.ndarray]] = {
    "normal": lambda size: rng.normal(2, 0.1, size),
    "Student's t, 3 degrees": lambda size: 2 + 0.1 * rng.standard_t(3, size),
}


def false_alarms() -> None:
    for name, raw in NOISES.items():
        print(f"\n{name}: % called a trend / % of pairs called different, at lengths", *SERIES)
        for smoother, setting, options in SMOOTHERS:
            print(f"{smoother.__name__} {setting} {options or ''}".ljust(32), end="")
            for size, count in SERIES.items():
                runs = [
                    report(smoothing.logged(smoother, setting, raw, size, **options))
                    for _ in range(count)
                ]
                trends = [run.verdict in ("improving", "rising", "diverged") for run in runs]
                gaps = [
                    any(run["gap_is_real"] for run in Comparison(pair).as_dict()["runs"])
                    for pair in ({"a": runs[i - 1], "b": runs[i]} for i in range(count))
                ]
                print(f"{100 * np.mean(trends):6.1f} /{100 * np.mean(gaps):4.1f}", end="")
            print(flush=True)


def power() -> None:
    sizes = list(SERIES)[:5]
    print("\n% called improving, under normal noise of 0.1, at lengths", *sizes)
    for name, fall in FALLS.items():
        for smoother, setting, _ in (SMOOTHERS[i] for i in (0, 1, 2, 10, 12)):
            print(f"{name}, {smoother.__name__} {setting}".ljust(32), end="")
            for size in sizes:
                curves = rng.normal(fall(np.linspace(0, 1, size)), 0.1, (100, size))
                found = sum(report(smoother(y, setting)).verdict == "improving" for y in curves)
                print(f"{found:6}", end="")
            print(flush=True)


if __name__ == "__main__":
    false_alarms()
    power()
