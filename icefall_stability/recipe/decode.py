"""Greedy decoding of the dev and test parts, scored by kaldialign."""

from __future__ import annotations

import logging
import re
from collections import Counter
from pathlib import Path
from typing import Any

import kaldialign
import torch
from lhotse import CutSet, load_manifest_lazy
from tqdm import tqdm

from .. import InputError, atomic_write, average_checkpoints, load_latest_checkpoint
from . import ranks
from .corpus import SYNTHETIC, Corpus
from .data import plain_loader
from .files import write_json
from .log import logging_to
from .losses import model_inputs
from .models import build_model
from .progress import read_checkpoint, saved_settings
from .settings import Settings
from .tokens import BLANK, load_tokenizer
from .transducer import Transducer

Results = dict[str, tuple[list[str], list[str]]]
"""For each cut, the reference and the hypothesis, as words or characters."""

_SHORTEST = 0.1  # seconds; Zipformer's front end cannot take less


def decode(
    work_dir: Path, exp_dir: Path | None = None, epoch: int | None = None, avg: int | None = None
) -> dict[str, float]:
    """Write ``results.json`` and the transcripts, and return each part's error rate in percent.

    Args:
      epoch: The last epoch to use. None is the last one trained.
      avg: How many epochs to average. None is a third of them, and at most 10.
    """
    corpus, exp_dir = Corpus.load(work_dir), exp_dir or work_dir / "exp"
    ranks.take_resources()
    with logging_to(console=False):
        paths = _checkpoints(exp_dir, epoch, avg)
    with logging_to(exp_dir / "greedy_search" / "log-decode"):
        return _score(corpus, exp_dir, paths)


def _score(corpus: Corpus, exp_dir: Path, paths: list[Path]) -> dict[str, float]:
    settings = Settings(**saved_settings(read_checkpoint(paths[-1]), corpus))
    tokenizer = load_tokenizer(corpus.tokenizer)
    model = build_model(settings, tokenizer.get_piece_size())
    logging.info(f"Decoding with the average of {', '.join(path.name for path in paths)}")
    model.load_state_dict(average_checkpoints(paths))
    model.to(ranks.device())

    rates = {}
    for part in corpus.names("dev", "test"):
        cuts = load_manifest_lazy(corpus.manifest(part))
        with tqdm(total=corpus.parts[part].cuts, desc=f"Decoding {part}", disable=None) as bar:
            results = recognize(model, tokenizer, cuts, settings, corpus.has_words, bar)
        suffix = f"{part}-{paths[-1].stem}-avg-{len(paths)}.txt"
        _write_transcripts(exp_dir / "greedy_search" / f"recogs-{suffix}", results)
        rates[part], counts = error_rate(results)
        logging.info(f"[{part}] %{'WER' if corpus.has_words else 'CER'} {rates[part]:.2f} {counts}")
    summary = {
        "wer": rates,
        **({} if corpus.has_words else {"cer": rates}),
        "checkpoints": [path.name for path in paths],
        "corpus": corpus.source,
    }
    write_json(exp_dir / "results.json", summary)
    logging.info(f"Wrote {exp_dir / 'results.json'}")
    if corpus.source == SYNTHETIC:
        logging.info("These figures are for synthetic speech, and say nothing about real speech.")
    return rates


def recognize(
    model: Any, tokenizer: Any, cuts: CutSet, settings: Settings, words: bool, bar: Any = None
) -> Results:
    """Decode every cut. One that is too short for the model counts as all deletions."""
    units = str.split if words else lambda text: list("".join(text.split()))
    results: Results = {cut.id: (units(cut.supervisions[0].text), []) for cut in cuts}
    for batch in plain_loader(cuts.filter(_is_long_enough), settings):
        for cut, tokens in zip(batch["supervisions"]["cut"], greedy_search(model, batch)):
            results[cut.id][1].extend(units(tokenizer.decode(tokens)))
        if bar is not None:
            bar.update(len(batch["inputs"]))
    return results


def greedy_search(model: Any, batch: dict[str, Any]) -> list[list[int]]:
    model.eval()
    with torch.no_grad():
        if isinstance(model, Transducer):
            return model.greedy_search(*model_inputs(model, batch))
        log_probs, lengths = model(*model_inputs(model, batch))
    paths = (best[:length] for best, length in zip(log_probs.argmax(-1).cpu(), lengths.tolist()))
    return [[t for t in path.unique_consecutive().tolist() if t != BLANK] for path in paths]


def error_rate(results: Results) -> tuple[float, str]:
    """The rate in percent, and the counts as icefall prints them.

    >>> error_rate({"a": (["GO", "ON"], ["GO"]), "b": (["NO", "NO"], ["NO", "NO"])})
    (25.0, '[1 / 4, 0 ins, 1 del, 0 sub ]')
    """
    total: Counter[str] = Counter()
    for reference, hypothesis in results.values():
        edits = (
            kaldialign.edit_distance(reference, hypothesis)
            if reference
            else {"ins": len(hypothesis)}
        )
        total.update({kind: edits.get(kind, 0) for kind in ("ins", "del", "sub")})
    errors, length = sum(total.values()), sum(len(reference) for reference, _ in results.values())
    kinds = ", ".join(f"{count} {kind}" for kind, count in total.items())
    return round(100 * errors / max(length, 1), 2), f"[{errors} / {length}, {kinds} ]"


def _is_long_enough(cut: Any) -> bool:
    return cut.duration >= _SHORTEST


def _checkpoints(exp_dir: Path, epoch: int | None, avg: int | None) -> list[Path]:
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


def _write_transcripts(path: Path, results: Results) -> None:
    lines = (
        f"{name}:\tref={reference}\n{name}:\thyp={hypothesis}\n"
        for name, (reference, hypothesis) in sorted(results.items())
    )
    with atomic_write(path) as file:
        file.write("".join(lines).encode())
