"""A report in plain words."""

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
    rows["steps without decrease"] = f"{facts['steps_without_decrease']:,} entries of the log"
    actions = [f"{event['kind']} {at(event['step'])}" for event in facts["scheduler"]]
    rows["scheduler"] = f"{_some(actions) or 'no drop'} (patience {facts['window']:,} entries)"
    alarms = [f"alarm {at(alarm['step'])}" for alarm in facts["detector"]]
    rows["detector"] = _some(alarms) or "no alarm"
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
