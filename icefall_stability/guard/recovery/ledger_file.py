"""``ledger.json``, by which a lowered rate outlives the process even if no checkpoint follows."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from ...err import InputError, check_version
from ...files import atomic_write
from ..migration import migrate_ledger
from ..rules.ledger import Ledger
from ..run import Run
from ..state import VERSION, ledger_as_dict, ledger_from

FILENAME = "ledger.json"


def write(run: Run) -> None:
    """Only rank 0 does."""
    if run.ranks.rank != 0:
        return
    folder, content = run.folder, {"version": VERSION, **ledger_as_dict(run.state.ledger)}
    try:
        with atomic_write(folder / FILENAME) as file:
            file.write(json.dumps(content, indent=1).encode())
    except OSError as error:
        logging.error(f"Could not write the ledger in {folder}: {error}")


def read(folder: Path) -> Ledger | None:
    path = folder / FILENAME
    try:
        data = json.loads(path.read_bytes())
        version = data.pop("version")
        check_version(version, VERSION, str(path))
        return ledger_from(data if version == VERSION else migrate_ledger(data))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        logging.warning(f"Ignoring {path}, which is damaged ({error!r}).")
        return None
