"""Reading text, waiting for storage, and writing atomically."""

from __future__ import annotations

import bz2
import contextlib
import errno
import glob
import gzip
import io
import lzma
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Callable, TypeVar

import filetype
import webencodings

from .err import InputError

T = TypeVar("T")

LONGEST_LINE = 64_000_000
"""Characters. A cut of a ten-hour recording with word alignments has about ten million."""

FIRST_WAIT = 0.25
"""Seconds before storage is tried again. Each wait is twice the last."""
STORAGE_WAIT = 60.0
"""Seconds in all for storage that is away: enough for a remount, and well within NCCL's timeout."""
FILE_WAIT = 7.75
"""Seconds in all (five waits) for an I/O error on one file while others can be read."""

_BLOCK_BYTES = 1 << 16
# Python's own readers, as the faster ones behind xopen lose the last block of a cut-off file.
_DECOMPRESSORS: dict[str, Any] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_ABANDONED_AFTER = 3600.0
"""Seconds: a partial file that has not grown for so long was left by a killed process."""
_NOT_THE_STORAGE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EINVAL)
"""These say that there is no such file, or that its content is wrong."""
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""No wait mends these."""


class Unwritable(InputError):
    """A folder cannot be made, or takes no new file."""


class Unreadable(InputError):
    """The storage does not hand over a file. That says nothing against the file."""


class CutOff(InputError):
    """A file ends early or is damaged. The lines before that point have been read."""


def retry_io(work: Callable[[], T]) -> T:
    """Try again, with growing waits, while the storage is away. A missing file fails at once."""
    waited, outer = 0.0, sys.exc_info()[1]
    while True:
        try:
            return work()
        except Exception as error:
            cause = _storage_error(error, outer)
            if cause is None or cause.errno in _LASTING or waited >= STORAGE_WAIT:
                raise
        seconds = min(waited + FIRST_WAIT, STORAGE_WAIT - waited)
        time.sleep(seconds)
        waited += seconds


def read_stored(path: Path, read: Callable[[Path], T]) -> T:
    """``read(path)``, with :func:`retry_io`'s wait. If the storage still fails, raise Unreadable.

    So no caller can take a file that cannot be read for one that is missing or damaged.
    """
    outer = sys.exc_info()[1]
    try:
        return retry_io(lambda: read(path))
    except Exception as error:
        if (cause := _storage_error(error, outer)) is None:
            raise
        raise Unreadable(
            f"{path} cannot be read: {cause.strerror}. Mend the storage or the file's permissions,"
            " and run the same command again."
        ) from None


def list_folder(folder: Path) -> list[Path]:
    """Its entries, or none if it does not exist. Unlike ``glob``, this hides no error."""
    try:
        return sorted(folder / name for name in read_stored(folder, os.listdir))
    except (FileNotFoundError, NotADirectoryError):
        return []


def append_lines(path: Path, data: bytes) -> None:
    """Add whole lines to a file. If that fails, the file is left as it was."""
    with open(path, "ab+", buffering=0) as file:
        size = file.tell()
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            data = b"\n" + data
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def _storage_error(error: BaseException | None, outer: BaseException | None) -> OSError | None:
    """The error of the storage behind this one. ``zipfile`` hides such errors in its own.

    Args:
      outer: What the caller was handling already, which is no cause of this one.
    """
    while error is not None and error is not outer:
        if isinstance(error, OSError) and error.errno not in (None, *_NOT_THE_STORAGE):
            return error
        error = None if isinstance(error, Unreadable) else error.__cause__ or error.__context__
    return None


def read_text(path: str | Path) -> str:
    """A file in UTF-8, or in UTF-16 with a byte order mark. Others raise UnicodeDecodeError.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "ids.txt").write_text("utt-7", encoding="utf-16")  # as PowerShell does
    ...     read_text(f"{folder}/ids.txt")
    'utt-7'
    """
    return webencodings.decode(Path(path).read_bytes(), "utf-8", "strict")[0]


def read_lines(
    path: str | Path, errors: str = "replace", ignore: str = "", cut_mark: str = ""
) -> Iterator[str]:
    """The lines of a file of any size, compressed or not, or of ``-`` for standard input.

    Raises InputError at a line over ``LONGEST_LINE``, and CutOff where the file is damaged.

    Args:
      errors: What becomes of bytes that are not text, as in ``bytes.decode``.
      ignore: A character to leave out.
      cut_mark: Added to a last line that has no newline, and so may be cut off.

    >>> list(read_lines(__file__))[2]
    'from __future__ import annotations'
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, line, damage = 1, io.StringIO(), None
    try:
        for text in webencodings.iter_decode(_blocks(path), "utf-8", errors)[0]:
            if ignore and text == ignore * len(text):
                continue  # a hole in the file, over which replace() is slow
            first, *others = newlines.decode(text.replace(ignore, "")).split("\n")
            line.write(first)
            if line.tell() > LONGEST_LINE:
                raise InputError(
                    f"{path}:{number} is longer than {LONGEST_LINE:,} characters, the limit for a"
                    " line. Check that this is the right file, with one record on each line."
                )
            if others:
                yield line.getvalue()
                yield from others[:-1]
                number, line = number + len(others), io.StringIO()
                line.write(others[-1])
    except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        damage = CutOff(str(error))
    if line.tell():
        yield line.getvalue() + cut_mark
    if damage:
        raise damage


def _blocks(path: str | Path) -> Iterator[bytes]:
    with contextlib.ExitStack() as stack:
        try:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None
        decompress = _DECOMPRESSORS.get(filetype.guess_extension(raw.peek()))
        stream = stack.enter_context(decompress(raw)) if decompress else raw
        # read1, because read would lose all that it had gathered when it met the damage.
        yield from iter(lambda: stream.read1(_BLOCK_BYTES), b"")


@contextlib.contextmanager
def atomic_write(path: str | Path, *, sync: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that takes the place, and the mode, of ``path`` only once it is complete.

    Several writers may share a folder, and even a path: the last to finish wins.

    Args:
      sync: Wait for the disk, so that the file also outlives a power cut.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with atomic_write(f"{folder}/notes.txt") as file:
    ...         _ = file.write(b"whole")
    ...         os.path.exists(f"{folder}/notes.txt")
    ...     read_text(f"{folder}/notes.txt")
    False
    'whole'
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(f".*{glob.escape(path.suffix)}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_AFTER:
                other.unlink()
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
