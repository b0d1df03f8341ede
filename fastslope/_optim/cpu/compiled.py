"""An optimizer of one NumPy array as an argument of an `njit` function: `step(grad)` and `lr`."""

import ctypes
import functools
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload_attribute, overload_method

from fastslope._compile.entry import Entry, call_kernel
from fastslope._compile.memory import at, pointer, record, word
from fastslope._compile.objects import ObjectType, address_of, call_python, overload_setter
from fastslope._fused import layout
from fastslope._fused.cpu.update import run_serially
from fastslope._optim import rate
from fastslope._optim.stepper import Stepper

# Threads, and rates and ranks that need Python, are reached through Python's own step.
_THROUGH_PYTHON_FROM = 2**18

_NAMES = "kernel through_python measure update grad_cell applied rate weights shape"
_RECORD = np.dtype([(name, np.int64) for name in _NAMES.split()])


def _step(address: int) -> None:
    shared = record(address, _RECORD)
    if shared.measure:
        run_serially(shared.measure, 1.0)
    run_serially(shared.update, 1.0)


_STEP = Entry(_step, types.void(types.int64))


class Shared:
    """The record for one stepper and one set of options."""

    def __init__(self, stepper: Stepper, applied: np.ndarray) -> None:
        self._weights, self._slot = stepper.weights.views[0], stepper.weights.layout.slots[0]
        self._runner, self._shape = (
            stepper.new_runner(0, set()),
            np.array(self._slot.shape, np.int64),
        )
        *measure, update = (launch.job for launch in self._runner.launches((self._slot.dtype,)))
        (cell,), self._record = self._runner.table.input_cells(), np.zeros((), _RECORD)
        applied_at, weights_at, shape_at = map(
            layout.address_of, (applied, self._weights, self._shape)
        )
        self._record[()] = (
            _STEP.address,
            0,
            sum(measure),
            update,
            cell,
            applied_at,
            0,
            weights_at,
            shape_at,
        )
        self._address = layout.address_of(self._record)

    def entered(self, rate_at: int, needs_python: bool) -> int:
        self._record["rate"] = rate_at
        self._record["through_python"] = needs_python or self._weights.size >= _THROUGH_PYTHON_FROM
        return self._address

    def gradient(self) -> np.ndarray:
        """That of the step in progress."""
        address = int(self._runner.table.input_addresses[0, 0])
        memory = (ctypes.c_char * self._weights.nbytes).from_address(address)
        return self._slot.shaped(np.frombuffer(memory, self._weights.dtype))


class OptimizerType(ObjectType):
    def __init__(self, dtype: str, order: tuple[int, ...]) -> None:
        self.real, self.order = numba.from_dtype(np.dtype(dtype)), order
        super().__init__(f"{dtype}, {order}")


numba_type = functools.cache(OptimizerType)


@overload_method(OptimizerType, "step", strict=False)
def _overload_step(optimizer: Any, grad: Any) -> Any:
    real, order = optimizer.real, optimizer.order
    if not (isinstance(grad, types.Array) and (grad.dtype, grad.ndim) == (real, len(order))):
        raise TypingError(
            f"grad must be a {len(order)}-d array of {real}, like the weights; got {grad}"
        )
    in_order, flat = order == tuple(sorted(order)), grad.layout == "C"
    if in_order:
        laid_out = (lambda grad: grad) if flat else (lambda grad: grad.copy())
    else:
        laid_out = lambda grad: grad.transpose(order).copy()  # noqa: E731
    laid_out, axes = numba.extending.register_jitable(laid_out), len(order)

    def step(optimizer: Any, grad: Any) -> bool:
        shared = record(address_of(optimizer), _RECORD)
        if axes:
            for axis in range(axes):
                if grad.shape[axis] != word(shared.shape, axis):
                    raise ValueError("grad must have the shape of the weights")
        block = laid_out(grad)
        start = np.int64(block.ctypes.data)
        if abs(start - shared.weights) < block.nbytes:
            raise ValueError("grad overlaps the weights in memory")
        pointer(shared.grad_cell, np.int64)[0] = start
        if shared.through_python:
            call_python(optimizer, "_step_for_compiled")
        else:
            call_kernel(shared.kernel, types.void, (address_of(optimizer),))
        # Numba frees an array after its last use, so a copy must be used here.
        return pointer(shared.applied, np.float64)[0] != 0 and block.size >= 0

    return step


@overload_attribute(OptimizerType, "lr", strict=False)
def _get_rate(optimizer: Any) -> Any:
    return lambda optimizer: at(
        pointer(record(address_of(optimizer), _RECORD).rate, np.float64)[rate.ADDRESS]
    )


@overload_setter(OptimizerType, "lr")
def _set_rate(optimizer: Any, value: float) -> None:
    if not 0 <= value < np.inf:
        raise ValueError("lr must be in [0, inf)")
    address = record(address_of(optimizer), _RECORD).rate
    cells = pointer(address, np.float64)
    cells[rate.NUMBER], cells[rate.ADDRESS] = value, address
