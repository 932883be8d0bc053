"""Find a cut's transcripts, and the faults in them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..alignment import Alignable
from .problems import ERROR, WARNING, Fault
from .vocabulary import Vocabulary

_NAMES_TEXT = re.compile(r"(?<!con)text|transcript|sentence", re.IGNORECASE)
_NAMES_OTHER_TEXT = re.compile(r"^pre|path|file", re.IGNORECASE)  # Libriheavy's pre_texts


@dataclass
class TextCheck:
    """What transcripts are checked against."""

    rule: Alignable
    vocabulary: Vocabulary | None = None
    field: str | None = None
    """The custom field that the user says holds the text, such as ``texts.1``."""

    def inspect(self, cut: Any) -> tuple[list[str], list[Fault]]:
        """The transcripts of a cut that lhotse accepts, and what is wrong with them."""
        texts, faults, supervisions = [], [], cut.supervisions
        if not supervisions:
            faults.append(Fault("no_supervision", ERROR, "it has no supervision"))
        elif len(supervisions) > 1:
            message = f"it has {len(supervisions)}; most recipes need one"
            faults.append(Fault("several_supervisions", ERROR, message))
        for speech in supervisions:
            field, text = self._find(cut, speech)
            if field and not self.field:
                faults.append(Fault("custom_text", ERROR, f"the text is in custom field {field}"))
            if isinstance(text, str):
                texts.append(text)
                faults += self._faults(cut, speech, text)
            else:
                found = "nothing" if text is None else f"{text!r:.50}"
                message = f"its supervision has {found} for its {self.field or 'text'}"
                faults.append(Fault("empty_text", ERROR, message))
        return texts, faults

    def _find(self, cut: Any, speech: Any) -> tuple[str | None, Any]:
        """The custom field that holds the text, if one does; and the text."""
        if speech.text and not self.field:
            return None, speech.text
        custom = {**dict(_strings(getattr(cut, "custom", None))), **dict(_strings(speech.custom))}
        if self.field:
            return self.field, custom.get(self.field)
        found = [
            name
            for name, text in custom.items()
            if text.strip() and _NAMES_TEXT.search(name) and not _NAMES_OTHER_TEXT.search(name)
        ]
        if vocabulary := self.vocabulary:  # of several spellings, the one that the tokens are for
            found.sort(key=lambda name: len(vocabulary.unknown(custom[name])))
        return (found[0], custom[found[0]]) if found else (None, speech.text)

    def _faults(self, cut: Any, speech: Any, text: str) -> Iterator[Fault]:
        if not text.strip():
            yield Fault("empty_text", WARNING, "its transcript is empty")
        if self.vocabulary and (fault := self.vocabulary.fault(text)):
            yield fault
        seconds = min(speech.duration, cut.duration - speech.start)
        if reason := self.rule.why_not(
            text, seconds, cut.frame_shift if cut.has_features else None
        ):
            yield Fault("unalignable", ERROR, reason)


def _strings(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each string in nested dicts and lists, with its dotted name.

    >>> dict(_strings({"texts": ["One.", "ONE"], "begin_byte": 7}))
    {'texts.0': 'One.', 'texts.1': 'ONE'}
    """
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _strings(item, f"{name}.{key}" if name else str(key))
