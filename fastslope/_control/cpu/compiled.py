"""The scheduler as an argument of `njit` functions."""

import math
from typing import Any

import numpy as np
from numba.extending import overload_attribute, overload_method

from fastslope._compile.entry import call_kernel
from fastslope._compile.memory import pointer, record
from fastslope._compile.objects import (
    ObjectType,
    address_of,
    call_python,
    overload_setter,
    refuse_overrides,
)
from fastslope._control.cpu.plateau import NEVER, TEST
from fastslope._control.scheduler import PlateauScheduler
from fastslope._stats.cpu.compiled import is_real


class PlateauSchedulerType(ObjectType):
    pass


_TYPE = PlateauSchedulerType()


def type_of(scheduler: PlateauScheduler) -> PlateauSchedulerType:
    refuse_overrides(scheduler, PlateauScheduler, "step", "reset", "lr", "done")
    return _TYPE


@overload_method(PlateauSchedulerType, "step", strict=False)
def _step(scheduler: Any, loss: Any) -> Any:
    def step(scheduler: Any, loss: Any) -> bool:
        address = address_of(scheduler)
        if call_kernel(record(address, TEST).push, np.bool_, (address, np.float64(loss))):
            call_python(scheduler, "_keep_decision")
            return True
        return False

    return step if is_real(loss) else None


@overload_method(PlateauSchedulerType, "reset", strict=False)
def _reset(scheduler: Any) -> Any:
    def reset(scheduler: Any) -> None:
        address = address_of(scheduler)
        call_kernel(record(address, TEST).clear, np.bool_, (address,))

    return reset


@overload_attribute(PlateauSchedulerType, "done", strict=False)
def _done(scheduler: Any) -> Any:
    return lambda scheduler: record(address_of(scheduler), TEST).next_test == NEVER


@overload_attribute(PlateauSchedulerType, "lr", strict=False)
def _lr(scheduler: Any) -> Any:
    return lambda scheduler: pointer(record(address_of(scheduler), TEST).rate, np.float64)[0]


@overload_setter(PlateauSchedulerType, "lr")
def _set_lr(scheduler: Any, lr: float) -> None:
    if not 0 < lr < math.inf:
        raise ValueError("lr must be in (0, inf)")
    pointer(record(address_of(scheduler), TEST).rate, np.float64)[0] = lr
