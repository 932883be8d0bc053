"""The first stage: fetch or read a corpus, and write its manifests, features and tokens."""

from __future__ import annotations

import http.client
import logging
import random
import tarfile
from pathlib import Path
from typing import Any

from lhotse import MonoCut, load_manifest_lazy
from lhotse.recipes.librispeech import download_librispeech
from lhotse.recipes.thchs_30 import download_thchs_30

from .. import InputError, sole_writer
from .corpus import DOWNLOADS, SYNTHETIC, Corpus, Part
from .features import store_features
from .layouts import read_noise, read_thchs30
from .log import logging_to
from .parts import Parts, has_listing, read_parts, role_of, split
from .sources import Commands
from .synthetic import write_synthetic_corpus
from .tokens import load_tokenizer, train_tokenizer, unspellable

_SYNTHETIC_UTTERANCES = 600


def prepare(
    work_dir: Path,
    source: Path | str | None = None,
    *,
    layout: str | None = None,
    vocab_size: int | None = None,
    speed_perturb: bool | None = None,
    musan_dir: Path | None = None,
    allow_commands: bool = False,
    console: bool = True,
) -> Corpus:
    """Prepare ``source`` under ``<work_dir>/data``, unless that has been done.

    Args:
      source: A folder as a ``Path``, or a corpus's name. None is the work dir's own corpus, or
        else synthetic speech. A folder with no training part is added to the work dir's own
        corpus, to be decoded by its model.
      layout: ``"librispeech"`` or ``"thchs30"``. None is the work dir's own, or else the first.
      vocab_size: BPE pieces, or 0 for characters. None fits the corpus.
      speed_perturb: Whether to add copies at 0.9 and 1.1 times the speed. None fits the corpus.
      musan_dir: Recordings to mix into the training speech.
      allow_commands: Whether to run the shell commands that the corpus gives in place of files.
      console: Whether to log to standard error.
    """
    work_dir = work_dir.resolve()
    commands = Commands(allow_commands, work_dir / "data" / "audio")
    if isinstance(source, Path):
        if not source.is_dir():
            raise InputError(f"--corpus-dir {source} is not a folder. Check the path.")
        source = str(source.resolve())
    with logging_to(console=console), sole_writer(work_dir / "data"):
        corpus = Corpus.find(work_dir)
        if corpus is None:
            layout = layout or "librispeech"
            corpus = _create(
                work_dir, source or SYNTHETIC, layout, vocab_size, speed_perturb, commands
            )
        else:
            _check_unchanged(
                corpus, layout=layout, vocab_size=vocab_size, speed_perturb=speed_perturb
            )
            if not corpus.is_intact():
                corpus = _create_again(corpus, commands)
            else:
                logging.info(f"Using {work_dir / 'data'}; delete it to read the corpus anew.")
            if source and source not in {part.source for part in corpus.parts.values()}:
                _add_test_corpus(corpus, source, commands)
        if musan_dir is not None:
            _add_noise(corpus, str(musan_dir.resolve()))
        corpus.save()
        _describe(corpus)
    return corpus


def _describe(corpus: Corpus) -> None:
    for name, part in corpus.parts.items():
        logging.info(f"{name}: {part.cuts} cuts, {part.seconds / 3600:.2f} h")
    tokens = f"up to {corpus.vocab_size} BPE pieces" if corpus.vocab_size else "characters"
    logging.info(
        f"Prepared {corpus.source}. Tokens: {tokens}. Speed copies: {corpus.speed_perturb}"
    )
    tokenizer = load_tokenizer(corpus.tokenizer)
    for name in corpus.names("dev", "test"):
        if found := unspellable(tokenizer, load_manifest_lazy(corpus.manifest(name))):
            logging.warning(
                f"In {name}, {found} The tokens come from the training text, so the model will get"
                " these words wrong."
            )


def _create(
    work_dir: Path,
    source: str,
    layout: str,
    vocab_size: int | None,
    speed_perturb: bool | None,
    commands: Commands,
) -> Corpus:
    layout = DOWNLOADS[source][0] if source in DOWNLOADS else layout
    train, others = split(_read(work_dir, source, layout, commands))
    if not train or "dev" not in map(role_of, others):
        raise InputError(
            f"{source} has nothing to train on: no train* part with two or more utterances."
            " To decode it, first train on another corpus, then give this --corpus-dir together"
            " with the --work-dir of that run."
        )
    hours = sum(cut.duration for cut in train) / 3600
    if vocab_size is None:
        vocab_size = 500 if layout == "librispeech" and hours >= 0.5 else 0
    if speed_perturb is None:
        speed_perturb = source != SYNTHETIC
    corpus = Corpus(work_dir, source, layout, hours, vocab_size, speed_perturb, str(work_dir))
    texts = [cut.supervisions[0].text or "" for cut in train]
    train_tokenizer(texts, corpus.tokenizer, vocab_size, spaces=corpus.has_words)
    if speed_perturb:
        train += [cut.perturb_speed(factor) for factor in (0.9, 1.1) for cut in train]
    for name, cuts in others.items():
        _store(corpus, name, role_of(name) or "test", source, cuts)
    _store(corpus, "train", "train", source, train)
    return corpus


