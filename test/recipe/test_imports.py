"""The recipe and the selftest stand for users' scripts, so they use nothing that those cannot."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import icefall_stability
from icefall_stability import testing

PUBLIC = {
    "icefall_stability.__version__",
    *(f"icefall_stability.{name}" for name in icefall_stability.__all__),
    *(f"icefall_stability.testing.{name}" for name in testing.__all__),
}
ROOT = Path(icefall_stability.__file__).parent
FILES = sorted([*ROOT.glob("recipe/*.py"), *ROOT.glob("selftest/*.py")])


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            module = resolve_name(module, f"icefall_stability.{path.parent.name}")
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_only_public_names_are_imported(path):
    ours = {name for name in imported_names(path) if name.startswith("icefall_stability.")}
    own = f"icefall_stability.{path.parent.name}."
    assert {name for name in ours if not name.startswith(own)} <= PUBLIC
