"""Imports run one way, as docs/architecture.md draws them."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ADAPTER = {"_control", "_optim"}
# Each subject may import these, and whatever they may.
RESTS_ON = {
    "migrations": set(),
    "_core": {"migrations"},
    "_compile": {"_core"},
    "ops": {"_compile"},
    "_stats": {"ops"},
    "_fused": {"ops"},
    "_control": {"_stats"},
    "_optim": {"_fused"},
    "logs": {"_control"},
    "cli": {"logs"},
    "torch": ADAPTER,
    **{name: {"torch"} for name in ("keras", "lightning", "transformers")},
    "__init__": ADAPTER,
    "__main__": {"cli"},
}
SOURCES = sorted(ROOT.glob("fastslope/**/*.py"))


def below(subject):
    return {subject}.union(*map(below, RESTS_ON[subject]))


def imported(path):
    """The dotted names in every import statement, those within functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def our_imports():
    for path in SOURCES:
        here = path.relative_to(ROOT / "fastslope").with_suffix("").parts
        yield from (
            (here, name[1:] or ["__init__"]) for name in imported(path) if name[0] == "fastslope"
        )


def test_a_subject_imports_only_those_below_it():
    assert [(here, there) for here, there in our_imports() if there[0] not in below(here[0])] == []


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_back_end_is_reached_only_through_its_device(kind):
    assert [
        (here, there) for here, there in our_imports() if kind in there and kind not in here
    ] == []


def test_no_test_imports_another():
    imports = [(path.name, name) for path in ROOT.glob("tests/**/*.py") for name in imported(path)]
    ours = [(path, name) for path, name in imports if name[0] == "tests"]
    assert [(path, name) for path, name in ours if name[1].startswith("test_")] == []


def test_work_on_the_cpu_loads_no_extra_and_nothing_of_cuda():
    code = """
import sys, numpy as np, fastslope as fs
optimizer = fs.SGD(np.ones(4), lr=0.25, momentum=0.9)
optimizer.step(np.ones(4))
fs.Autopilot(optimizer).step(1.0)
fs.fit([3.0, 2.0, 1.0])
print(*sys.modules)
"""
    command = [sys.executable, "-c", code]
    loaded = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    names = [name.split(".") for name in loaded.split()]
    assert not {"torch", "jax", "cupy", "matplotlib", "pandas", "polars", "ml_dtypes"} & {
        n[0] for n in names
    }
    assert [name for name in names if name[0] == "fastslope" and {"cuda", "gpu"} & set(name)] == []


def test_every_folder_is_installed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES}
    assert folders | {"fastslope.kernels"} == set(project["tool"]["setuptools"]["packages"])
