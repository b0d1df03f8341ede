"""The one protocol by which state is saved, loaded, copied and pickled.

State is a tree of dicts and lists of numbers, strings, None and NumPy arrays. Loading has two
stages: `_prepare` checks everything and changes nothing, and the `Commit` that it returns cannot
fail and is not interrupted.
"""

import operator
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastslope import migrations
from fastslope._core.atomic import uninterrupted

State = dict[str, Any]
Commit = Callable[[], None]


class Field(NamedTuple):
    """One saved value: `save(owner)` copies it, and `prepare(owner, name, saved)` checks it."""

    save: Callable[[Any], Any]
    prepare: Callable[[Any, str, Any], Commit]


class Saveable:
    """An object, or a part of one, that declares its state in `_saved`.

    The keys there are the format, and attributes are free to change their names. A class extends
    `_state` and `_prepare` only for values that are read together or checked against each other.
    """

    __slots__ = ()
    _saved: ClassVar[Mapping[str, Field]] = {}

    def _state(self) -> State:
        return {name: field.save(self) for name, field in self._saved.items()}

    def _prepare(self, state: Mapping[str, Any]) -> Commit:
        return together(*[f.prepare(self, name, state[name]) for name, f in self._saved.items()])


def value(
    attribute: str,
    check: Callable[..., Any],
    *limits: Any,
    plain: Callable[[Any], Any] = lambda x: x,
) -> Field:
    """An attribute that is saved as `plain(it)`, and set to `check(label, saved, *limits)`."""

    def prepare(owner: Any, name: str, saved: Any) -> Commit:
        checked = check(f"state's {name}", saved, *limits)
        return lambda: setattr(owner, attribute, checked)

    return Field(lambda owner: plain(getattr(owner, attribute)), prepare)


def same(attribute: str) -> Field:
    """A size, or the like, in which saved state must agree with its loader."""
    ours = operator.attrgetter(attribute)

    def prepare(owner: Any, name: str, saved: Any) -> Commit:
        require_same({name: saved}, **{name: ours(owner)})
        return together()

    return Field(ours, prepare)


def part(attribute: str) -> Field:
    """Another `Saveable`, which is loaded in place."""
    inner = operator.attrgetter(attribute)
    return Field(
        lambda owner: inner(owner)._state(), lambda owner, _, saved: inner(owner)._prepare(saved)
    )


def whole(attribute: str) -> Field:
    """A `Stateful`, which is loaded in place from a state that has a version of its own."""
    inner = operator.attrgetter(attribute)
    return Field(
        lambda owner: inner(owner).state_dict(),
        lambda owner, _, saved: inner(owner)._checked(saved),
    )


def together(*commits: Commit) -> Commit:
    def commit() -> None:
        for action in commits:
            action()

    return commit


class Stateful(Saveable):
    """A public object with state. Our attributes are in `__slots__`, so `vars` has the user's.

    A pickle holds the arguments that make it anew, its state, and the user's attributes.
    """

    __slots__ = ("__dict__", "__weakref__")

    def state_dict(self) -> State:
        """A copy of the whole state as plain data in host memory, the same on CPU and GPU."""
        return self._versioned(self._state())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a `state_dict()`. State that does not fit raises and changes nothing."""
        uninterrupted(self._checked(state))()

    @classmethod
    def _our_classes(cls) -> list[type]:
        """From the nearest, so without a user's subclasses."""
        return [c for c in cls.__mro__ if c.__module__.partition(".")[0] == "fastslope"]

    @classmethod
    def _lineage(cls) -> list[str]:
        """The public names of this class and of its bases, such as "torch.Autopilot"."""
        return [f"{c.__module__}.{c.__name__}".partition(".")[2] for c in cls._our_classes()]

    @property
    def _kind(self) -> str:
        """A user's subclass shares its parent's state."""
        return self._lineage()[0]

    def _versioned(self, state: State) -> State:
        return {"format": migrations.FORMAT, "kind": self._kind, **state}

    def _checked(
        self, state: Mapping[str, Any], prepare: Callable[[Any], Commit] | None = None
    ) -> Commit:
        """`_prepare`, for a state of any released format and in any condition."""
        if not isinstance(state, Mapping) or "format" not in state:
            raise ValueError("state is not a fastslope state_dict: it has no format version")
        migrations.check_format("state", state["format"])
        try:
            state = migrations.upgraded_state(self._lineage(), state)
            if state.get("kind") != self._kind:
                raise ValueError(f"state is of a {state.get('kind')}, not of a {self._kind}")
            return (prepare or self._prepare)(state)
        except KeyError as error:
            raise ValueError(f"state of the {self._kind} is damaged: it lacks {error}") from error
        except (TypeError, IndexError, AttributeError) as error:
            raise ValueError(f"state of the {self._kind} is damaged: {error}") from error

    def _arguments(self) -> dict[str, Any]:
        """For `_rebuild`. The user's objects go as they are, so a copy stays tied to theirs."""
        raise NotImplementedError

    def _rebuild(self, state: State, **arguments: Any) -> None:
        self._our_classes()[0].__init__(self, **arguments)  # type: ignore[misc]
        self.load_state_dict(state)

    def _pickled_state(self) -> State:
        """What `_arguments` leaves to be said."""
        return self.state_dict()

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format": migrations.FORMAT,
            "arguments": self._arguments(),
            "state": self._pickled_state(),
            "attributes": dict(vars(self)),
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        pickled = migrations.upgraded_pickle(self._lineage(), pickled)
        self._rebuild(pickled["state"], **pickled["arguments"])
        for name, attribute in pickled["attributes"].items():
            setattr(self, name, attribute)


def publish(module: str, *definitions: Any) -> None:
    """Has pickles, states and reprs name classes and functions by the module that exports them."""
    for definition in definitions:
        definition.__module__ = module


def require_same(state: Mapping[str, Any], **ours: Any) -> None:
    """Refuses state saved with other sizes or structure."""
    for name, here in ours.items():
        if state[name] != here:
            found, wanted = reprlib.repr(state[name]), reprlib.repr(here)
            raise ValueError(f"state has {name}={found}, but this object has {wanted}")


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


def converted(tree: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """State with each `kind` in it converted, as arrays must be for JSON and for `torch.load`."""
    if isinstance(tree, kind):
        return convert(tree)
    if isinstance(tree, Mapping):
        return {key: converted(item, kind, convert) for key, item in tree.items()}
    return [converted(item, kind, convert) for item in tree] if isinstance(tree, list) else tree
