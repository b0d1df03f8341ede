"""Whether torch's wrapper of a step, which costs as much as a small update, has work to do."""

import functools
import importlib
from typing import Any

import torch

_module: Any = importlib.import_module("torch.optim.optimizer")


def _tables(optimizer: Any) -> tuple[Any, ...]:
    return (
        optimizer._optimizer_step_pre_hooks,
        optimizer._optimizer_step_post_hooks,
        _module._global_optimizer_pre_hooks,
        _module._global_optimizer_post_hooks,
    )


@functools.cache
def _tables_are_as_expected() -> bool:
    """Whether a hook that is registered in public shows up where we look."""
    probe = torch.optim.SGD([torch.zeros(1)])
    registers = (
        probe.register_step_pre_hook,
        probe.register_step_post_hook,
        _module.register_optimizer_step_pre_hook,
        _module.register_optimizer_step_post_hook,
    )
    try:
        for index, register in enumerate(registers):
            before = len(_tables(probe)[index])
            with register(lambda *_: None):
                if len(_tables(probe)[index]) != before + 1:
                    return False
        return isinstance(torch.autograd._profiler_enabled(), bool)
    except (AttributeError, TypeError):
        return False


def may_be_observed(optimizer: Any) -> bool:
    return (
        not _tables_are_as_expected()
        or any(_tables(optimizer))
        or torch.autograd._profiler_enabled()
    )
