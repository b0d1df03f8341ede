"""Draws the method's illustration: faint slopes under unit noise, each with its probability.

python docs/examples/slope_probabilities.py [slopes.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

import fastslope as fs

steps, rng = np.arange(4000), np.random.default_rng(0)
figure = Figure(figsize=(9, 5.5), layout="constrained")
axes = figure.subplots(2, 2, sharex=True, sharey=True)
for ax, slope in zip(axes.flat, [0.001, -0.001, 0.00004, -0.00004], strict=True):
    y = slope * (steps - steps.mean()) + rng.normal(size=len(steps))
    trend = fs.fit(y)
    ax.plot(steps, y, ".", markersize=1.5, color="#56B4E9", rasterized=True)
    ax.plot(steps, trend.intercept + trend.slope * steps, color="#D55E00")
    title = f"true slope {slope:+.5f}, p_decreasing = {trend.p_decreasing:.4f}"
    ax.set_title(title, fontsize=10)
    print(title)
figure.supxlabel("step", fontsize=10)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "slopes.png", dpi=90)
