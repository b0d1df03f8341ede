"""Draws a loss curve with its fit and its marks."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastslope._control.events import Event
from fastslope.logs._compare import Comparison
from fastslope.logs._log import Log, as_log, missing_extra, printable
from fastslope.logs._report import Report
from fastslope.logs._wording import conclusion, headline

_MOST_POINTS = 4000
_LARGEST_DRAWN = 1e150  # beyond this, the arithmetic of axes overflows
_MARKS = {
    "drop": ("rate drop", "#009E73", "--"),
    "stop": ("stop", "#000000", "-"),
    "rollback": ("rollback", "#D55E00", "-."),
    "restart": ("restart", "#777777", ":"),
}
# What did not happen is drawn under the curve, never across it.
_REPLAYED = {
    "drop": ("a scheduler would drop the rate", "#009E73", "v"),
    "stop": ("a scheduler would stop", "#000000", "s"),
    "alarm": ("a detector would raise an alarm", "#D55E00", "D"),
}
_LITERAL = {"parse_math": False, "usetex": False}


def plot(
    source: Any,
    events: Iterable[Event] = (),
    *,
    file: str | os.PathLike[str] | None = None,
    ax: Any = None,
) -> Any:
    """Draws a `Comparison`, `Report`, `Log` or sequence of losses, and returns the axes.

    `events` are marked on a single run. `file` saves the picture, in the format that its suffix
    names. Without `file` or `ax` the picture is a pyplot figure, which a notebook shows.
    """
    events = list(events)
    if isinstance(source, Comparison):
        if events:
            raise ValueError("events belong to one run, but source is a comparison")
        ax = ax or _new_axes(managed=file is None)
        _draw_runs(ax, source)
    else:
        log = source.log if isinstance(source, Report) else as_log(source)
        for event in events:
            if not 1 <= event.step <= len(log.losses):
                raise ValueError(f"events has one at step {event.step:,}, which is past the losses")
        ax = ax or _new_axes(managed=file is None)
        _draw_run(ax, log, events, source if isinstance(source, Report) else None)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    if file is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            ax.figure.savefig(file, dpi=130)
    return ax


def _draw_run(ax: Any, log: Log, events: list[Event], judged: Report | None) -> None:
    (x,), counted = _positions([log])
    (y,), top = _scale(ax, [log.losses], x[0])
    curve, medians, block = _curves(x, y, log.restarts)
    style = {"color": "#9CC3E4" if block else "#0072B2", "marker": "." if len(y) < 60 else ""}
    ax.plot(*curve, linewidth=0.9 if block else 1.3, label="loss", **style)
    if block:
        ax.plot(*medians, color="#0072B2", label=f"median of {block:,}")
    is_finite = np.isfinite(log.losses)
    beyond = is_finite & (y > top)
    peak = log.losses[beyond].max(initial=0)
    _mark(ax, x[beyond], 0.98, f"up to {peak:.3g}", "#CC0000", "^")
    _mark(ax, x[~is_finite], 0.94, "NaN or inf", "#CC0000", "x")
    for kind, (label, color, dashes) in _MARKS.items():
        marks = log.restarts if kind == "restart" else _entries(events, kind)
        if marks:
            shared = {"transform": ax.get_xaxis_transform(), "linewidth": 1.2, "zorder": 1}
            ax.vlines(_thinned(x[[*marks]]), 0, 1, color, dashes, label=label, **shared)
    if judged:
        line = judged.trend.intercept + judged.trend.slope * log.steps[judged.fitted]
        low, high = ax.get_ylim()
        if len(line) and low <= line[len(line) // 2] <= high:  # else it would look like a mark
            shown = np.linspace(0, len(line) - 1, 200).astype(int)
            fit = x[judged.fitted[shown]], line[shown]
            ax.plot(*fit, "#E69F00", linewidth=2.5, label="fit", scaley=False)
        for kind, (label, color, marker) in _REPLAYED.items():
            marks = judged.alarms if kind == "alarm" else _entries(judged.events, kind)
            _mark(ax, x[[*marks]], 0.02, f"replay: {label}", color, marker, fillstyle="none")
        ax.set_title(headline(judged.as_dict()), loc="left", fontsize="medium", **_LITERAL)
    ax.set_xlabel(counted, **_LITERAL)
    ax.set_ylabel(_label(log.column), **_LITERAL)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.11), "ncols": 4}
    ax.legend(frameon=False, fontsize="small", **place)


def _draw_runs(ax: Any, comparison: Comparison) -> None:
    reports = comparison.reports
    logs = [report.log for report in reports.values()]
    xs, counted = _positions(logs)
    ys, _ = _scale(ax, [log.losses for log in logs], xs[0][0])
    lines = []
    for index, (report, x, y) in enumerate(zip(reports.values(), xs, ys, strict=True)):
        curve, medians, block = _curves(x, y, report.log.restarts)
        color, dashes = f"C{index % 10}", ("-", "--", ":")[index // 10 % 3]
        if block:
            ax.plot(*curve, color=color, linewidth=0.6, alpha=0.15, zorder=1)
        lines += ax.plot(*(medians if block else curve), color=color, linestyle=dashes)
        _mark(ax, x[~np.isfinite(y)], 0.94, "NaN or inf", color, "x")
        if np.isfinite(report.level):
            ax.errorbar(x[-1], report.level, report.level_stderr, color=color, fmt=".", capsize=3)
    ax.set_title(conclusion(comparison.as_dict()), loc="left", fontsize="medium", **_LITERAL)
    ax.set_xlabel(counted, **_LITERAL)
    ax.set_ylabel(_label(", ".join(dict.fromkeys(log.column for log in logs))), **_LITERAL)
    labels = [f"{_label(name)}: {report.verdict}" for name, report in reports.items()]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(lines) // 25}
    for text in ax.legend(lines, labels, frameon=False, fontsize="small", **place).get_texts():
        text.update(_LITERAL)


def _new_axes(managed: bool) -> Any:
    try:
        if managed:
            from matplotlib.pyplot import figure as new_figure
        else:
            from matplotlib.figure import Figure as new_figure
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error
    return new_figure(figsize=(10, 5), layout="constrained").add_subplot()


def _positions(logs: list[Log]) -> tuple[list[np.ndarray], str]:
    """The x of each entry, and its name. Steps that go back would fold runs over each other."""
    units = {"epoch" in (log.step_column or "").lower() for log in logs}
    if len(units) == 1 and all(log.step_column and not log.restarts for log in logs):
        return [log.steps for log in logs], _label(logs[0].step_column or "")
    counted = "step" if logs[0].format == "sequence" else "entry of the log"
    return [np.arange(1.0, len(log.losses) + 1) for log in logs], counted


def _scale(ax: Any, runs: list[np.ndarray], first_x: float) -> tuple[list[np.ndarray], float]:
    """Sets the y axis. Returns the losses as they are drawn, and the highest that it shows."""
    drawn = [losses.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN) for losses in runs]
    samples = []
    for y, losses in zip(drawn, runs, strict=True):
        y[np.isinf(losses)] = np.nan
        if len(finite := _finite(y, y)):
            samples.append(np.r_[finite[:: 1 + len(y) // 100_000], finite.min(), finite.max()])
    if not samples:
        return drawn, np.inf
    # A blow-up would squash the rest flat, so it runs off the top.
    usual = max(*(abs(y[0]) for y in samples), min(np.quantile(abs(y[:-2]), 0.75) for y in samples))
    shown = np.concatenate(samples)
    top = 3 * usual if shown.max() > 100 * usual > 0 else np.inf
    shown = shown[shown <= top]
    if shown.min() > 0 and shown.max() > 10 * np.median(shown):
        ax.set_yscale("log")
    if top < np.inf:
        ax.update_datalim([(first_x, shown.min()), (first_x, top)])
        ax.autoscale_view(scalex=False)
        ax.set_autoscaley_on(False)
    return [np.minimum(y, 10 * top, out=y) for y in drawn], top


def _finite(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    return values[~np.isnan(y)] if np.isnan(y).any() else values


def _curves(
    x: np.ndarray, y: np.ndarray, restarts: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray, int]:
    """The points to draw, their medians, and how many each median stands for, or 0."""
    curves, medians = [np.empty((2, 0))], [np.empty((2, 0))]
    pause = np.full((2, 1), np.nan)
    stride = -(-len(y) // (_MOST_POINTS // 2)) if len(y) > _MOST_POINTS else 1
    block = len(y) // 100
    for all_x, all_y in zip(np.split(x, restarts), np.split(y, restarts), strict=True):
        run_x, run_y = _finite(all_x, all_y), _finite(all_y, all_y)
        shown = _extremes(run_y, stride)
        curves += [np.stack([run_x[shown], run_y[shown]]), pause]
        if block >= 5 and len(run_y) >= block:
            xs, ys = (it[len(it) % block :].reshape(-1, block) for it in (run_x, run_y))
            medians += [np.stack([xs.mean(axis=1), [*map(np.median, ys)]]), pause]
    return np.hstack(curves), np.hstack(medians), block * (len(medians) > 1)


def _entries(events: Iterable[Event], kind: str) -> tuple[int, ...]:
    return tuple(event.step - 1 for event in events if event.kind == kind)


def _mark(
    ax: Any, x: np.ndarray, height: float, label: str, color: str, marker: str, **style: Any
) -> None:
    """Symbols in a row, at a share of the picture's height."""
    if len(x):
        x, transform = _thinned(x), ax.get_xaxis_transform()
        heights = np.full(len(x), height)
        ax.plot(x, heights, marker, color=color, label=label, transform=transform, **style)


def _extremes(values: np.ndarray, stride: int) -> np.ndarray:
    """The indices of the least and greatest of every `stride` values, so that no spike is lost."""
    whole = len(values) - len(values) % stride
    blocks, starts = values[:whole].reshape(-1, stride), np.arange(0, whole, stride)
    rest = np.arange(whole, len(values))
    return np.unique(np.r_[starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1), rest])


def _thinned(places: np.ndarray) -> np.ndarray:
    """One of each group of marks that would fall on the same pixels."""
    cells = np.floor((places - places[0]) / (np.ptp(places) or 1) * 1000)
    return places[np.unique(cells, return_index=True)[1]]


def _label(text: str) -> str:
    return printable(text if len(text) <= 60 else f"{text[:28]}...{text[-28:]}")
