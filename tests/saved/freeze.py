"""Writes a format's fixture, once: `python -m tests.saved.freeze FILE`, with its release installed.

Beside each run's state it keeps what that release observed, then and after going on.
"""

import contextlib
import importlib
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import fastslope as fs
from tests.saved import callbacks

RUNS = [
    *(f"core.{name}" for name in ("Streams", "Control", "Optimizers", "Averages", "Pilots")),
    *(f"torch.{name}" for name in ("Optimizers", "Scheduler", "Pilots")),
]
FRAMEWORKS = ["lightning", "transformers", "keras"]
SAVED_AT, END = 300, 400


def run_named(name):
    module, kind = name.split(".")
    return getattr(importlib.import_module(f"tests.saved.{module}"), kind)()


def trained(run):
    objects = run.make()
    for step in range(SAVED_AT):
        run.advance(objects, step)
    return objects


def continued(run, objects):
    if hasattr(run, "go_on"):
        return run.go_on(objects)
    return [[run.advance(objects, step) for step in range(SAVED_AT, END)], run.observe(objects)]


def state_dicts(objects):
    return {name: o.state_dict() for name, o in objects.items() if hasattr(o, "state_dict")}


def in_files(objects):
    """Those that `fs.save` takes: their states have a format."""
    return {
        name: objects[name] for name, state in state_dicts(objects).items() if "format" in state
    }


def results():
    from fastslope.logs import report

    losses = [3.0, 2.0, 1.0] + [1.0, 1.5] * 50
    return fs.fit(losses), fs.rolling_fit(losses, 5), report(losses, window=20)


def freeze():
    import torch

    for name in RUNS:
        run = run_named(name)
        objects, expected = trained(run), []
        torch.save(objects, f"{name}.pt")
        Path(f"{name}.pickle").write_bytes(pickle.dumps(objects))
        if name.startswith("torch"):
            torch.save(state_dicts(objects), f"{name}.dicts")
        else:
            Path(f"{name}.dicts").write_bytes(pickle.dumps(state_dicts(objects)))
        if in_files(objects):
            fs.save(f"{name}.state", **in_files(objects))
        expected += [run.observe(objects), continued(run, objects)]
        Path(f"{name}.expected").write_bytes(pickle.dumps(expected))
    for name in FRAMEWORKS:
        Path(name).mkdir()
        callback, _ = getattr(callbacks, name)(Path(name), resume=False)
        Path(f"{name}.pickle").write_bytes(pickle.dumps(callback))
        Path(f"{name}.dicts").write_bytes(pickle.dumps(callback.state_dict()))
    Path("results.pickle").write_bytes(pickle.dumps(results()))


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        freeze()
        shutil.make_archive(str(target).removesuffix(".tar.xz"), "xztar")
