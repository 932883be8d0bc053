"""Train the same faulty run without and with the guard, and show the two side by side.

A small DeepSpeech2 learns synthetic speech. First a layer dies while the loss stays finite;
then base_lr is far too high and a cut has NaN features. It takes a minute or two on a CPU, and
downloads nothing.
"""

from __future__ import annotations

import argparse
import shlex
import tempfile
from pathlib import Path

from ..recipe.flags import needing_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", type=Path, metavar="DIR", help="keep the data, logs and models in DIR/demo"
    )


def run(args: argparse.Namespace) -> int:
    with needing_extra():
        from ..recipe.demo import demo
        from ..recipe.log import logging_to

    with tempfile.TemporaryDirectory() as scratch, logging_to(console=False):
        folder = (args.work_dir or Path(scratch)) / "demo"
        survived = demo(folder)
    if args.work_dir:
        print(f"\nLook closer: icefall-stability doctor {shlex.quote(str(folder / 'exp'))}")
    return 0 if survived else 1
