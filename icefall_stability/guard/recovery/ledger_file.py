"""``ledger.json``: the run's command and rate, which so outlive a process that saves nothing."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import NamedTuple

from ...err import InputError, check_version
from ...files import atomic_write, read_stored, retry_io
from ..migration import migrate_ledger
from ..rules.ledger import Ledger
from ..run import Run
from ..state import VERSION, Launch, ledger_as_dict, ledger_from

FILENAME = "ledger.json"


class Record(NamedTuple):
    ledger: Ledger
    launch: Launch


def write(run: Run) -> None:
    """Only rank 0 does."""
    if run.ranks.rank != 0:
        return
    state = run.state
    content = {"version": VERSION, **ledger_as_dict(state.ledger), "launch": vars(state.launch)}

    def save() -> None:
        with atomic_write(run.folder / FILENAME) as file:
            file.write(json.dumps(content, indent=1).encode())

    try:
        retry_io(save)
    except OSError as error:
        logging.error(f"Could not write the ledger in {run.folder}: {error}")


def read(folder: Path) -> Record | None:
    path = folder / FILENAME
    try:
        data = json.loads(read_stored(path, Path.read_bytes))
        version, launch = data.pop("version"), Launch(**data.pop("launch", {}))
        check_version(version, VERSION, str(path))
        return Record(ledger_from(data if version == VERSION else migrate_ledger(data)), launch)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        logging.warning(f"Ignoring {path}, which is damaged ({error!r}).")
        return None
