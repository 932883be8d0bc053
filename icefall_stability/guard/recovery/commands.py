"""Tell one training command from another by the settings that it puts into ``params``."""

from __future__ import annotations

import hashlib
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from ...files import read_stored
from ..config import FLAG_PREFIX
from ..params import PLAIN

COMMAND_LINE = "command line"
"""Its key among the settings."""

_NO_SETTING = re.compile(
    rf"^({FLAG_PREFIX}|best_|cur_|master_|local_rank$|batch_idx_|(train|valid)_loss$|exp_dir$)"
    r"|(^|_)(port|job_?id|host(name)?)$"
)
"""Entries that differ between two starts of one run."""
_STARTS = {"start_batch": 0, "start_epoch": 1}
"""icefall's flags for where to begin, each with the highest value that asks for nothing."""
_NAMES_TOKENS = re.compile(r"token|bpe|lang|lexicon|vocab")
_TOKEN_FILES = ("tokens.txt", "bpe.model")
"""Those that are looked for in a folder, such as ``--lang-dir``."""
_LIST, _CONTENT = " (list)", " (content)"


def plain_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a script's ``params``, or of a checkpoint's entries, which hold the same."""
    settings = {}
    for key, value in params.items():
        if _NO_SETTING.search(str(key)):
            continue
        if isinstance(value, PLAIN):
            settings[key] = str(value) if isinstance(value, PurePath) else value
        elif isinstance(value, (list, tuple)) and all(isinstance(item, PLAIN) for item in value):
            settings[f"{key}{_LIST}"] = str(list(map(str, value)))
    return settings


def identify(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with the content of the token files that they name, and the command's words."""
    found = dict(settings)
    for key, value in settings.items():
        if isinstance(value, str) and value and _NAMES_TOKENS.search(str(key)):
            paths = [Path(value), *(Path(value, name) for name in _TOKEN_FILES)]
            if checksums := list(filter(None, map(_checksum, paths))):
                found[f"{key}{_CONTENT}"] = " ".join(checksums)
    flags = (word[2:].partition("=")[0] for word in sys.argv if word.startswith("--"))
    if any(flag.replace("-", "_") in settings for flag in flags):  # so they are the script's
        found[COMMAND_LINE] = shlex.join(sys.argv)
    return found


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that differs.

    A command that names no start is the same as one that was told where to start.

    >>> differences({"base_lr": 0.045, "start_batch": 4000}, {"base_lr": 0.04, "start_batch": 0})
    {'base_lr': (0.045, 0.04)}
    """
    keys = {*old, *new} - {COMMAND_LINE}
    if COMMAND_LINE in new and old.get(COMMAND_LINE) == new[COMMAND_LINE]:
        # The script may make settings anew at each start, such as an ID.
        keys = {key for key in keys if str(key).endswith(_CONTENT)}
    if all((new.get(key) or 0) <= most for key, most in _STARTS.items()):
        keys -= set(_STARTS)
    # Runs stored at version 2 have no record of these two kinds.
    keys -= {key for key in keys - set(old) if str(key).endswith((_LIST, _CONTENT))}
    pairs = {key: (old.get(key), new.get(key)) for key in sorted(keys, key=str)}
    return {key: (was, now) for key, (was, now) in pairs.items() if repr(was) != repr(now)}


def only_adds_epochs(changed: Mapping[str, tuple[Any, Any]]) -> bool:
    was, now = changed.get("num_epochs", (None, None))
    return len(changed) == 1 and isinstance(was, int) and isinstance(now, int) and now > was


def in_words(changed: Mapping[str, tuple[Any, Any]]) -> str:
    return "; ".join(f"{key} was {was!r}, and is {now!r}" for key, (was, now) in changed.items())


def _checksum(path: Path) -> str | None:
    try:
        content = read_stored(path, Path.read_bytes)
    except OSError:  # it is a folder, or the setting is no path at all
        return None
    return hashlib.sha256(content).hexdigest()[:12]
