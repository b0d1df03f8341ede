"""The plateau scheduler, in the place of torch's ReduceLROnPlateau."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fastslope._control.events import Event
from fastslope._control.options import PlateauOptions
from fastslope._control.rate_scheduler import RateScheduler
from fastslope._control.rates import Rates
from fastslope._core import checks
from fastslope._core.distributed import AllReduce
from fastslope._core.state import Field, State, Stateful, value, whole
from fastslope.torch._distributed import default_all_reduce


def _checked_floors(name: str, floors: Sequence[float]) -> list[float]:
    return [checks.real(name, floor, 0) for floor in floors]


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

    __slots__ = ("_core", "last_epoch", "optimizer")
    # As with torch's schedulers, the rates themselves are in the optimizer's state.
    _saved: ClassVar[Mapping[str, Field]] = {
        "scheduler": whole("_core"),
        "floors": value("_floors", _checked_floors, plain=list),
        "last_epoch": value("last_epoch", checks.integer),
    }

    def __init__(
        self,
        optimizer: Any,
        mode: str = PlateauOptions.mode,
        factor: float = PlateauOptions.factor,
        patience: int = PlateauOptions.patience,
        *,
        min_lr: float | Sequence[float] | None = PlateauOptions.min_lr,
        schedulers: Any = (),
        all_reduce: AllReduce | None = None,
        **options: Any,
    ) -> None:
        rates = Rates([optimizer], schedulers)
        lr, peaks = checks.real("optimizer's lr", rates.lr, 0, ends="()"), rates.peaks
        floors = _floors(min_lr, len(peaks))
        pairs = zip(floors, peaks, strict=False)
        self._core = RateScheduler(
            lr,
            mode=mode,
            factor=factor,
            patience=patience,
            min_lr=min((floor * (lr / peak) for floor, peak in pairs if peak), default=None),
            all_reduce=default_all_reduce() if all_reduce is None else all_reduce,
            **options,
        )
        rates.recover_cuts()
        self._core.rates, self._floors = rates, floors
        self.optimizer, self.last_epoch = optimizer, 0

    def step(self, metrics: Any) -> Event | None:
        """Takes a loss, as a number or a tensor."""
        if type(metrics) is not float:
            metrics = checks.number("metrics", metrics)
        core = self._core
        self.last_epoch += 1
        return core.step(metrics) if core.plain else core.follow(metrics, self.last_epoch)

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

    @property
    def _floors(self) -> list[float]:
        return self._core.floors

    @_floors.setter
    def _floors(self, floors: list[float]) -> None:
        self._core.floors = floors

    def _arguments(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer,
            "patience": self.patience,
            "schedulers": self._core.rates.schedulers,
            "all_reduce": self._core._arguments()["all_reduce"],
        }

    def _rebuild(self, state: State, **arguments: Any) -> None:
        """The optimizer's rate may be 0 by now, and a lone rank stays alone."""
        self.optimizer = arguments.pop("optimizer")
        rates = Rates([self.optimizer], arguments.pop("schedulers"))
        self._core = RateScheduler(1.0, **arguments)
        self._core.rates = rates
        self.load_state_dict(state)


def _floors(min_lr: Any, groups: int) -> list[float]:
    if min_lr is None:
        return []
    floors = min_lr if isinstance(min_lr, list | tuple) else [min_lr] * groups
    if len(floors) != groups:
        raise ValueError(
            f"min_lr must have one floor for each of {groups} groups, got {len(floors)}"
        )
    return _checked_floors("min_lr", floors)
