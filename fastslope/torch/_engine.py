"""A core optimizer over some of a group's parameters, whose state torch sees as tensors."""

import operator
from collections.abc import Mapping
from typing import Any

import torch

from fastslope._core.distributed import AllReduce
from fastslope._optim.optimizer import Optimizer
from fastslope._optim.pipeline import UPDATES

gradient_of = operator.attrgetter("grad")


class Engine:
    def __init__(
        self,
        core: type[Optimizer],
        names: Mapping[str, str],
        group: Mapping[str, Any],
        parameters: list[Any],
        all_reduce: AllReduce | None,
    ) -> None:
        self.parameters, self._names = parameters, names
        self._option_names = list(core._rule.defaults)
        self._options_of = operator.itemgetter(*self._option_names)
        self._options, self._lr = self._options_of(group), float(group["lr"])
        options = dict(zip(self._option_names, self._options, strict=True))
        self.core = core(
            parameters, self._lr, state_dtype=group["state_dtype"], all_reduce=all_reduce, **options
        )

    def follow(self, group: Mapping[str, Any]) -> bool:
        """Takes up the group's options, and says whether that changed the set of moments."""
        if (lr := float(group["lr"])) != self._lr:
            self.core.lr = self._lr = lr
        if (options := self._options_of(group)) == self._options:
            return False
        moments = self.core._in_use
        self.core.configure(**dict(zip(self._option_names, options, strict=True)))
        self._options = options
        return self.core._in_use != moments

    def states(self) -> dict[Any, dict[str, Any]]:
        """For each parameter, tensors that share the core's memory."""
        core, states = self.core, {}
        for row, parameter in enumerate(self.parameters):
            states[parameter] = {
                "step": torch.from_dlpack(core._counters.memory[row, UPDATES, ...])
            }
            for name in core._in_use:
                bits, dtype = core._buffers[name].bits[row], core._buffers[name].dtypes[row]
                tensor = torch.from_dlpack(bits.view(f"i{bits.itemsize}"))
                states[parameter][self._names.get(name, name)] = tensor.view(getattr(torch, dtype))
        return states

    def load(self, saved: Mapping[Any, Mapping[str, Any]]) -> None:
        known = {"step", *(self._names.get(name, name) for name in self.core._rule.moments)}
        for parameter, state in self.states().items():
            given = {n: v for n, v in saved.get(parameter, {}).items() if v is not None}
            if unknown := given.keys() - known:
                raise ValueError(f"state has {sorted(unknown)}, so it is of another optimizer")
            if given:
                given.setdefault("step", 1)  # torch's SGD keeps no count
            for name in given.keys() & state.keys():
                value = torch.as_tensor(given[name])
                if value.shape != state[name].shape:
                    raise ValueError(
                        f"state's {name} has shape {tuple(value.shape)}, "
                        f"but must have shape {tuple(state[name].shape)}"
                    )
                state[name].copy_(value.detach())
