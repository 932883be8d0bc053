"""The recipe is an example for users, so it may use nothing that they cannot."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import icefall_stability
from icefall_stability import testing

PUBLIC = {
    *(f"icefall_stability.{name}" for name in icefall_stability.__all__),
    *(f"icefall_stability.testing.{name}" for name in testing.__all__),
}
FILES = sorted((Path(icefall_stability.__file__).parent / "recipe").glob("*.py"))


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            module = resolve_name(module, "icefall_stability.recipe")
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_recipe_imports_public_names_only(path):
    ours = {name for name in imported_names(path) if name.startswith("icefall_stability.")}
    assert {name for name in ours if not name.startswith("icefall_stability.recipe.")} <= PUBLIC
