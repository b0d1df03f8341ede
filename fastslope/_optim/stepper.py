"""Steps some weights on one device. Their moments, counts and rates are its owner's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from fastslope._core.atomic import uninterrupted
from fastslope._fused.buffers import Counters, row_addresses
from fastslope._fused.layout import address_of, working
from fastslope._fused.rows import RowRunner, SparseRows
from fastslope._fused.runner import Runner
from fastslope._fused.table import Operands
from fastslope._fused.weights import Weights
from fastslope._optim import pipeline
from fastslope._optim.groups import Group
from fastslope._optim.recipe import ZERO_GRAD, Recipe, Use

_KEPT_SPARSE_RUNNERS = 8


class Stepper:
    """It lasts while the weights stay where they are, and each stays a member of its group.

    `members` has each array's group. The reports of the stepper that it replaces carry `over`.
    """

    def __init__(
        self,
        recipe: Recipe,
        weights: Weights,
        members: Sequence[int],
        groups: int,
        over: "Stepper | None",
        count_dtype: str = "float64",
    ) -> None:
        self.weights, self.members, self.device = weights, members, weights.layout.device
        self._recipe, self._count_dtype = recipe, count_dtype
        with self.device.active(weights.given[0]):
            self._settings = self.device.xp.zeros((groups, recipe.rule.setting_count))
            self.squares = self.device.xp.zeros(2)
            self.reports = Counters("reports", weights.layout, pipeline.REPORTS)
            if over is not None:
                self.reports.memory[...] = over.reports.memory.max(axis=0)
        # Nothing in here is ever dropped: a captured CUDA graph may still point at it.
        self._by_form: dict[Any, dict[Any, Any]] = {}

    def configure(self, groups: Sequence[Group], operands: Operands) -> None:
        """The `operands` of options that were in force before must be as they were then."""
        rule, xp = self._recipe.rule, self.device.xp
        with self.device.active(self.weights.given[0]):
            self._settings[...] = xp.asarray([rule.settings(g.options, g.lr_scale) for g in groups])
        # A decoupled decay of zero changes nothing, so such a group can share another's code.
        decay = {"weight_decay": max(group.options["weight_decay"] for group in groups)}
        self._groups = [
            g._replace(options={**g.options, **decay}) if g.decoupled else g for g in groups
        ]
        self.measures = any(map(needs_norm, groups))
        self.runners = self._by_form.setdefault(tuple(map(self._recipe.form, self._groups)), {})
        self.given = operands

    def report(self, index: int) -> float:
        return float(self.device.to_host(self.reports.memory)[:, index].max())

    def operands(self) -> Operands:
        settings = row_addresses(self._settings)
        return {
            "settings": [settings[member] for member in self.members],
            "squares": address_of(self.squares),
            "reports": self.reports.addresses,
            **self.given,
        }

    def check(self, given: tuple[Any, ...], kind: int) -> "Call | None":
        """Raises for unsuitable gradients, and changes nothing. None if the weights have moved."""
        sparse = {row: grad for row, grad in enumerate(given) if isinstance(grad, SparseRows)}
        if sparse and len(self._recipe.inputs) > 1:
            raise TypeError(f"{self._recipe.rule.owner} moves every row, so it takes no SparseRows")
        first = next((grad for grad in given if grad is not None), self.weights.given[0])
        given = tuple(None if row in sparse else grad for row, grad in enumerate(given))
        runner = self._runner(kind, tuple(sparse))
        if (checked := runner.like_the_last(given)) is None:
            if self.weights.moved():
                return None
            checked = runner.check(given)
        write = bool(kind & ZERO_GRAD)
        sparse_runners = {self._rows(kind, row): grad for row, grad in sparse.items()}
        parts = [(rows, rows.check(grad, write)) for rows, grad in sparse_runners.items()]
        source = first.values if isinstance(first, SparseRows) else first
        return Call(self, [*parts, (runner, checked)], source)

    def _runner(self, kind: int, sparse: tuple[int, ...]) -> Runner:
        """Which arrays have sparse gradients may change at every step, and no graph holds those."""
        kept: dict[Any, Runner] = self.runners.setdefault("sparse", {}) if sparse else self.runners
        if (key := (kind, sparse) if sparse else kind) not in kept:
            if sparse and len(kept) == _KEPT_SPARSE_RUNNERS:
                kept.popitem()
            kept[key] = self.new_runner(kind, set(sparse))
        return kept[key]

    def _use(self, kind: int, sparse: bool, optional: bool) -> Use:
        replicated = "portion" in self.given
        return Use(kind, self.measures, optional, sparse, replicated, self._count_dtype)

    def new_runner(self, kind: int, sparse: set[int]) -> Runner:
        layout, recipe, groups = self.weights.layout, self._recipe, self._groups
        optional = bool(sparse) or layout.structure.kind != "array"
        uses = [self._use(kind, is_sparse, optional) for is_sparse in (False, True)]
        pairs = enumerate(zip(self.members, layout.slots, strict=True))
        return Runner(
            layout,
            self.operands(),
            recipe.inputs,
            # Closing over `self` would make a cycle, and keep the weights alive until a collection.
            lambda variant, *dtypes: recipe.plans(groups[variant[0]], *variant[1:], *dtypes),
            write=bool(kind & ZERO_GRAD),
            weights=self.weights,
            variants=[(member, uses[row in sparse], slot.dtype) for row, (member, slot) in pairs],
            optional=optional,
            idle=sparse if recipe.average is None else (),
            totals=self.squares,
        )

    def _rows(self, kind: int, row: int) -> RowRunner:
        if (key := ("rows", kind, row)) not in self.runners:
            group, dtype = self._groups[self.members[row]], self.weights.layout.slots[row].dtype
            use, make = self._use(kind, True, False), pipeline.row_plans
            plans = self._recipe.plans(group, use, dtype, working(dtype), make=make)
            self.runners[key] = RowRunner(self.weights, row, self.operands(), plans, self.squares)
        return self.runners[key]


def needs_norm(group: Group) -> bool:
    return group.options["clip_norm"] is not None or group.options["skip_nonfinite"]


class Call:
    """A step that has passed all checks: each sparse gradient's part of it, and last the rest."""

    def __init__(self, stepper: Stepper, parts: list[tuple[Any, Any]], source: Any) -> None:
        self.device, self.squares, self.measures = stepper.device, stepper.squares, stepper.measures
        self._parts, self._source = parts, source

    def active(self) -> AbstractContextManager[Any]:
        return self.device.active(self._source)

    def measure(self, scale: float) -> None:
        with self.active():
            self._launches = [runner.bind(checked) for runner, checked in self._parts]
            # The dense part sets the sums, and sparse ones add to them.
            for launches in self._launches[::-1] if self.measures else ():
                launches[0].run(scale, self._source)

    def update(self, scale: float) -> None:
        """The dense part advances the counts, and averages what the sparse ones have written."""
        with self.active():
            for (runner, checked), launches in zip(self._parts, self._launches, strict=True):
                launches[-1].run(scale, self._source)
                runner.finish(checked)


def take_step(
    calls: Sequence[Call], scale: float, reduce: Callable[[Sequence[Call]], None] | None
) -> None:
    """One step over several devices. `reduce` makes their sums of squares those of all."""
    for call in calls:
        call.measure(scale)
    if reduce is not None and any(call.measures for call in calls):
        reduce(calls)
    _update(calls, scale)


@uninterrupted
def _update(calls: Sequence[Call], scale: float) -> None:
    for call in calls:
        call.update(scale)
