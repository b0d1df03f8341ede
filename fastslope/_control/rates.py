"""The rates of a torch optimizer's groups, changed together."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from fastslope._core.interop import is_tensor

# Schedulers recompute the rate from these, which would undo a change to "lr" alone.
GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr")


class Rates:
    def __init__(self, optimizer: Any, schedulers: Any = ()) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
        if any(group.get("lr") is None for group in optimizer.param_groups):
            raise ValueError("optimizer must have a learning rate in each parameter group")
        self.optimizer = optimizer
        self.schedulers = list(schedulers) if isinstance(schedulers, Sequence) else [schedulers]

    @property
    def peaks(self) -> list[float]:
        """Each group's rate, before any torch scheduler's warm-up or decay."""
        groups = self.optimizer.param_groups
        return [float(g.get("max_lr", g.get("initial_lr", g["lr"]))) for g in groups]

    @property
    def lr(self) -> float:
        """The largest of them. Setting it keeps the ratios between the groups."""
        return max(self.peaks)

    @lr.setter
    def lr(self, lr: float) -> None:
        if lr != (old := self.lr):
            self._change(lambda rate, _: lr * (rate / old) if old else lr)

    def scale(self, factor: float, floors: Sequence[float] = ()) -> None:
        """No group is taken below its floor, and none is raised to it."""
        limits = dict(enumerate(floors))
        self._change(lambda rate, group: max(rate * factor, min(rate, limits.get(group, 0.0))))

    def _change(self, changed: Callable[[float, int], float]) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            for name in filter(group.__contains__, GROUP_RATES):
                rate = changed(float(group[name]), index)
                if name == "lr" and is_tensor(group[name]):
                    group[name].fill_(rate)  # a compiled or captured step reads this tensor
                else:
                    group[name] = rate
        schedulers = list(self.schedulers)
        for scheduler in schedulers:
            schedulers += getattr(scheduler, "_schedulers", ())
            for name in filter(vars(scheduler).__contains__, _SCHEDULER_RATES):
                rates = enumerate(getattr(scheduler, name))
                setattr(scheduler, name, [changed(float(rate), index) for index, rate in rates])
            if hasattr(scheduler, "eta_min"):
                scheduler.eta_min = changed(scheduler.eta_min, 0)

    def __repr__(self) -> str:
        return type(self.optimizer).__name__
