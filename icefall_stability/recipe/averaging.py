"""The model that a run ends with: the average of its last epochs."""

from __future__ import annotations

import logging
import re
from pathlib import Path

from .. import InputError, average_checkpoints, load_checkpoint, load_latest_checkpoint
from .corpus import Corpus
from .models import build_model
from .progress import saved_settings
from .recognizer import Recognizer
from .settings import Settings
from .tokens import load_tokenizer


def load_average(corpus: Corpus, paths: list[Path]) -> Recognizer:
    """The average of these checkpoints, on the CPU."""
    last = load_checkpoint(paths[-1])
    if last.get("finetune_ckpt"):
        corpus = corpus.with_tokens_of(paths[-1].parent)
    tokenizer = load_tokenizer(corpus.tokenizer)
    settings = Settings(**saved_settings(last, corpus))
    model = build_model(settings, tokenizer.get_piece_size())
    logging.info(f"Using the average of {', '.join(path.name for path in paths)}")
    model.load_state_dict(average_checkpoints(paths))
    return Recognizer(model, tokenizer, settings, corpus.has_words)


def epoch_files(exp_dir: Path, epoch: int | None = None, avg: int | None = None) -> list[Path]:
    """The epoch files to average, oldest first. A rollback can have left gaps among them."""
    matches = (re.fullmatch(r"epoch-(\d+)\.pt", path.name) for path in exp_dir.glob("epoch-*.pt"))
    saved = sorted(int(match[1]) for match in matches if match)
    if epoch is None:
        # Not simply the highest: --start-epoch can have left those of an earlier try behind.
        latest = load_latest_checkpoint(exp_dir) or {}
        done = latest.get("progress", {}).get("epochs_done", max(saved, default=0))
        epoch = max((number for number in saved if number <= done), default=None)
    if epoch is None:
        raise InputError(f"{exp_dir} has no finished epoch. First run `train`, or stage 3.")
    if epoch not in saved:
        raise InputError(f"There is no {exp_dir / f'epoch-{epoch}.pt'}. Saved epochs: {saved}.")
    saved = [number for number in saved if number <= epoch]
    if avg is None:
        avg = min(max(len(saved) // 3, 1), 10)
    if not 1 <= avg <= len(saved):
        raise InputError(f"--avg is {avg}; give 1 to {len(saved)}, the epochs saved up to {epoch}.")
    return [exp_dir / f"epoch-{number}.pt" for number in saved[-avg:]]
