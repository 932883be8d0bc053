"""Tell which form a corpus has, and sort its utterances into training, dev and test parts."""

from __future__ import annotations

import logging
import random
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Callable

from lhotse import MonoCut

from .. import InputError
from .kaldi import read_kaldi
from .layouts import has_transcripts, read_librispeech_part
from .manifests import find_manifests, read_manifests
from .sources import Commands

Parts = dict[str, list[MonoCut]]
_Readers = dict[str, Callable[[], list[MonoCut]]]

WHOLE = "train-all"
"""The one part of a corpus that has no part names."""

_ROLES = {"train": "train", "dev": "dev", "valid": "dev", "test": "test", "eval": "test"}
_SPEED_COPY = re.compile(r"^sp[\d.]+-|_sp[\d.]+$")  # Kaldi's mark, and lhotse's


def role_of(part: str) -> str | None:
    """``train``, ``dev`` or ``test``, by how the part's name starts.

    >>> role_of("dev-clean-2"), role_of("books")
    ('dev', None)
    """
    return next((role for start, role in _ROLES.items() if part.lower().startswith(start)), None)


def read_parts(root: Path, commands: Commands, only: tuple[str, ...] = ()) -> Parts:
    """Read lhotse manifests, Kaldi data dirs or LibriSpeech's layout, in or just under ``root``."""
    if (root / "LibriSpeech").is_dir():
        root = root / "LibriSpeech"
    readers = {n: read for n, read in _find(root, commands).items() if not only or n in only}
    if not readers:
        raise InputError(
            f"{root} holds no corpus. It, or each folder in it, needs a Kaldi wav.scp and text;"
            " or lhotse's cuts, or recordings and supervisions, as .jsonl or .jsonl.gz; or"
            " <speaker>/<chapter>/ folders with audio files and a <name>.trans.txt."
        )
    if not any(map(role_of, readers)) and len(readers) > 1:
        readers = {_with_role_first(name): read for name, read in readers.items()}
    if not any(map(role_of, readers)):
        logging.info(f"No part of {root} is named train, dev or test, so it is read as a whole.")
        return {WHOLE: _distinct([cut for read in readers.values() for cut in read()])}
    for name in readers:
        if not role_of(name):
            logging.warning(f"Leaving out {name}: a part's name starts with train, dev or test.")
    return {name: _distinct(read()) for name, read in readers.items() if role_of(name)}


def has_listing(root: Path) -> bool:
    """Whether there is a Kaldi data dir or a lhotse manifest, in or just under ``root``."""
    folders = [root, *filter(Path.is_dir, root.iterdir())]
    return any((folder / "wav.scp").exists() or find_manifests(folder) for folder in folders)


def split(parts: Parts) -> tuple[list[MonoCut], Parts]:
    """The training utterances in a fixed random order, and the dev and test parts."""
    others = {name: cuts for name, cuts in parts.items() if role_of(name) != "train"}
    train = _distinct([cut for name in parts if name not in others for cut in parts[name]])
    scored = {_speech(cut) for cuts in others.values() for cut in cuts}
    unseen = [cut for cut in train if _speech(cut) not in scored]
    if len(unseen) < len(train):
        count = len(train) - len(unseen)
        logging.warning(f"Not training on {count} utterances that are in a dev or test part too.")
    train = unseen
    random.Random(0).shuffle(train)

    lacking = [] if "dev" in map(role_of, others) else ["dev"]
    if list(parts) == [WHOLE]:
        lacking.append("test")
    count = min(max(len(train) // 20, 1), 2000)
    for role in lacking:
        if len(train) > count:
            logging.info(f"There is no {role} part, so {count} training utterances are held out.")
            others[f"{role}-held-out"], train = train[:count], train[count:]
    return train, others


def _find(root: Path, commands: Commands) -> _Readers:
    """A function that reads each part, so that one which is left out is never opened."""
    readers = _listed_in(root, commands)
    if readers:
        return readers
    folders = [f for f in sorted(root.iterdir()) if f.is_dir() and not f.name.startswith(".")]
    for folder in folders:
        listed = _listed_in(folder, commands)
        if not listed and (role_of(folder.name) or has_transcripts(folder)):
            listed = {folder.name: partial(read_librispeech_part, folder)}
        for name, read in listed.items():
            readers[f"{name}-{folder.name}" if name in readers else name] = read
    has_parts = any(map(role_of, map(_with_role_first, readers)))
    if not has_parts and has_transcripts(root):
        return {root.name: partial(read_librispeech_part, root)}
    return readers


def _listed_in(folder: Path, commands: Commands) -> _Readers:
    if (folder / "wav.scp").exists():
        return {folder.name: partial(read_kaldi, folder, commands)}
    manifests = find_manifests(folder)
    return {name: partial(read_manifests, files, commands) for name, files in manifests.items()}


def _with_role_first(name: str) -> str:
    """
    >>> _with_role_first("an4_test"), _with_role_first("contest")
    ('test-an4_test', 'contest')
    """
    roles = filter(None, map(role_of, re.split(r"[-_. ]", name)))
    return "-".join([*list(roles)[:1], name])


def _distinct(cuts: list[MonoCut]) -> list[MonoCut]:
    """Each utterance once, under an ID of its own.

    Prepared corpora have subsets and speed copies beside the whole, and the recipe makes its own.
    """
    names = {cut.id for cut in cuts}
    originals = [
        cut
        for cut in cuts
        if not _SPEED_COPY.search(cut.id) or _SPEED_COPY.sub("", cut.id) not in names
    ]
    kept: dict[str, MonoCut] = {}
    for cut in {_speech(cut): cut for cut in originals}.values():
        while cut.id in kept:
            cut = replace(cut, id=f"{cut.id}+")
        kept[cut.id] = cut
    if len(kept) < len(cuts):
        logging.info(f"Leaving out {len(cuts) - len(kept)} repeats and speed copies of utterances.")
    return list(kept.values())


def _speech(cut: MonoCut) -> tuple:
    """Equal for two cuts of the same stretch of audio."""
    assert cut.recording is not None
    sources = tuple(source.source for source in cut.recording.sources)
    return sources, cut.channel, round(cut.start, 3), round(cut.duration, 3)
