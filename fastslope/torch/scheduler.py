"""The plateau scheduler, in the place of torch's ReduceLROnPlateau."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fastslope._control import scheduler
from fastslope._control.callbacks import with_arrays, with_lists
from fastslope._control.events import Event
from fastslope._control.rates import Rates
from fastslope._core import checks
from fastslope._core.distributed import AllReduce
from fastslope._core.state import Commit, State, Stateful
from fastslope.torch._distributed import default_all_reduce


class PlateauScheduler(Stateful, ReduceLROnPlateau):
    """Multiplies every group's rate by `factor` when the last `patience` losses show no fall.

    `patience` counts calls of `step`. The default suits a call for each batch; use about 10 for
    a call each epoch. `min_lr` is one floor or one for each group; when no group can take a
    whole drop, the event is a stop and `done` is true. `schedulers` are the torch schedulers that
    also set this optimizer's rate. `all_reduce` defaults to torch.distributed's, if that is
    running. The other options are those of `fastslope.PlateauScheduler`.

    >>> import torch
    >>> optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1.0)
    >>> plateau = PlateauScheduler(optimizer, patience=5)
    >>> [event.kind for _ in range(7) if (event := plateau.step(2.0))], plateau.get_last_lr()
    (['drop'], [0.1])
    """

    def __init__(
        self,
        optimizer: Any,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 2000,
        *,
        min_lr: float | Sequence[float] | None = None,
        schedulers: Any = (),
        all_reduce: AllReduce | None = None,
        **options: Any,
    ) -> None:
        self._rates = rates = Rates(optimizer, schedulers)
        self.optimizer, self.last_epoch = optimizer, 0
        self._floors = _checked_floors(min_lr, len(rates.peaks))
        lr = checks.real("optimizer's lr", rates.lr, 0, ends="()")
        pairs = zip(self._floors, rates.peaks, strict=False)
        lowest = min((floor * (lr / peak) for floor, peak in pairs if peak), default=None)
        self._core = scheduler.PlateauScheduler(
            lr,
            mode=mode,
            factor=factor,
            patience=patience,
            min_lr=lowest,
            device="cpu",
            all_reduce=default_all_reduce() if all_reduce is None else all_reduce,
            **options,
        )

    def step(self, metrics: Any) -> Event | None:
        """Takes a loss, as a number or a tensor."""
        if type(metrics) is not float:
            metrics = checks.number("metrics", metrics)
        event = self._core.step(metrics)
        self.last_epoch += 1
        if event is not None and event.kind == "drop":
            self._rates.scale(self.factor, self._floors)
        return event

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    _last_lr = property(get_last_lr)

    @property
    def done(self) -> bool:
        """Whether there has been a stop."""
        return self._core.done

    @property
    def steps_without_decrease(self) -> int:
        return self._core.steps_without_decrease

    @property
    def factor(self) -> float:
        return self._core.factor

    @property
    def patience(self) -> int:
        return self._core.patience

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)

    def _state(self) -> State:
        """As with torch's schedulers, the rates themselves are in the optimizer's state."""
        core = with_lists(self._core.state_dict())
        return {"scheduler": core, "floors": list(self._floors), "last_epoch": self.last_epoch}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        adopt = self._core._checked(with_arrays(state["scheduler"]))
        floors = _checked_floors(state["floors"], len(state["floors"]))
        last_epoch = checks.integer("state's last_epoch", state["last_epoch"])

        def commit() -> None:
            adopt()
            self._floors, self.last_epoch = floors, last_epoch

        return commit


def _checked_floors(min_lr: Any, groups: int) -> list[float]:
    if min_lr is None:
        return []
    floors = min_lr if isinstance(min_lr, list | tuple) else [min_lr] * groups
    if len(floors) != groups:
        raise ValueError(
            f"min_lr must have one floor for each of {groups} groups, got {len(floors)}"
        )
    return [checks.real("min_lr", floor, 0) for floor in floors]
