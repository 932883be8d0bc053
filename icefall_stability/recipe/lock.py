"""Keeps two runs of the recipe out of one folder."""

from __future__ import annotations

import errno
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from .. import InputError

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as some network file systems answer


@contextmanager
def sole_writer(folder: Path, patience: float = 10.0) -> Iterator[None]:
    """Create ``folder`` and keep other processes of the recipe from writing to it.

    The lock ends with the process, however that dies. ``patience`` is the wait, in seconds,
    for one that is just ending.
    """
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / ".writer.lock", timeout=patience))
        except filelock.Timeout:
            raise InputError(
                f"Another run is still writing to {folder}. Stop it or wait for it,"
                " or use another --work-dir."
            ) from None
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
            logging.getLogger(__name__).warning(f"{folder} cannot be locked: run one job in it.")
        yield
