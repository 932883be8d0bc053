"""Read the guard's ``incidents.jsonl`` and ``status.json``. Unknown kinds and keys are welcome."""

from __future__ import annotations

from collections import deque
from pathlib import Path
from typing import Any

from ...err import InputError, check_version
from ...events import INCIDENTS_VERSION, STATUS_VERSION
from ..nesting import parse_json
from .series import LogLine, Reading
from .text_files import LARGEST_JSON, read_json, text_lines

_LARGEST_INCIDENTS = 200_000_000  # bytes
_MOST_INCIDENTS = 20_000  # the latest are kept
_FIX = "The guard writes no such thing: correct it, or move the file away."
_TEXT, _WHOLE, _NUMBER, _TEXTS = "text", "a whole number", "a number", "a list of texts"
_EVERY_INCIDENT = {"kind": _TEXT, "step": _WHOLE, "time": _TEXT, "message": _TEXT}
_RATES = {"base_lr_before": _NUMBER, "base_lr": _NUMBER}
_BY_KIND = {
    "quarantine": {"cuts": _TEXTS},
    "pardon": {"cuts": _TEXTS},
    "rollback": {"to_step": _WHOLE, **_RATES},
    "rate_cut": _RATES,
    "resume": _RATES,
    "abort": {"advice": _TEXTS, "last_good_checkpoint": _TEXT, "next_base_lr": _NUMBER},
    "would": {"would": _TEXT},
}
_STATUS = dict.fromkeys(["state", "event", "verdict", "time"], _TEXT)


def read_incidents(path: Path) -> list[Reading]:
    """Each with the fields that the doctor uses. A line that a kill cut short is passed over."""
    incidents: deque[Reading] = deque(maxlen=_MOST_INCIDENTS)
    for number, text in enumerate(text_lines(path, _LARGEST_INCIDENTS), 1):
        place = f"{path}:{number}"
        if len(text) > LARGEST_JSON:
            raise InputError(f"{place} is longer than {LARGEST_JSON // 10**6} MB. {_FIX}")
        if not text:
            continue
        try:
            record = parse_json(text, place)
        except InputError:
            raise
        except ValueError:
            continue
        incident = {"time": "", "message": "", **_fields(record, _EVERY_INCIDENT, place)}
        if not {"kind", "step"} <= incident.keys() or "version" not in record:
            continue
        check_version(record["version"], INCIDENTS_VERSION, place)
        incident.update(_fields(record, _BY_KIND.get(incident["kind"], {}), place))
        said = "{time} {kind} at step {step}: {message}".format(**incident).partition("\n")[0]
        incidents.append(Reading(record["step"], incident, LogLine(str(path), number, said[:500])))
    return list(incidents)


def read_status(path: Path) -> dict[str, str]:
    """Empty if the file is damaged."""
    try:
        record = read_json(path)
    except InputError:
        raise
    except ValueError:
        return {}
    status = _fields(record, _STATUS, str(path))
    check_version(record.get("version"), STATUS_VERSION, str(path))
    return status


def _fields(record: Any, types: dict[str, str], place: str) -> dict[str, Any]:
    """Those of the fields that are set. Raises InputError for one of the wrong type."""
    if not isinstance(record, dict):
        raise InputError(f"{place} is not a JSON object. {_FIX}")
    fields = {key: record[key] for key in types if record.get(key) is not None}
    for key, value in fields.items():
        if not _has_type(value, types[key]):
            raise InputError(f'{place}: "{key}" must be {types[key]}, not {value!r:.40}. {_FIX}')
    return fields


def _has_type(value: Any, wanted: str) -> bool:
    if wanted == _TEXTS:
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    if wanted == _TEXT:
        return isinstance(value, str)
    return isinstance(value, int if wanted == _WHOLE else (int, float)) and 0 <= value < 1e12
