"""The manual's examples run as they are written."""

import ast
import doctest
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastslope as fs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]* -->\n)?```python\n(.*?)```", re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_blocks_run_and_links_resolve(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    code = "\n".join(block for not_run, block in BLOCK.findall(text) if not not_run)
    needed = re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)
    for module in needed + ["polars"] * ("logs" in code):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    exec(compile(code, str(page), "exec"), {"__name__": "example"})


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted(ROOT.glob("fastslope/**/*.py"))
        if b">>> " in path.read_bytes()
    ],
)
def test_docstrings(module):
    """A module of an extra that is not installed is skipped."""
    module, runner = pytest.importorskip(module), doctest.DocTestRunner()
    # doctest's own finder would pass over public classes, which name the package as their module.
    for node in ast.walk(ast.parse(Path(module.__file__).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text, name = ast.get_docstring(node) or "", getattr(node, "name", module.__name__)
            runner.run(doctest.DocTestParser().get_doctest(text, vars(module), name, None, 0))
    assert runner.failures == 0 < runner.tries


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in fs.__all__ if not re.search(rf"`{name}\b", reference)] == []


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "docs" / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_the_digits_run_is_rescued(tmp_path):
    output = run_example("train_digits.py", "--plot", tmp_path / "digits.png")
    assert re.search(r"(?s): rollback: .*: drop: .*: stop: ", output)
    assert float(re.search(r"held-out accuracy ([\d.]+)%", output)[1]) > 96
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


def test_the_compiled_loop_takes_the_same_steps_as_the_plain_one():
    output = run_example("train_compiled.py")
    plain, compiled = re.findall(r"([\d,]+) steps to a median loss of ([\d.]+)", output)
    assert plain == compiled
    assert re.search(r"(?s): drop: .*: stop: ", output)


def test_the_illustration(tmp_path):
    output = run_example("slope_probabilities.py", tmp_path / "slopes.png")
    found = [float(p) for p in re.findall(r"p_decreasing = ([\d.]+)", output)]
    assert found == pytest.approx([0, 1, 0, 1], abs=0.05)
