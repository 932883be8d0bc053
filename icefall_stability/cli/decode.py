"""Decode the dev and test parts greedily, and write their error rates to results.json.

  icefall-stability decode --work-dir work --epoch 20 --avg 5

The model's settings come from its checkpoint.
"""

from __future__ import annotations

import argparse

from ..recipe.flags import add_work_dir, needing_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_work_dir(parser, exp_dir=True)
    parser.add_argument("--epoch", type=int, metavar="N", help="(default: the last one trained)")
    parser.add_argument(
        "--avg",
        type=int,
        metavar="N",
        help="average so many epochs, up to that one (default: a third of them, at most 10)",
    )


def run(args: argparse.Namespace) -> int:
    with needing_extra():
        from ..recipe.decode import decode

    decode(args.work_dir, args.exp_dir, args.epoch, args.avg)
    return 0
