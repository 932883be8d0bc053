"""A program written against a release keeps working. Never regenerate a release's listing."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from .stored.interface import flags, instance, parameters

pytestmark = pytest.mark.library

RELEASED = json.loads((Path(__file__).parent / "stored" / "v1" / "interface.json").read_text())


def assert_takes_the_same_calls(function, released):
    now = parameters(function)
    by_position = [p[:2] for p in released if p[1].startswith("POSITIONAL")]
    assert [p[:2] for p in now[: len(by_position)]] == by_position
    kinds = {name: kind for name, kind, _ in now}
    for name, kind, _ in released:
        if kind.startswith("VAR"):
            assert kind in kinds.values()
        elif kind == "KEYWORD_ONLY":
            assert kinds.get(name) in (kind, "POSITIONAL_OR_KEYWORD"), name
    assert {p[0] for p in now if p[2]} <= {p[0] for p in released if p[2]}, "newly required"


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_released_name_is_still_there(path):
    released, (module, name) = RELEASED["names"][path], path.split(":")
    found = getattr(import_module(module), name)
    if "parameters" in released:
        assert name in getattr(import_module(module), "__all__", [name])
        assert_takes_the_same_calls(found, released["parameters"])
    if "bases" in released:
        assert set(released["bases"]) <= {base.__name__ for base in found.__mro__}
        example = instance(name)
        has = {*dir(found if example is None else example), *getattr(found, "__annotations__", ())}
        assert set(released["attributes"]) <= has
        for method, its_parameters in released["methods"].items():
            assert_takes_the_same_calls(getattr(found, method), its_parameters)


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_released_command_takes_the_same_flags(command):
    released, now = RELEASED["commands"][command], flags(command)
    assert set(released) <= set(now)
    widened = {None: (None, "?", "+", "*"), "+": ("+", "*"), "?": ("?", "*")}
    for name, (words, choices, _) in released.items():
        assert now[name][0] in widened.get(words, (words,)), name
        assert now[name][1] is None or set(choices or [None]) <= set(now[name][1]), name
    required = [{name for name in listing if listing[name][2]} for listing in (now, released)]
    assert required[0] <= required[1]
