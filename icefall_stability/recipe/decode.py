"""Decode the dev and test parts, and store the results as icefall does."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lhotse import load_manifest_lazy
from tqdm import tqdm

from . import ranks
from .averaging import epoch_files, load_average
from .corpus import SYNTHETIC, Corpus
from .files import write_json
from .log import logging_to
from .recognizer import Recognizer
from .scoring import Results, error_rate, write_results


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
        paths = epoch_files(exp_dir, epoch, avg)
    with logging_to(exp_dir / "greedy_search" / "log-decode"):
        return _score(corpus, exp_dir, paths)


def _score(corpus: Corpus, exp_dir: Path, paths: list[Path]) -> dict[str, float]:
    recognizer = load_average(corpus, paths)
    recognizer.model.to(ranks.device())
    rates = {}
    for part in corpus.names("dev", "test"):
        cuts = load_manifest_lazy(corpus.manifest(part))
        bar = tqdm(iter(cuts), f"Decoding {part}", corpus.parts[part].cuts, disable=None)
        results = recognize(recognizer, bar)
        name = f"{part}-{paths[-1].stem}-avg-{len(paths)}"
        write_results(exp_dir / "greedy_search", name, results)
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


def recognize(recognizer: Recognizer, cuts: Iterable[Any]) -> Results:
    """Decode every cut. One that is too short for the model counts as all deletions."""

    def units(text: str) -> list[str]:
        return text.split() if recognizer.has_words else list("".join(text.split()))

    return {
        cut.id: (units(cut.supervisions[0].text), units(recognizer.text([cut.load_features()])))
        for cut in cuts
    }
