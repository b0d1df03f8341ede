"""A report in plain words."""

import math
from typing import Any

from fastslope.logs._log import printable, quoted

_LISTED = 5


def headline(facts: dict[str, Any]) -> str:
    since = " since the last restart" * bool(facts["restarts"])
    return f"{facts['verdict'].capitalize()}{since}: {facts['reason']}."


def progress_line(facts: dict[str, Any]) -> str:
    last = "none" if facts["last"] is None else f"{facts['last']:.6g}"
    return f"{_unit(facts)} {_step(facts['last_step'])}, loss {last}. {headline(facts)}"


def describe(facts: dict[str, Any]) -> str:
    """From `Report.as_dict()`."""
    unit = _unit(facts)

    def at(step: float) -> str:
        return f"at {unit} {_step(step)}"

    rows = {"series": f"{quoted(facts['column'])} ({facts['format']})"}
    rows["losses"] = f"{facts['n']:,}"
    if facts["n"]:
        rows["losses"] += f": first {facts['first']:.6g}, best {facts['best']:.6g}"
        rows["losses"] += f", last {facts['last']:.6g}"
    if facts["stderr"] is not None:
        rows["slope"] = f"{facts['slope']:+.3g} ± {facts['stderr']:.2g} per {unit}"
        rows["probability"] = f"{_percent(facts['p_decreasing'])} that the loss is falling"
    if facts["level"] is not None:
        rows["final level"] = _estimate(facts["level"], facts["level_stderr"])
    if hidden := facts["hidden_fall"]:
        share = f" ({100 * hidden / facts['level']:.2g}%)" if facts["level"] > hidden else ""
        rows["could be hiding"] = f"a fall of {hidden:.2g}{share} over {facts['fitted']:,} entries"
    rows["steps without decrease"] = f"{facts['steps_without_decrease']:,} entries of the log"
    actions = [f"{event['kind']} {at(event['step'])}" for event in facts["scheduler"]]
    rows["replayed scheduler"] = (
        f"{_some(actions) or 'no drop'} (patience {facts['window']:,} entries)"
    )
    alarms = [f"alarm {at(alarm['step'])}" for alarm in facts["detector"]]
    rows["replayed detector"] = _some(alarms) or "no alarm"
    if facts["restarts"]:
        rows["restarts"] = _some(
            [
                f"{unit} {_step(restart['from_step'])} to {_step(restart['to_step'])}"
                if facts["step_column"]
                else at(restart["entry"])
                for restart in facts["restarts"]
            ]
        )
    if facts["nonfinite"]:
        first = at(facts["first_nonfinite_step"])
        rows["NaN or infinite"] = f"{facts['nonfinite']:,}, the first {first}; left out of the fit"
    lines = [f"  {label:<23} {text}" for label, text in rows.items()]
    return "\n".join([headline(facts), "", *lines, *map(printable, facts["notes"])])


def conclusion(facts: dict[str, Any]) -> str:
    """From `Comparison.as_dict()`."""
    if facts["best"] is None:
        return "No run has a final level to compare."
    best = quoted(facts["best"])
    close = [quoted(run["name"]) for run in facts["runs"] if run["gap_is_real"] is False]
    if close:
        return f"{best} ends lowest, but is within the noise of {_some(close)}."
    if any(run["gap_is_real"] for run in facts["runs"]):
        return f"{best} ends lowest, by more than the noise."
    return f"Only {best} has a final level."


def tabulate(facts: dict[str, Any]) -> str:
    runs = facts["runs"]
    table = [["run", "verdict", "final level", "above the lowest", "ends at", "series"]]
    for run in runs:
        level = "" if run["level"] is None else _estimate(run["level"], run["level_stderr"])
        gap = "lowest" * (run["name"] == facts["best"])
        if run["gap"] is not None:
            gap = _estimate(run["gap"], run["gap_stderr"])
            gap += ", real" if run["gap_is_real"] else ", within noise"
        end = f"{_unit(run)} {_step(run['last_step'])}"
        table.append(
            [printable(run["name"]), run["verdict"], level, gap, end, quoted(run["column"])]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    notes = ["The errors are those of each curve's noise; another seed may differ by more."]
    if len({run["column"] for run in runs}) > 1:
        notes.append("The series have different names, and may not measure the same thing.")
    for run in runs:
        told = [note for note in run["notes"] if not note.startswith("Read ")]
        told += [headline(run)] * bool(run["level"] is None or run["restarts"])
        notes += [f"{run['name']}: {note}" for note in told]
    return "\n".join([conclusion(facts), "", *lines, "", *map(printable, notes)])


def _estimate(value: float, error: float) -> str:
    """With as many digits as two of the error's call for."""
    if not (value and error):
        return f"{value:.6g} ± {error:.2g}"
    digits = 2 + math.floor(math.log10(abs(value))) - math.floor(math.log10(error))
    return f"{value:#.{min(max(digits, 2), 9)}g} ± {error:#.2g}".replace(". ", " ").rstrip(".")


def _unit(facts: dict[str, Any]) -> str:
    if facts["step_column"] is None:
        return "entry"
    return "epoch" if "epoch" in facts["step_column"].lower() else "step"


def _step(step: float) -> str:
    return f"{step:,}" if isinstance(step, int) else f"{step:,.6g}"


def _percent(probability: float) -> str:
    if probability > 0.999:
        return "over 99.9%"
    return "under 0.1%" if probability < 0.001 else f"{probability:.1%}"


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more
