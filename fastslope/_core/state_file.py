"""Checkpoints: several objects in one file, written atomically and read without pickle."""

import json
import math
import os
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from fastslope._core.atomic import uninterrupted
from fastslope._core.state import Stateful, together
from fastslope.migrations import FORMAT, check_format

_TREE = "fastslope.json"
_ARRAY = "$array"


def save(path: str | os.PathLike[str], /, **objects: Stateful) -> None:
    """Writes the objects' state under the names given. The old file stays until the new is whole.

    The file is a zip archive of one JSON tree and the .npy arrays that it refers to.
    """
    _check_objects(objects)
    arrays: list[np.ndarray] = []

    def refer(array: np.ndarray) -> dict[str, int]:
        arrays.append(array)
        return {_ARRAY: len(arrays) - 1}

    states = {name: item.state_dict() for name, item in objects.items()}
    tree = json.dumps({"format": FORMAT, "objects": states}, default=refer)
    target = Path(path).resolve()  # a link keeps pointing at the checkpoint
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        with open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_TREE, tree)
                for index, array in enumerate(arrays):
                    with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, np.asarray(array), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], /, **objects: Stateful) -> None:
    """Restores the named objects in place: all of them, or none if anything does not fit."""
    _check_objects(objects)
    states = _read(path)
    commits = []
    for name, item in objects.items():
        if name not in states:
            raise ValueError(f"{path} holds no object named {name!r}, only {', '.join(states)}")
        try:
            commits.append(item._checked(states[name]))
        except ValueError as error:
            raise ValueError(f"cannot load {name!r} from {path}: {error}") from error
    uninterrupted(together(*commits))()


def _check_objects(objects: dict[str, Stateful]) -> None:
    if not objects:
        raise ValueError("name at least one object, as in (path, optimizer=optimizer)")
    for name, item in objects.items():
        if not isinstance(item, Stateful):
            raise TypeError(
                f"{name} must be a fastslope object, got {type(item).__name__}; "
                "an optimizer's state already includes its weights"
            )


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    def resolve(node: dict[str, Any]) -> Any:
        return _read_array(archive, f"{node[_ARRAY]}.npy") if node.keys() == {_ARRAY} else node

    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                tree = json.loads(archive.read(_TREE), object_hook=resolve)
            version, states = tree["format"], dict(tree["objects"])
        except MemoryError:
            raise
        except Exception as error:  # damage surfaces as a dozen types, from three parsers
            raise ValueError(
                f"{path} is not a fastslope state file, or is truncated or damaged: {error}"
            ) from error
    check_format(str(path), version)
    return states


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Takes no more memory than the member holds, whatever its header declares."""
    with archive.open(name) as member:
        short = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(
            member
        )
        held = archive.getinfo(name).file_size - member.tell()
        if math.prod(shape) * dtype.itemsize != held:
            raise ValueError(f"{name} declares {dtype} of shape {shape}, but holds {held:,} bytes")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)  # whose end verifies the checksum
