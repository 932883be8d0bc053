"""lhotse's ``deserialize_item``, with a shortcut for the usual cut.

lhotse spends most of a line's time on imports inside its functions, and on a ``__setattr__`` in
Python for each field of a cut and of a supervision. The shortcut gives equal cuts without them.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from lhotse import Features, MonoCut, Recording, SupervisionSegment
from lhotse.serialization import deserialize_custom_field, deserialize_item


class _Builder:
    """Calls a dataclass only where the fields are wrong, for its error."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        fields = dataclasses.fields(kind)
        self._defaults = {field.name: field.default for field in fields}
        self._needed = {field.name for field in fields if field.default is dataclasses.MISSING}

    def build(self, fields: dict[str, Any]) -> Any:
        deserialize_custom_field(fields.get("custom"))
        if not self._needed <= fields.keys() <= self._defaults.keys():
            return self._kind(**fields)
        item = object.__new__(self._kind)
        object.__setattr__(item, "__dict__", self._defaults | fields)
        return item


_CUT, _SUPERVISION = _Builder(MonoCut), _Builder(SupervisionSegment)


def deserialize(fields: Any) -> Any:
    """The object for a line's fields, which are used up."""
    if not isinstance(fields, dict) or fields.get("type") != "MonoCut":
        return deserialize_item(fields)
    del fields["type"]
    if "features" in fields:
        fields["features"] = Features.from_dict(fields["features"])
    if "recording" in fields:
        fields["recording"] = Recording.from_dict(fields["recording"])
    fields["supervisions"] = [
        SupervisionSegment.from_dict(said) if "alignment" in said else _SUPERVISION.build(said)
        for said in fields.get("supervisions", ())
    ]
    return _CUT.build(fields)
