"""Train DeepSpeech2 or Zipformer on a prepared work dir, with the guard on.

  icefall-stability train --work-dir work --world-size 2
  torchrun --nproc-per-node 2 --max-restarts 3 -m icefall_stability train --work-dir work

The same command goes on with an unfinished run. To go on with other settings, add
--guard-continue 1; a setting that you leave out keeps its value from the run so far. In a new run,
those marked * are fitted to the corpus and printed.
"""

from __future__ import annotations

import argparse
from dataclasses import fields

from .. import GuardConfig, InputError
from ..flags import add_field
from ..recipe.flags import add_work_dir, needing_extra
from ..recipe.settings import Settings, check_flags, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_work_dir(parser, exp_dir=True)
    for name, summary in {
        "--world-size": "start so many processes, one a GPU (default: 1)",
        "--start-epoch": "go on from epoch-<N-1>.pt and not from the latest; 1 starts anew",
        "--start-batch": "go on from checkpoint-<N>.pt and not from the latest",
        "--overfit": "only learn N utterances by heart, and say whether the loss reaches zero",
    }.items():
        parser.add_argument(name, type=int, metavar="N", help=summary)
    parser.add_argument("--check-flags", action="store_true", help="check the flags and exit")
    group = parser.add_argument_group("settings")
    for spec in fields(Settings):
        add_field(group, flag(spec.name), spec)
    GuardConfig.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    flags = {spec.name: getattr(args, spec.name) for spec in fields(Settings)}
    given = {name: value for name, value in flags.items() if value is not None}
    check_flags(given)
    if args.world_size is not None and args.world_size < 1:
        raise InputError(f"--world-size is {args.world_size}; give 1 or more.")
    if args.overfit is not None and (args.world_size or 1) > 1:
        raise InputError("--overfit runs on one process. Leave out --world-size.")
    if args.overfit is not None and args.finetune_ckpt:
        raise InputError("--overfit trains a new model. Leave out --finetune-ckpt.")
    if args.check_flags:
        return 0
    with needing_extra():
        from ..recipe.overfit import overfit
        from ..recipe.train import train

    if args.overfit is not None:
        return 0 if overfit(args.work_dir, args.overfit, **given) else 1
    train(
        args.work_dir,
        args.exp_dir,
        world_size=args.world_size,
        start_epoch=args.start_epoch,
        start_batch=args.start_batch,
        **given,
        **{name: value for name, value in vars(args).items() if name.startswith("guard_")},
    )
    return 0
