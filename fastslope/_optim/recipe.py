"""From an optimizer's rule and options to plans, each traced only once."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fastslope._compile.trace import Symbol
from fastslope._fused.layout import working
from fastslope._fused.operands import ARGUMENT, Cell, Element
from fastslope._fused.plan import Plan
from fastslope._optim import pipeline
from fastslope._optim.averages.base import Average
from fastslope._optim.groups import Group
from fastslope._optim.signature import Rule

# A kind of call is a sum of these.
ZERO_GRAD, SCALE_ON_DEVICE = 1, 2


class Use(NamedTuple):
    """What decides an array's code, besides its group and its dtypes."""

    kind: int
    measures: bool  # whether any group needs the gradient's norm
    optional: bool  # whether its gradient may be None
    sparse: bool
    replicated: bool  # whether other ranks may add the same squares to the norm
    count_dtype: str


def scaled(dtype: str, scale: Symbol, *inputs: Element) -> Any:
    return inputs[0] * scale


class Recipe:
    """`gradient` combines the `inputs` of a step."""

    def __init__(
        self,
        rule: Rule,
        average: Average | None,
        inputs: tuple[str, ...] = ("grad",),
        gradient: Callable[..., Any] = scaled,
    ) -> None:
        self.rule, self.average, self.inputs, self._gradient = rule, average, inputs, gradient
        self._moments: dict[Any, list[str]] = {}
        self._plans: dict[Any, list[Plan]] = {}

    def form(self, group: Group) -> tuple[Any, ...]:
        """Equal for two groups if they run the same code."""
        return self.rule.form(group.options), group.decoupled, group.state_dtype, group.maximize

    def moments(self, options: Mapping[str, Any]) -> list[str]:
        """Those that are in use. It raises if the rule refuses the options."""
        if (form := self.rule.form(options)) not in self._moments:
            self._moments[form] = self.rule.moments_in_use(options)
        return self._moments[form]

    def plans(
        self, group: Group, use: Use, *dtypes: str, make: Callable[..., Any] = pipeline.plans
    ) -> list[Plan]:
        """`dtypes` are those of the weights, then those of the inputs."""
        if (key := (self.form(group), use, dtypes, make)) not in self._plans:
            self._plans[key] = make(self._step(group, use, *dtypes))
        return self._plans[key]

    def _step(self, group: Group, use: Use, dtype: str, *input_dtypes: str) -> pipeline.Step:
        inputs, average = list(map(Element, self.inputs, input_dtypes)), self.average
        scale = Cell("device_scale", 0) if use.kind & SCALE_ON_DEVICE else ARGUMENT
        return pipeline.Step(
            dtype,
            functools.partial(self.rule.apply, group.options, group.state_dtype or working(dtype)),
            inputs,
            self._gradient(dtype, -scale if group.maximize else scale, *inputs),
            self.rule.symbols(group.options),
            group.decoupled,
            updates=Cell("updates", 0, use.count_dtype),
            measures=use.measures,
            portion=Cell("portion", 0) if use.replicated else None,
            optional=use.optional,
            sparse=use.sparse,
            zero_grad=bool(use.kind & ZERO_GRAD) and not use.sparse,
            averaging=None if average is None else functools.partial(average._averaging, dtype),
        )
