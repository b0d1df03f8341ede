"""The options of the plateau test: their names, defaults and limits."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from fastslope._core import checks
from fastslope._core.inputs import MAX_WINDOW


def _option(default: Any, check: Callable[..., Any], *limits: Any) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, "limits": limits})


@dataclasses.dataclass(frozen=True)
class PlateauOptions:
    """Checked when made. `PlateauScheduler` says what each means."""

    patience: int = _option(2000, checks.integer, 3, MAX_WINDOW)
    factor: float = _option(0.1, checks.real, 0, 1, "()")
    min_lr: float | None = _option(None, checks.real, 0)
    probability: float = _option(0.51, checks.real, 0.5, 1, "()")
    quantile_discard: float = _option(0.10, checks.real, 0, 1, "[)")
    min_improvement: float = _option(0.0, checks.real, 0)
    warmup: int = _option(0, checks.integer)
    mode: str = _option("min", checks.choice, ("min", "max"))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given = getattr(self, field.name)
            if given is not None or field.default is not None:
                checked = field.metadata["check"](field.name, given, *field.metadata["limits"])
                object.__setattr__(self, field.name, checked)

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        """From a state, or a function's `locals()`, which may hold other things too."""
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)