def _create_again(old: Corpus, commands: Commands) -> Corpus:
    logging.info(f"{old.work_dir} has moved or lost files: computing the features again.")
    corpus = _create(
        old.work_dir, old.source, old.layout, old.vocab_size, old.speed_perturb, commands
    )
    for name, part in old.parts.items():
        if part.role == "noise":
            _add_noise(corpus, part.source)
        elif name not in corpus.parts and part.source != old.source:
            _add_test_corpus(corpus, part.source, commands)
    return corpus


def _check_unchanged(corpus: Corpus, **asked: Any) -> None:
    for key, value in asked.items():
        if value is not None and value != getattr(corpus, key):
            raise InputError(
                f"{corpus.work_dir} was prepared with --{key.replace('_', '-')}"
                f" {getattr(corpus, key)}. For {value}, give another --work-dir."
            )


def _add_test_corpus(corpus: Corpus, source: str, commands: Commands) -> None:
    is_folder = Path(source).is_absolute()
    parts = _read(corpus.work_dir, source, corpus.layout, commands) if is_folder else None
    if parts is None or "train" in map(role_of, parts):
        raise InputError(
            f"{corpus.work_dir} was made for another corpus, {corpus.source}. Give a new"
            f" --work-dir for {source}, or delete that one. To score its model on {source},"
            " give only parts whose names start with test."
        )
    for part, cuts in parts.items():
        name = f"{Path(source).name}-{part}"
        while name in corpus.parts:
            name += "+"
        _store(corpus, name, "test", source, cuts)


def _add_noise(corpus: Corpus, source: str) -> None:
    if "noise" not in corpus.parts or corpus.parts["noise"].source != source:
        cuts = read_noise(Path(source))
        corpus.parts.pop("noise", None)
        corpus.save()  # the old noise's archives are about to be overwritten
        _store(corpus, "noise", "noise", source, cuts)


def _store(corpus: Corpus, name: str, role: str, source: str, cuts: list[MonoCut]) -> None:
    logging.info(f"Computing the features of {name}")
    archives = Path(corpus.prepared_in, "data", "fbank", f"feats_{name}")
    random.Random(0).shuffle(cuts)
    store_features(cuts, corpus.manifest(name), archives)
    corpus.parts[name] = Part(role, source, len(cuts), sum(cut.duration for cut in cuts))


def _read(work_dir: Path, source: str, layout: str, commands: Commands) -> Parts:
    root, only = Path(source), DOWNLOADS[source][1] if source in DOWNLOADS else ()
    if source == SYNTHETIC:
        root = work_dir / "download" / SYNTHETIC
        write_synthetic_corpus(root, layout, _SYNTHETIC_UTTERANCES)
    elif source in DOWNLOADS:
        root = _download(source, work_dir / "download")
    elif not root.is_dir():
        raise InputError(f"The corpus {source} is gone. Put it back, or give a new --work-dir.")
    if layout != "thchs30":
        return read_parts(root, commands, only)
    if not has_listing(root):
        return read_thchs30(root)
    parts = read_parts(root, commands)
    for supervision in (cut.supervisions[0] for cuts in parts.values() for cut in cuts):
        supervision.text = (supervision.text or "").replace(" ", "")
    return parts


def _download(name: str, target: Path) -> Path:
    layout, parts = DOWNLOADS[name]
    try:
        if layout == "thchs30":
            return download_thchs_30(target)
        return download_librispeech(target, dataset_parts=parts)
    except (OSError, EOFError, http.client.HTTPException, tarfile.TarError) as error:
        archives = [f"{part}.tar.gz" for part in parts] or ["data_thchs30.tgz"]
        raise InputError(
            f"Could not download and unpack {name} into {target} ({error}). Check the network"
            f" and the free disk, and run again to go on. Offline, fetch {', '.join(archives)}"
            " from openslr.org elsewhere, unpack, and give the folder as --corpus-dir."
        ) from None
