"""Finds today's classes for the names in an old pickle."""

import functools
import importlib
import pickle
from typing import Any

# The modules of version 0.1.0 that defined public names, by the module that exports those.
_PUBLIC = {
    "fastslope": "autopilot averages counts divergence events flat optimizer rules running_quantile"
    " running_trend scheduler series state svrg trend",
    "fastslope.torch": "_ranks autopilot optimizers scheduler",
    "fastslope.logs": "_log _plot _read _report",
}
_EXPORTED_BY = {f"{home}.{old}": home for home, olds in _PUBLIC.items() for old in olds.split()}
_PUBLIC_MODULES = (
    *_PUBLIC,
    *(f"fastslope.{n}" for n in ["keras", "lightning", "ops", "transformers"]),
)


class Remnant:
    """Stands for an instance of a private class, and keeps whatever its pickle says about it."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Remnant":
        remnant = super().__new__(cls)
        remnant.arguments = arguments
        return remnant

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __getitem__(self, attribute: str) -> Any:
        return self.state[attribute]

    # The torch Autopilot held these two methods of a private object.
    def save(self) -> None: ...

    def restore(self) -> None: ...


@functools.cache
def _remnant_of(name: str) -> type[Remnant]:
    return type(name, (Remnant,), {})


class Unpickler(pickle.Unpickler):
    """Reads pickles of this release and of all earlier ones."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "fastslope":
            return super().find_class(module, name)
        module = _EXPORTED_BY.get(module, module)
        exported = importlib.import_module(module) if module in _PUBLIC_MODULES else None
        if not name.startswith("_") and hasattr(exported, name.partition(".")[0]):
            return super().find_class(module, name)
        return _remnant_of(name)
