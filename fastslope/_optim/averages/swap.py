"""An average's stay in the weights."""

import sys
import threading
from typing import Any

from fastslope._core import swaps
from fastslope._core.atomic import uninterrupted
from fastslope._core.devices import Array
from fastslope._core.interop import is_tensor
from fastslope._fused.layout import Layout, address_of, as_bits
from fastslope._fused.tensors import announce_writes, local, local_reals
from fastslope._fused.weights import checked_view, spans_of

REFUSAL = "cannot step while an average is swapped into the weights"


class Swap:
    """From `begin` to `end`. An end that comes first, or again, does nothing."""

    def __init__(self, average: Any) -> None:
        self.average, self.thread, self.holds_average = average, threading.get_ident(), False
        self._hook: Any = None

    @uninterrupted
    def begin(self, layout: Layout, given: tuple[Any, ...]) -> None:
        self._layout, self._given = layout, given
        views = self._views()
        self.spans = spans_of(views)
        # A tied weight is written under its first name only.
        firsts = {
            (address_of(view), view.shape): row for row, view in reversed([*enumerate(views)])
        }
        self._rows = set(firsts.values())
        swaps.active.append(self)
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            self._hook = register_optimizer_step_pre_hook(self._refuse_step)
        if count := self.average.count:
            with layout.device.active(given[0]):
                self._aside = {row: as_bits(views[row]).copy() for row in self._rows}
                out = [
                    local_reals(item) if row in self._rows else views[row].copy()
                    for row, item in enumerate(given)
                ]
            self.holds_average = True
            self.average._accumulator.read_into(tuple(out), count)

    def _views(self) -> list[Array]:
        """Anew each time, as the weights' owner may have moved them."""
        pairs = enumerate(map(local_reals, self._given))
        return [checked_view(self._layout, "weights", row, item, True)[0] for row, item in pairs]

    def _refuse_step(self, optimizer: Any, *_: Any) -> None:
        starts = set(self.spans[:, 0].tolist())
        for group in optimizer.param_groups:
            if any(local(parameter).data_ptr() in starts for parameter in group["params"]):
                raise RuntimeError(REFUSAL)

    def exchange(self) -> None:
        views = self._views()
        with self._layout.device.active(self._given[0]):
            for row, aside in self._aside.items():
                live = as_bits(views[row])
                self._aside[row], live[...] = live.copy(), aside

    @uninterrupted
    def end(self) -> None:
        if self not in swaps.active:
            return
        swaps.active.remove(self)
        if self._hook is not None:
            self._hook.remove()
        if self.holds_average:
            views, self.holds_average = self._views(), False
            with self._layout.device.active(self._given[0]):
                for row in self._rows:
                    as_bits(views[row])[...] = self._aside.pop(row)
            announce_writes(list(filter(is_tensor, self._given)))
