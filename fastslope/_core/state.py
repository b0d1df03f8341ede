"""The state protocol that every stateful object follows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

FORMAT_VERSION = 1

State = dict[str, Any]
Commit = Callable[[], None]


class Stateful(ABC):
    """State is a tree of dicts and lists of numbers, strings, None and NumPy arrays."""

    def state_dict(self) -> State:
        """A copy of the whole state as plain data in host memory, the same on CPU and GPU."""
        return {"format": FORMAT_VERSION, "kind": self._kind, **self._state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a `state_dict()`. State that does not fit raises and changes nothing."""
        self._checked(state)()

    @property
    def _kind(self) -> str:
        """The nearest class of ours, so that a user's subclass shares its parent's state."""
        return next(c for c in type(self).__mro__ if c.__module__.startswith("fastslope")).__name__

    def _checked(self, state: Mapping[str, Any]) -> Commit:
        if not isinstance(state, Mapping) or "format" not in state:
            raise ValueError("state is not a fastslope state_dict: it has no format version")
        check_format("state", state["format"])
        if state.get("kind") != self._kind:
            raise ValueError(f"state is of a {state.get('kind')}, not of a {self._kind}")
        try:
            return self._prepare(state)
        except KeyError as error:
            raise ValueError(f"state of the {self._kind} is damaged: it lacks {error}") from error
        except (TypeError, IndexError, AttributeError) as error:
            raise ValueError(f"state of the {self._kind} is damaged: {error}") from error

    @abstractmethod
    def _state(self) -> State:
        """Copies of the fields."""

    @abstractmethod
    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        """Checks all of `state`, changing nothing, and returns the action that adopts it."""


def check_format(name: str, version: Any) -> None:
    if type(version) is not int or version != FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {version!r}; this fastslope reads version {FORMAT_VERSION}"
        )


def require_same(state: Mapping[str, Any], **ours: Any) -> None:
    """Refuses state saved with other sizes or structure."""
    for name, value in ours.items():
        if state[name] != value:
            raise ValueError(f"state has {name}={state[name]!r}, but this object has {value!r}")


def saved_array(name: str, array: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array from a state, checked for shape and dtype."""
    if not isinstance(array, np.ndarray):
        raise ValueError(f"state's {name} must be an array, got {type(array).__name__}")
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(
            f"state's {name} is {array.dtype} of shape {array.shape}, "
            f"but {np.dtype(dtype)} of shape {shape} is needed"
        )
    return array
