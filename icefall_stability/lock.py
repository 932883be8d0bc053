"""Keep a second job out of a folder, also from another host and where ``flock`` is missing."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import random
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import psutil
from flufl.lock import Lock, NotLockedError, TimeOutError

from .err import InputError
from .files import Unwritable

_LEASE = 30
"""Seconds for which a lease outlives its last renewal. It is renewed six times as often."""
_WAIT_FOR_ANOTHER_HOST = _LEASE + 15
"""Seconds. flufl.lock allows ten for clocks that differ, and looks every two."""


@contextlib.contextmanager
def sole_writer(folder: str | Path, patience: float = 10.0) -> Iterator[None]:
    """Create ``folder``, and keep out every other process that asks for it in this way.

    On this host the lock ends with the process, however that dies. Another host sees a lease, and
    waits up to 45 seconds for that of a killed job to run out.

    Args:
      patience: The wait, in seconds, for a process on this host that is just ending.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, sole_writer(folder):
    ...     sole_writer(folder, patience=0).__enter__()
    Traceback (most recent call last):
    icefall_stability.err.InputError: Another run is still writing to ...
    """
    with contextlib.ExitStack() as stack:
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(Path(folder, ".writer.lock"), "ab"))
        except OSError as error:
            raise Unwritable(f"Cannot write to {folder}: {error.strerror}.") from None
        try:
            has_flock = _flock(file.fileno(), patience)
            lease = _take_lease(Path(folder).absolute() / ".writer.lease", has_flock, patience)
        except (BlockingIOError, TimeOutError):
            raise InputError(
                f"Another run is still writing to {folder}. Stop it or wait for it, or give this"
                " one a folder of its own."
            ) from None
        if not (lease or has_flock):
            logging.getLogger(__name__).warning(f"{folder} cannot be locked: run one job in it.")
        released = threading.Event()
        if lease:
            threading.Thread(target=_renew, args=(lease, released), daemon=True).start()
        # A finalizer also runs at exit, while the interpreter is still whole.
        stack.callback(weakref.finalize(stack, _release, file, lease, released, os.getpid()))
        yield


def _release(file: IO[bytes], lease: Lock | None, released: threading.Event, owner: int) -> None:
    if os.getpid() != owner:  # a forked child must not release its parent's lock
        return
    released.set()
    with contextlib.suppress(OSError):
        if lease:
            lease.unlock(unconditionally=True)
    with contextlib.suppress(OSError, ValueError):
        fcntl.flock(file, fcntl.LOCK_UN)  # forked children keep the file open


def _flock(descriptor: int, patience: float) -> bool:
    """Returns False where the file system has no such lock."""
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
        except OSError:
            return False
        time.sleep(0.05)


class _Lease(Lock):
    @property
    def hostname(self) -> str:
        """The library's choice, the full domain name, is "localhost" on many hosts."""
        return socket.gethostname()


def _take_lease(path: Path, has_flock: bool, patience: float) -> Lock | None:
    """None where the file system has no hard links, or no space."""
    generator = random.getstate()  # flufl.lock draws from it, and the script has seeded it
    try:
        lease = _Lease(str(path), _LEASE, separator="^" if "|" in str(path) else "|")
        try:
            host, pid, _ = lease.details
            is_local = host == lease.hostname
            is_stale = is_local and (has_flock or not psutil.pid_exists(pid))
        except NotLockedError:  # there is none, or a power cut has left it empty
            is_local = is_stale = True
        for leftover in path.parent.glob(f"{path.name}*") if is_stale else ():
            leftover.unlink(missing_ok=True)
        lease.lock(timeout=int(patience) if is_local else _WAIT_FOR_ANOTHER_HOST)
        return lease
    except OSError:
        return None
    finally:
        random.setstate(generator)


def _renew(lease: Lock, released: threading.Event) -> None:
    while not released.wait(_LEASE / 6):
        with contextlib.suppress(OSError):  # the storage may be away for a while
            lease.refresh(unconditionally=True)
