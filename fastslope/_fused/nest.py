"""How the caller holds its arrays: any nest of dicts, lists, tuples and named tuples."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fastslope._core import checks
from fastslope._core.state import State

MAX_DEPTH = 100


def _is_none(value: Any) -> bool:
    return value is None


def _is_list(value: Any) -> bool:
    if hasattr(value, "shape"):
        return False
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


class Structure:
    """A node of the `kind` "array", "list" or "dict", or an "other" that holds no array.

    A dict's `keys` are sorted, so that state does not depend on their order. `form` is what `pack`
    needs besides: a dict's keys as given, a list's type, or the other thing itself.
    """

    def __init__(
        self,
        kind: str,
        keys: Iterable[Any] = (),
        children: Iterable["Structure"] = (),
        form: Any = list,
    ) -> None:
        self.kind, self.keys, self.children, self.form = kind, tuple(keys), tuple(children), form
        self.size: int = (kind == "array") + sum(child.size for child in self.children)
        self._flat = all(child.kind == "array" for child in self.children)
        self._pick = operator.itemgetter(*self.keys) if len(self.keys) > 1 else None

    @classmethod
    def of(
        cls,
        name: str,
        value: Any,
        is_other: Callable[[Any], bool] = _is_none,
        order: Callable[[Any], Iterable[Any]] = lambda keys: sorted(keys, key=str),
    ) -> tuple["Structure", tuple[Any, ...]]:
        """The structure of `value`, and the arrays in it."""
        arrays: list[Any] = []

        def node(value: Any, depth: int) -> Structure:
            if depth > MAX_DEPTH:
                raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep, or holds itself")
            if isinstance(value, Mapping):
                keys = list(order(value))
                return cls("dict", keys, [node(value[k], depth + 1) for k in keys], tuple(value))
            if _is_list(value):
                children = [node(item, depth + 1) for item in value]
                plain = tuple if isinstance(value, tuple) else list
                form = type(value) if hasattr(value, "_fields") else plain
                return cls("list", range(len(children)), children, form)
            if depth and is_other(value):
                return cls("other", form=value)
            arrays.append(value)
            return ARRAY

        structure, found = node(value, 0), tuple(arrays)
        arrays.clear()  # `node` refers to itself, so only the collector frees what it sees
        if not found:
            raise ValueError(f"{name} holds no arrays")
        return structure, found

    @functools.cached_property
    def _routes(self) -> list[tuple[tuple[Any, str], ...]]:
        """For each array, the keys that lead to it, each with its spelling in Python."""
        if self.kind == "array":
            return [()]
        pairs = zip(self._steps, self.children, strict=True)
        return [(step, *route) for step, child in pairs for route in child._routes]

    @functools.cached_property
    def _steps(self) -> list[tuple[Any, str]]:
        if self.kind == "list" and hasattr(self.form, "_fields"):
            return [(field, f".{field}") for field in self.form._fields]
        return [(key, f"[{key!r}]") for key in self.keys]

    @functools.cached_property
    def _spellings(self) -> list[str]:
        return ["".join(spelling for _, spelling in route) for route in self._routes]

    @property
    def paths(self) -> list[str]:
        return ["/".join(str(key) for key, _ in route) for route in self._routes]

    def label(self, name: str, index: int) -> str:
        return name + self._spellings[index]

    def items(self, name: str, value: Any) -> tuple[Any, ...]:
        """The arrays of another value of this structure. None stands for all arrays below it."""
        if self.kind == "array":
            return (value,)
        if self.kind == "other":
            return ()
        below = self._keyed(name, value) if self.kind == "dict" else self._listed(name, value)
        if self._flat:
            return below
        arrays: list[Any] = []
        for child, item, (_, spelling) in zip(self.children, below, self._steps, strict=True):
            if child is ARRAY:
                arrays.append(item)
            else:
                arrays += (
                    [None] * child.size if item is None else child.items(name + spelling, item)
                )
        return tuple(arrays)

    def _listed(self, name: str, value: Any) -> tuple[Any, ...]:
        if type(value) is not list and not _is_list(value):
            raise TypeError(f"{name} must be a list of {len(self.keys)} arrays, as before")
        below = tuple(value)
        if len(below) != len(self.keys):
            raise ValueError(f"{name} must have {len(self.keys)} arrays, got {len(below)}")
        return below

    def _keyed(self, name: str, value: Any) -> tuple[Any, ...]:
        if type(value) is dict and self._pick and len(value) == len(self.keys):
            try:
                return self._pick(value)
            except KeyError:
                pass
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict of arrays, got {type(value).__name__}")
        if odd := sorted(map(repr, {*value} ^ {*self.keys})):
            shown = ", ".join(odd[:5]) + f" and {len(odd) - 5} more" * (len(odd) > 5)
            raise ValueError(f"{name} must have the weights' keys; it differs in {shown}")
        return tuple(map(value.__getitem__, self.keys))

    def pack(self, items: Iterable[Any]) -> Any:
        return self._packed(iter(items))

    def _packed(self, items: Iterator[Any]) -> Any:
        if self.kind in ("array", "other"):
            return next(items) if self.kind == "array" else self.form
        below = [child._packed(items) for child in self.children]
        if self.kind == "dict":
            return dict.fromkeys(self.form) | dict(zip(self.keys, below, strict=True))
        return getattr(self.form, "_make", self.form)(below)

    def described(self) -> State:
        """As plain data. A key that leads to more than an array is paired with what it leads to."""
        plain = [key if type(key) in (str, int) else str(key) for key in self.keys]
        pairs = zip(plain, self.children, strict=True)
        keys = [key if child is ARRAY else [key, child.described()] for key, child in pairs]
        return {"structure": self.kind, "keys": [0] if self is ARRAY else keys}

    @classmethod
    def from_described(cls, state: Mapping[str, Any]) -> "Structure":
        kinds = ("array", "list", "dict", "other")
        kind = checks.choice("state's structure", state["structure"], kinds)
        entries: Sequence[Any] = [] if kind == "array" else state["keys"]
        keys = [entry[0] if type(entry) is list else entry for entry in entries]
        children = [cls.from_described(e[1]) if type(e) is list else ARRAY for e in entries]
        form = {"dict": keys, "list": list}.get(kind)
        structure = ARRAY if kind == "array" else cls(kind, keys, children, form)
        if len(set(keys)) != len(keys) or structure.described()["keys"] != state["keys"]:
            raise ValueError("state's keys are not those of a nest of arrays")
        return structure


ARRAY = Structure("array")
