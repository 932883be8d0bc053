"""Find cut manifests and read their lines. Nothing here waits for lhotse's import."""

from __future__ import annotations

import gzip
import io
import json
import os
from collections.abc import Container, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from ...err import InputError
from ...files import CutOff, atomic_write, read_lines
from ..nesting import may_be_too_deep, parse_json
from .shar import shar_fields, shards_in

_PATIENCE = 100  # lines without a cut, after which the file is taken for something else
_MOST_LINES = 100_000_000
_MOST_BLANK_LINES = 100_000  # in a row
_LARGEST_ARRAY = 1_000_000_000  # characters; unlike JSON lines, an array is read whole


def open_manifests(paths: Sequence[str]) -> list[Manifest]:
    """Each file once. Raises InputError for one that holds no cuts, or is past the limits."""
    files = [file for path in paths for file in shards_in(path) or [path]]
    manifests = [Manifest(path) for path in {Path(f).resolve(): f for f in files}.values()]
    for manifest in manifests:
        manifest.check_usable()
    return manifests


class Manifest:
    """One ``.jsonl`` or ``.json`` file of cuts, compressed or not."""

    def __init__(self, path: str) -> None:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise InputError(
                f"{path} is neither a file nor a Shar folder; name manifests, such as"
                " cuts_train.jsonl.gz."
            )
        self.path = path
        self.shar = shar_fields(path)
        self.corpus = str(Path(path).parent) if self.shar else path
        """The same for all manifests whose cuts are known to share batches."""
        self.num_lines = 0
        self.has_blank_lines = self.is_array = False
        self.damage: str | None = None
        """Why the file ended early, if it did."""

    def check_usable(self) -> None:
        """Read the file through, and count its lines."""
        reasons, found = [], False
        for number, text in self.lines():
            self.num_lines = number
            if may_be_too_deep(text):
                with suppress(json.JSONDecodeError):
                    parse_json(text, f"{self.path}:{number}")
            if not found:
                try:
                    found = bool(parse_fields(text))
                except ValueError as error:
                    reasons.append(f"line {number}: {error}")
                if len(reasons) == _PATIENCE:
                    break
        if not found:
            reason = reasons[0] if reasons else self.damage or "it is empty"
            raise InputError(f"{self.path} holds no lhotse cuts in JSON: {reason}.")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each cut's number and JSON. In a JSON array the number is the cut's place."""
        lines, first = read_lines(self.path, "surrogateescape"), True
        blank_lines = 0
        try:
            for number, line in enumerate(lines, 1):
                line = line.strip(" \t\ufeff")  # concatenated files have a BOM in mid-file
                blank_lines = 0 if line else blank_lines + 1
                if number > _MOST_LINES or blank_lines > _MOST_BLANK_LINES:
                    raise InputError(
                        f"{self.path} is past the limit of {_MOST_LINES:,} lines, or of"
                        f" {_MOST_BLANK_LINES:,} blank ones in a row. Split it, or remove those."
                    )
                if not line:
                    self.has_blank_lines = True
                elif first and line.startswith("["):
                    self.is_array = True
                    yield from self._array(chain([""] * (number - 1), [line], lines))
                else:
                    first = False
                    yield number, line
        except CutOff as error:
            self.damage = str(error)

    def lhotse_opens_it(self) -> bool:
        """lhotse takes plain UTF-8 without blank lines, in just the form that the name says."""
        from lhotse.serialization import open_best

        if (".json" if self.is_array else ".jsonl") not in Path(self.path).suffixes:
            return False
        try:
            with open_best(self.path) as file:
                return file.read(1) != "\ufeff" and not self.has_blank_lines
        except (OSError, EOFError, ValueError):
            return False

    def _array(self, lines: Iterator[str]) -> Iterator[tuple[int, str]]:
        whole = io.StringIO()
        try:
            for line in lines:
                whole.write(line + "\n")
                if whole.tell() > _LARGEST_ARRAY:
                    raise InputError(
                        f"{self.path} is past the limit of {_LARGEST_ARRAY:,} characters for a JSON"
                        " array; save it as .jsonl."
                    )
            cuts = parse_json(whole.getvalue(), self.path)
        except MemoryError:
            raise InputError(f"{self.path} does not fit in memory; save it as .jsonl.") from None
        except json.JSONDecodeError as error:
            raise InputError(f"{self.path}:{error.lineno}: not valid JSON: {error.msg}.") from None
        for number, cut in enumerate(cuts, 1):
            yield number, json.dumps(cut, ensure_ascii=False)

    @property
    def clean_path(self) -> Path:
        """Where the cleaned copy goes.

        >>> Manifest("data/cuts_sp0.9.jsonl.gz").clean_path.name
        'cuts_sp0.9.clean.jsonl.gz'
        """
        path = Path(self.path)
        stem = path.name.removesuffix(".gz").removesuffix(".jsonl").removesuffix(".json")
        return path.with_name(f"{stem}.clean.jsonl{'.gz' if path.suffix == '.gz' else ''}")

    def write_clean(self, dropped: Container[int]) -> None:
        """Copy all lines but those numbered in ``dropped``. It appears whole or not at all."""
        target = self.clean_path
        try:
            with atomic_write(target) as file:
                packed = target.suffix == ".gz"
                with gzip.GzipFile("", "wb", 4, file) if packed else nullcontext(file) as out:
                    for number, line in self.lines():
                        if number not in dropped:
                            out.write(line.encode(errors="backslashreplace") + b"\n")
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}.") from None


def parse_fields(line: str) -> dict[str, Any]:
    """Raises ValueError, with the reason, if the line is not a cut.

    >>> parse_fields('{"id": "a", "sources": []}')
    Traceback (most recent call last):
    ValueError: this is a recording, not a cut; `lhotse cut simple` makes cuts
    """
    try:
        if not line.isascii():
            line.encode()
        cut = json.loads(line)
    except UnicodeEncodeError:
        raise ValueError("not UTF-8 text; convert the file with iconv") from None
    except json.JSONDecodeError as error:
        if "\0" in line[:2]:
            raise ValueError("UTF-16 without a byte order mark; convert it with iconv") from None
        raise ValueError(f"not valid JSON at column {error.colno} ({error.msg})") from None
    if not isinstance(cut, dict):
        raise ValueError("not a JSON object")
    for key, name in (("sources", "recording"), ("recording_id", "supervision or features")):
        if key in cut:
            raise ValueError(f"this is a {name}, not a cut; `lhotse cut simple` makes cuts")
    if "type" not in cut and "supervisions" not in cut:
        raise ValueError("not a cut: it has neither a type nor supervisions")
    return cut
