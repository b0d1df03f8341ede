"""A torch module and its optimizers: their rates, and what a rollback undoes."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastslope._control.autopilot.plain import from_plain, to_plain
from fastslope._control.callbacks.base import Training
from fastslope._control.rates import FACTOR, RESULT
from fastslope._core.atomic import uninterrupted
from fastslope._core.distributed import AllReduce
from fastslope._core.state import Commit, State, converted
from fastslope._core.swaps import true_weights
from fastslope._fused.tensors import is_sharded, local

_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr", FACTOR, RESULT)


class TorchTraining(Training):
    """Of a `DTensor`, each rank handles its own shard."""

    covers_frozen = True  # weights that no optimizer holds may change too, as a teacher's do

    def __init__(
        self,
        module: Any,
        optimizers: Any,
        schedulers: Any,
        scaler: Any,
        all_reduce: AllReduce | None,
    ) -> None:
        super().__init__(optimizers, schedulers)
        self.module, self.all_reduce = module, all_reduce
        # A run that diverges halves the scale again and again, and it grows back only slowly.
        self.scaler = scaler if scaler is not None and scaler.is_enabled() else None

    def skips_bad_batches(self) -> bool:
        return self.scaler is not None or all(g.get("skip_nonfinite") for g in self.groups)

    def check_restorable(self) -> None:
        weights = set(self.module.parameters())
        if not any(p in weights for group in self.groups for p in group["params"]):
            raise ValueError(
                f"Autopilot cannot steer {self!r}, which holds none of the model's own parameters"
            )
        if any(hasattr(optimizer, "consolidate_state_dict") for optimizer in self.optimizers):
            raise ValueError(f"Autopilot cannot roll back {self!r}, whose state is on other ranks")

    def parameters(self) -> dict[str, Any]:
        for module in self.module.modules():
            if hasattr(type(module), "reshard"):  # a forward pass may have left whole copies
                module.reshard()
        named = dict(self.module.named_parameters())
        known = set(named.values())
        listed = [p for group in self.groups for p in group["params"]]
        if not self.covers_frozen:
            held = set(listed)
            named = {name: p for name, p in named.items() if p in held or p.requires_grad}
        return named | {f".{index}": p for index, p in enumerate(listed) if p not in known}

    @property
    def shard(self) -> str | None:
        """Which part of the parameters this process has, if it has only a part."""
        if not any(map(is_sharded, self.parameters().values())):
            return None
        return f"{torch.distributed.get_rank()}-of-{torch.distributed.get_world_size()}"

    def _nonfinite(self) -> set[Any]:
        arrays = {name: p for name, p in self.parameters().items() if p.requires_grad}
        arrays |= dict(self.module.named_buffers())
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        moments = (item for state in states if type(state) is dict for item in state.values())
        arrays |= {f"moment {index}": moment for index, moment in enumerate(moments)}
        with torch.no_grad():
            sums = {
                name: local(array).sum(dtype=torch.float32 if array.itemsize < 4 else None)
                for name, array in arrays.items()
                if isinstance(array, torch.Tensor) and array.is_floating_point()
            }
        return {name for name, total in sums.items() if not math.isfinite(total)}

    def _snapshot(self) -> "_Snapshot":
        return _Snapshot(self)

    def live(self) -> State:
        """Not a copy."""
        return {
            "parameters": self.parameters(),
            "buffers": dict(self.module.named_buffers()),
            **{key: _optimizer_state(optimizer) for key, optimizer in self._keyed_optimizers()},
            "scaler": self.scaler and self.scaler.state_dict(),
        }

    def restore(self, saved: State) -> None:
        for name, parameter in self.parameters().items():
            if name in saved["parameters"]:
                local(parameter).copy_(saved["parameters"][name])
            parameter.grad = None  # it may be NaN, and may be accumulated into
        for name, buffer in self.module.named_buffers():
            old = saved["buffers"].get(name)
            if old is not None and (new := _copied(old, buffer)) is not buffer:
                owner, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(owner), attribute, new.to(buffer.device))
        for key, optimizer in self._keyed_optimizers():
            _restore_optimizer(optimizer, saved[key])
        if self.scaler is not None and saved.get("scaler"):
            self.scaler.load_state_dict(saved["scaler"])

    def _keyed_optimizers(self) -> list[tuple[str, Any]]:
        return [(f"optimizer{index or ''}", each) for index, each in enumerate(self.optimizers)]


class _Snapshot:
    """Copies into the memory that is there already, both ways."""

    def __init__(self, training: TorchTraining) -> None:
        self._training = training
        self._saved: Any = None
        self._on_host = False  # as a loaded copy is

    @uninterrupted
    def capture(self) -> None:
        with _writable():
            self._saved = _copied(self._training.live(), None if self._on_host else self._saved)
        self._on_host = False

    @uninterrupted
    def restore(self) -> None:
        with _writable():
            self._training.restore(self._saved)

    def is_finite(self) -> bool:
        return self._training.is_finite()

    def _state(self) -> State:
        return {"saved": to_plain(self._saved)}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        saved = from_plain(state["saved"])
        return lambda: vars(self).update(_saved=saved, _on_host=True)


def with_tensors(state: State) -> State:
    """As `torch.load` accepts it."""
    return converted(state, np.ndarray, torch.from_numpy)


def with_arrays(state: Mapping[str, Any]) -> State:
    return converted(state, torch.Tensor, lambda tensor: tensor.numpy(force=True))


@contextmanager
def _writable() -> Iterator[None]:
    """A tensor that is made in inference mode could never be updated outside it."""
    with torch.inference_mode(False), torch.no_grad(), true_weights():
        yield


def _optimizer_state(optimizer: Any) -> State:
    """Some optimizers keep running values in their groups. Dtypes and the like never change."""
    state, kinds = optimizer.state_dict(), int | float | tuple | list | torch.Tensor | None
    groups = [{n: v for n, v in g.items() if isinstance(v, kinds)} for g in state["param_groups"]]
    return {**state, "param_groups": groups}


def _restore_optimizer(optimizer: Any, saved: State) -> None:
    """The rates stay as they are, and so do groups that were added since."""
    live = optimizer.state_dict()
    groups = [dict(group) for group in live["param_groups"]]
    for group, old in zip(groups, saved["param_groups"], strict=False):
        group.update({name: item for name, item in old.items() if name not in _RATES})
    state = _copied({**saved, "param_groups": None}, live)
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for index, parameter in enumerate(parameters):
        if is_sharded(parameter) and index in state["state"]:
            moments = state["state"][index]
            moments |= {name: _placed_like(parameter, item) for name, item in moments.items()}
    optimizer.load_state_dict({**state, "param_groups": groups})
    for group, kept in zip(optimizer.param_groups, groups, strict=True):
        group["lr"] = kept["lr"]  # torch has copied it, and a captured step reads the old tensor


def _copied(source: Any, target: Any) -> Any:
    """A deep copy, which reuses each tensor of `target` that fits."""
    if isinstance(source, torch.Tensor):
        source = local(source).detach()
        if not _fits(source, target):
            return source.clone()
        local(target).copy_(source)
        return target
    if type(source) is dict:
        known = target if type(target) is dict else {}
        return {key: _copied(item, known.get(key)) for key, item in source.items()}
    return copy.deepcopy(source)


def _fits(source: Any, target: Any) -> bool:
    if not isinstance(target, torch.Tensor):
        return False
    target = local(target)
    if (source.shape, source.dtype) != (target.shape, target.dtype) or target.is_inference():
        return False
    return source.layout == target.layout == torch.strided and 0 not in target.stride()


def _placed_like(parameter: Any, moment: Any) -> Any:
    """A shard of a moment that the optimizer does not have at present, as a `DTensor`."""
    if type(moment) is not torch.Tensor or moment.shape != local(parameter).shape:
        return moment
    return _copied(moment, torch.empty_like(parameter))
