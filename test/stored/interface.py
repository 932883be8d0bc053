"""Describe the public interface as plain data, in the form of ``v1/interface.json``."""

import argparse
import inspect
import tempfile
from importlib import import_module
from unittest import mock

import torch
from lhotse import CutSet
from lhotse.testing.dummies import dummy_cut

from icefall_stability.cli import main


def parameters(function):
    """Each parameter's name and kind, and whether it is required, in order."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in constructor, as of a plain exception
        return [["args", "VAR_POSITIONAL", False]]
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [[p.name, p.kind.name, p.default is p.empty and p.kind not in starred] for p in found]


def instance(name):
    """An object of each class that sets attributes which its class does not show."""
    package = import_module("icefall_stability")
    cuts, model = CutSet.from_cuts(map(dummy_cut, range(4))), torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    with tempfile.TemporaryDirectory() as exp_dir:
        makers = {
            "BatchShuffleSampler": lambda make: make(cuts, 2),
            "GradScaleTooSmallError": lambda make: make("message", 1e-6),
            "Guard": lambda make: make(model, optimizer, exp_dir=exp_dir),
            "StableBucketingSampler": lambda make: make(cuts, max_duration=2),
            "Step": lambda make: package.Guard(model, optimizer, exp_dir=exp_dir).step(
                torch.ones(1), lambda model, batch: model(batch).sum()
            ),
            "TrainingAborted": lambda make: make("message", None),
            "WarmupAnneal": lambda make: make(optimizer, 1),
        }
        return makers[name](getattr(package, name)) if name in makers else None


def flags(command):
    """For each flag or positional: how many words it takes, its choices, and if it is required."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            main([command] if command else [])
        except SystemExit:
            parser = parse.call_args.args[0]
    if command:
        (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
        parser = commands.choices[command]
    found = {}
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for name in action.option_strings or [f"positional {positionals.index(action) + 1}"]:
            found[name] = [action.nargs, action.choices and list(action.choices), action.required]
    return found
