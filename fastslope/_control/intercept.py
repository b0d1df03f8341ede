"""Stands between another library's scheduler and the optimizer whose rate it sets."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def intercept(scheduler: Any, around: Callable[[], AbstractContextManager[Any]]) -> None:
    """Runs each of the scheduler's `step` methods within `around()`.

    The scheduler gets a subclass of its own class. Attributes would end up in its state dict.
    """
    release(scheduler)
    scheduler = _unwrapped(scheduler)
    original = type(scheduler)

    def within(step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def call(*arguments: Any, **keywords: Any) -> Any:
            with around():
                return step(*arguments, **keywords)

        return call

    def get_last_lr(self: Any) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (original,), self.__getstate__()

    members: dict[str, Any] = {"__slots__": (), "__reduce_ex__": reduce, "_intercepted": original}
    members["__module__"] = original.__module__
    for name, method in _step_methods(scheduler).items():
        members[name] = within(method)
    if hasattr(scheduler, "get_last_lr") and hasattr(scheduler, "optimizer"):
        members["get_last_lr"] = get_last_lr  # which trainers log
    scheduler.__class__ = type(original.__name__, (original,), members)


def release(scheduler: Any) -> None:
    scheduler = _unwrapped(scheduler)
    scheduler.__class__ = getattr(scheduler, "_intercepted", type(scheduler))


def is_scheduler(scheduler: Any) -> bool:
    return bool(_step_methods(_unwrapped(scheduler)))


def _step_methods(scheduler: Any) -> dict[str, Any]:
    """timm's schedulers have `step_update` beside `step`."""
    kind = type(scheduler)
    members = {name: getattr(kind, name) for name in dir(kind) if name.startswith("step")}
    return {name: member for name, member in members.items() if inspect.isfunction(member)}


def _unwrapped(scheduler: Any) -> Any:
    """Accelerate wraps schedulers, and DeepSpeed steps the inner one."""
    return (
        scheduler.scheduler if type(scheduler).__module__.startswith("accelerate.") else scheduler
    )
