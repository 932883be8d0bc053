"""The ``icefall-stability`` command.

Each subcommand is a module here with ``add_arguments(parser)`` and ``run(args) -> int``.
Its docstring is its help. It imports torch inside ``run``, if at all.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..err import InputError, StabilityError

_COMMANDS = {
    "demo": "train the same faulty run without and with the guard",
    "selftest": "rehearse each fault on this machine and its GPUs",
    "patch": "add the helpers, the sampler and the guard to an icefall recipe",
    "doctor": "say from a log or an exp dir whether a run is healthy, and why not",
    "check-data": "name the cuts in a manifest that would hurt a run",
    "prepare": "recipe: make manifests, features and tokens",
    "train": "recipe: train DeepSpeech2 or Zipformer with the guard on",
    "decode": "recipe: decode and score",
    "export": "recipe: write the trained model to one file, or as ONNX",
    "transcribe": "recipe: print the text of audio files",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand. Returns 0, 1 for a failure or findings, or 2 for unusable input."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="icefall-stability",
        description="Keep icefall training runs alive, and say what went wrong.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if words[:1] == [name]:
            module = import_module("." + name.replace("-", "_"), __name__)
            command.description = module.__doc__
            module.add_arguments(command)
    args = parser.parse_args(words)
    try:
        status = module.run(args)
        sys.stdout.flush()
        return status
    except (InputError, StabilityError) as error:
        print(f"icefall-stability {args.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:  # as in `doctor exp | head`; the flush at exit must not fail again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
