"""Write the averaged model, its tokens and its settings to one file that needs no work dir.

  icefall-stability export --work-dir work --output model.pt
  icefall-stability export --work-dir work --output onnx/model.onnx --onnx

`transcribe` and `train --finetune-ckpt` take the first. The second is for onnxruntime.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ..flags import add_flag
from ..recipe.flags import needing_extra
from . import decode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decode.add_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="to write")
    add_flag(parser, "--onnx", "bool", help="write a CTC model as ONNX, with tokens.txt beside it")


def run(args: argparse.Namespace) -> int:
    with needing_extra():
        from ..recipe.export import export

    export(args.work_dir, args.output, args.exp_dir, args.epoch, args.avg, bool(args.onnx))
    return 0
