"""The one owner of the rates in an optimizer's parameter groups."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastslope._control.intercept import intercept, is_scheduler, release
from fastslope._core.atomic import uninterrupted

# What a group's scheduled rate is multiplied by, and the last result. They are saved and loaded in
# the optimizer's state, so the order in which a run's parts are loaded cannot matter.
FACTOR, RESULT = "fastslope_lr_factor", "fastslope_lr"
_ROUNDING = 2e-7  # of a rate that is held in float32
_LEAST_CHANGE = math.log(1.02)  # whose undoing can be told from a schedule's own movement


class Rates:
    """Reads the rates from the groups each time, and changes them together.

    A group's peak is its rate or, under `schedulers`, the top of their curve times our factor.
    They go on computing their own rates, and each result is multiplied as it comes.
    """

    def __init__(self, optimizers: Any, schedulers: Any = ()) -> None:
        self.optimizers, self.schedulers = _listed(optimizers), _listed(schedulers)
        for optimizer in self.optimizers:
            if not hasattr(optimizer, "param_groups"):
                kind = type(optimizer).__name__
                raise TypeError(f"optimizer must be a torch optimizer, got {kind}")
        if any(group.get("lr") is None for group in self.groups):
            raise ValueError("optimizer must have a learning rate in each parameter group")
        for scheduler in self.schedulers:
            if not is_scheduler(scheduler):
                raise TypeError(f"schedulers must have a step method, got {scheduler!r}")
        for scheduler in self.schedulers:
            intercept(scheduler, self._scheduling)
        self._intercepted = self.schedulers
        self.warming_up = False
        self.watched = False  # whether `check_held` has something to check
        self._has_fallen = self._in_scheduler = False
        self._asked = self._left = 0.0  # the last `lr` that was set, and the last `applied_lr`
        self._change = 1.0  # all of ours together
        self._changed_group: Any = None

    @property
    def groups(self) -> list[Any]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def rates(self) -> list[float]:
        return [float(group["lr"]) for each in self.optimizers for group in each.param_groups]

    @property
    def peaks(self) -> list[float]:
        if not self.schedulers:
            return self.rates
        pairs = zip(self.tops, self.groups, strict=True)
        return [top * group.get(FACTOR, 1.0) for top, group in pairs]

    @property
    def tops(self) -> list[float]:
        """The top of each group's curve, which torch's schedulers note in the group."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                if "initial_lr" not in group:  # another library's, which may have begun at 0
                    group["initial_lr"] = float(group["lr"] or optimizer.defaults["lr"])
        return [float(group.get("max_lr", group["initial_lr"])) for group in self.groups]

    @property
    def applied_lr(self) -> float:
        """The largest rate that the next update will use."""
        return max(self.rates) if self.schedulers else self.lr

    @property
    def lr(self) -> float:
        """The largest peak. Setting it keeps the ratios between the groups."""
        peak = max(self.peaks)
        return self._asked if abs(peak - self._asked) <= _ROUNDING * peak else peak

    @lr.setter
    def lr(self, lr: float) -> None:
        peaks, self._asked = self.peaks, lr
        top = max(peaks)
        if abs(top - lr) > _ROUNDING * top:
            self._move(peaks, [lr * (peak / top) if top else lr for peak in peaks])

    def scale(self, factor: float, floors: Sequence[float]) -> None:
        """No group is taken below its floor, and none is raised to it."""
        peaks = self.peaks
        pairs = zip(peaks, floors, strict=True)
        self._move(peaks, [max(peak * factor, min(peak, floor)) for peak, floor in pairs])
        self.watched = True

    def set_groups(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.groups, rates, strict=True):
            if hasattr(group["lr"], "fill_"):
                group["lr"].fill_(rate)  # a compiled or captured step reads this tensor
            else:
                group["lr"] = rate
            if FACTOR in group:
                group[RESULT] = rate

    def recover_cuts(self) -> None:
        """A scheduler that was made after the optimizer was loaded has set a rate without them."""
        if self.schedulers:
            pairs = zip(self.rates, self.groups, strict=True)
            self.set_groups([min(rate, group.get(RESULT, rate)) for rate, group in pairs])

    def expect_warm_up(self) -> None:
        """Until its first step, which may be an epoch away, a curve that starts low is one."""
        low = max(self.rates) < max(self.peaks) * (1 - _ROUNDING)
        self.warming_up = low and bool(self.schedulers)

    def forget_changes(self) -> None:
        """For a new run, whose schedulers start from the top."""
        for group in self.groups:
            group.pop(FACTOR, None)
            group.pop(RESULT, None)

    def override_schedulers(self) -> None:
        """From now on they are stepped to no effect."""
        for scheduler in self.schedulers:
            intercept(scheduler, self._ignoring)
        self.schedulers, self.warming_up = [], False

    def release_schedulers(self) -> None:
        for scheduler in self._intercepted:
            release(scheduler)

    def check_held(self) -> None:
        """Raises if the rate has jumped back to about where it would be without our changes."""
        groups = self.groups
        left, self._left = self._left, max(self.rates)
        loaded = groups[0] is not self._changed_group  # load_state_dict makes new groups
        self.watched = not loaded and "initial_lr" in groups[0]  # so there is a torch scheduler
        if loaded or self._left == left or not self._left * left * self._change:
            return
        change = abs(math.log(self._change))
        if abs(math.log(self._change * self._left / left)) < change / 2:
            self._change = 1.0
            if change > _LEAST_CHANGE:
                raise RuntimeError(
                    f"fastslope set the learning rate to {left:.3g}, and something else has put "
                    f"it back to {self._left:.3g}. Remove whatever else sets it or, if that is a "
                    "torch scheduler in your own loop, pass it as schedulers="
                )

    def _move(self, old: list[float], new: list[float]) -> None:
        """All rates are read before any is written, as groups may share one tensor."""
        groups = self.groups
        if groups[0] is not self._changed_group:
            self._change, self._changed_group = 1.0, groups[0]
        self._change *= max(new) / (max(old) or math.inf)
        if self.schedulers:
            factors = [peak / top if top else 1.0 for peak, top in zip(new, self.tops, strict=True)]
            new = self._multiply(factors)
        else:
            self.set_groups(new)
        self._left, self.watched = max(new), "initial_lr" in groups[0]

    @uninterrupted
    def _multiply(self, factors: list[float]) -> list[float]:
        rates = [rate * factor for rate, factor in zip(self._scheduled(), factors, strict=True)]
        for group, factor in zip(self.groups, factors, strict=True):
            group[FACTOR] = factor
        self.set_groups(rates)
        return rates

    def _scheduled(self) -> list[float]:
        return [float(group["lr"]) / (group.get(FACTOR) or 1.0) for group in self.groups]

    @contextmanager
    def _scheduling(self) -> Iterator[None]:
        """Shows a scheduler its own last rates, from which it may compute the next."""
        if self._in_scheduler:  # one is stepping another
            yield
            return
        applied, before = self.rates, self._scheduled()
        try:
            self._in_scheduler = True
            self.set_groups(before)
            before = self.rates  # as a tensor rounds them
            yield
            after = self.rates
            applied = [
                rate if new == old else new * group.get(FACTOR, 1.0)
                for rate, old, new, group in zip(applied, before, after, self.groups, strict=True)
            ]
            self._note_movement(max(before), max(after))
        finally:
            self._in_scheduler, self._left = False, max(applied)
            self.set_groups(applied)

    @contextmanager
    def _ignoring(self) -> Iterator[None]:
        rates = self.rates
        try:
            yield
        finally:
            self.set_groups(rates)

    def _note_movement(self, old: float, new: float) -> None:
        """A warm-up is a rise to the top of the curve that no fall has come before."""
        self._has_fallen |= new < old * (1 - _ROUNDING)
        rose = new > old * (1 + _ROUNDING) and not self._has_fallen
        self.warming_up = rose and not math.isclose(new, max(self.tops))

    def __repr__(self) -> str:
        return ", ".join(type(optimizer).__name__ for optimizer in self.optimizers)


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Sequence) else [items]
