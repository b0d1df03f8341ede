"""Options that differ from array to array."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fastslope._core import checks
from fastslope._optim.signature import Rule

Patterns = dict[str, dict[str, Any]]

_FOR_ALL_ARRAYS = ("lr", "clip_norm", "skip_nonfinite", "average", "state_dtype", "all_reduce")


class Group(NamedTuple):
    """How some arrays are updated. `options` are all that the rule has."""

    options: Mapping[str, Any]
    decoupled: bool
    state_dtype: str | None
    lr_scale: float = 1.0
    maximize: bool = False


def checked_patterns(rule: Rule, groups: Any) -> Patterns:
    """The argument `groups` as plain data."""
    if not isinstance(groups, Mapping):
        raise TypeError(f"groups must be a dict from patterns to options, got {groups!r}")
    return {pattern: _checked(rule, pattern, options) for pattern, options in groups.items()}


def _checked(rule: Rule, pattern: Any, options: Any) -> dict[str, Any]:
    if not (isinstance(pattern, str) and isinstance(options, Mapping)):
        raise TypeError(f"groups must map a string to a dict, got {pattern!r}: {options!r}")
    for name in options.keys() & _FOR_ALL_ARRAYS:
        hint = "; a group can have an lr_scale" * (name == "lr")
        raise ValueError(f"groups[{pattern!r}] sets {name}, which is one for all arrays{hint}")
    try:
        known = rule.checked({n: v for n, v in options.items() if n != "lr_scale"})
        known["lr_scale"] = checks.real("lr_scale", options.get("lr_scale", 1.0), 0.0)
    except (TypeError, ValueError) as error:
        raise type(error)(f"groups[{pattern!r}]: {error}") from None
    return {name: known[name] for name in options}


def matched(paths: Sequence[str], patterns: Patterns) -> list[tuple[str, ...]]:
    """For each path, the patterns that it matches."""
    matches = [tuple(p for p in patterns if fnmatchcase(path, p)) for path in paths]
    for pattern in patterns:
        if not any(pattern in match for match in matches):
            shown = ", ".join(map(repr, paths[:4])) + ", ..." * (len(paths) > 4)
            raise ValueError(f"groups has {pattern!r}, which matches none of the paths {shown}")
    return matches


def overridden(group: Group, patterns: Patterns, match: Sequence[str]) -> Group:
    """Where patterns set the same option, the last one counts."""
    own = {name: value for pattern in match for name, value in patterns[pattern].items()}
    return group._replace(lr_scale=own.pop("lr_scale", 1.0), options={**group.options, **own})
