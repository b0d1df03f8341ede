"""Draws a loss curve with its fit and its marks."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from fastslope._control.events import Event
from fastslope.logs._log import Log, as_log, missing_extra, printable
from fastslope.logs._report import Report
from fastslope.logs._wording import headline

_MOST_POINTS = 4000
_LARGEST_DRAWN = 1e150  # beyond this, the arithmetic of axes overflows
_MARKS = {
    "drop": ("rate drop", "#009E73", "--"),
    "stop": ("stop", "#000000", "-"),
    "rollback": ("rollback", "#D55E00", "-."),
    "alarm": ("divergence alarm", "#D55E00", "-."),
    "restart": ("restart", "#777777", ":"),
}


def plot(
    source: Any,
    events: Iterable[Event] = (),
    *,
    file: str | os.PathLike[str] | None = None,
    ax: Any = None,
) -> Any:
    """Draws a `Report`, a `Log` or a sequence of losses, marks `events`, and returns the axes.

    `file` saves the picture, in the format that its suffix names. Without `file` or `ax` the
    picture is a pyplot figure, which a notebook shows.
    """
    judged = source if isinstance(source, Report) else None
    log = judged.log if judged else as_log(source)
    marks: dict[str, list[int]] = {kind: [] for kind in _MARKS}
    for event in (*events, *(judged.events if judged else ())):
        if not 1 <= event.step <= len(log.losses):
            raise ValueError(f"events has one at step {event.step:,}, which is past the losses")
        marks[event.kind].append(event.step - 1)
    marks["restart"], marks["alarm"] = list(log.restarts), list(judged.alarms if judged else ())

    ax = ax or _new_axes(managed=file is None)
    # Steps that go back would fold the runs over each other.
    by_step = log.step_column is not None and not log.restarts
    x = log.steps if by_step else np.arange(1.0, len(log.losses) + 1)
    _draw_losses(ax, x, log)
    if judged and np.isfinite(judged.trend.slope):
        line = judged.trend.intercept + judged.trend.slope * log.steps[judged.fitted]
        low, high = ax.get_ylim()
        if low <= line[len(line) // 2] <= high:  # else it would cross the picture like a mark
            ax.plot(x[judged.fitted], line, "#E69F00", linewidth=2.5, label="fit", scaley=False)
    for kind, (label, color, style) in _MARKS.items():
        if marks[kind]:
            where = _thinned(x[marks[kind]])
            shared = {"transform": ax.get_xaxis_transform(), "linewidth": 1.2, "zorder": 1}
            ax.vlines(where, 0, 1, color=color, linestyle=style, label=label, **shared)

    counted = "step" if log.format == "sequence" else "entry of the log"
    literal = {"parse_math": False, "usetex": False}
    ax.set_xlabel(_label(log.step_column or "") if by_step else counted, **literal)
    ax.set_ylabel(_label(log.column), **literal)
    if judged:
        ax.set_title(headline(judged.as_dict()), loc="left", fontsize="medium", pad=26, **literal)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(axis="y", alpha=0.25)
    ax.legend(
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=9,
        frameon=False,
        fontsize="small",
        borderpad=0,
        columnspacing=1.2,
    )
    if file is not None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            ax.figure.savefig(file, dpi=130)
    return ax


def _new_axes(managed: bool) -> Any:
    try:
        if managed:
            from matplotlib.pyplot import figure as new_figure
        else:
            from matplotlib.figure import Figure as new_figure
    except ModuleNotFoundError as error:
        raise missing_extra(error) from error
    return new_figure(figsize=(10, 5), layout="constrained").add_subplot()


def _draw_losses(ax: Any, x: np.ndarray, log: Log) -> None:
    is_finite = np.isfinite(log.losses)
    y = np.clip(log.losses, -_LARGEST_DRAWN, _LARGEST_DRAWN)
    finite = y[is_finite]
    beyond = np.zeros(len(y), bool)
    if finite.size:
        # A blow-up would squash the rest of the curve flat, so it runs off the top.
        usual = max(abs(finite[0]), np.quantile(abs(finite), 0.75))
        if finite.max() > 100 * usual > 0:
            beyond = is_finite & (y > 3 * usual)
            y = np.minimum(y, 30 * usual)
        shown = y[is_finite & ~beyond]
        if shown.min() > 0 and shown.max() > 10 * np.median(shown):
            ax.set_yscale("log")
        if beyond.any():
            ax.update_datalim([(x[0], shown.min()), (x[0], 3 * usual)])
            ax.autoscale_view(scalex=False)
            ax.set_autoscaley_on(False)
    curves, medians = [np.empty((2, 0))], [np.empty((2, 0))]
    pause = np.full((2, 1), np.nan)
    stride = -(-len(y) // (_MOST_POINTS // 2)) if len(y) > _MOST_POINTS else 1
    block = len(y) // 100
    for run in np.split(np.arange(len(y)), log.restarts):
        run = run[is_finite[run]]
        shown = run[_extremes(y[run], stride)]
        curves += [np.stack([x[shown], y[shown]]), pause]
        if block >= 5 and len(run) >= block:
            rows = run[len(run) % block :].reshape(-1, block)
            medians += [np.stack([x[rows].mean(axis=1), np.median(y[rows], axis=1)]), pause]
    smoothed = len(medians) > 1
    style = {"color": "#9CC3E4" if smoothed else "#0072B2", "marker": "." if len(y) < 60 else ""}
    ax.plot(*np.hstack(curves), linewidth=0.9 if smoothed else 1.3, label="loss", **style)
    if smoothed:
        ax.plot(*np.hstack(medians), color="#0072B2", label=f"median of {block:,}")
    peak = log.losses[beyond].max(initial=0)
    for hidden, marker, label in (
        (beyond, "^", f"up to {peak:.3g}"),
        (~is_finite, "x", "NaN or inf"),
    ):
        if hidden.any():
            where = _thinned(x[hidden])
            top = {"transform": ax.get_xaxis_transform(), "color": "#CC0000", "label": label}
            ax.plot(where, np.full(len(where), 0.98 if marker == "^" else 0.94), marker, **top)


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
