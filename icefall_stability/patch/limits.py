"""How large and how deep a script may be. Far past these limits, libcst's parser crashes."""

from __future__ import annotations

import contextlib
import io
import re
import tokenize

from .syntax import Refusal

LARGEST_SCRIPT = 200_000
"""Bytes. icefall's largest training script has about 65,000."""

MOST_TOKENS = 20_000
"""In a script. icefall's have under half as many."""

LONGEST_STATEMENT = 2_000
"""Tokens. A chain of operators is nested as deeply as it is long."""

DEEPEST = 30
"""Levels of brackets and of indentation, together."""

_F_STRING = re.compile("r?f", re.IGNORECASE)
_OPENING = (tokenize.LPAR, tokenize.LSQB, tokenize.LBRACE, tokenize.INDENT)
_CLOSING = (tokenize.RPAR, tokenize.RSQB, tokenize.RBRACE, tokenize.DEDENT)


def check_limits(source: str | bytes) -> None:
    """Raises :class:`Refusal` past a limit. What is not Python is left for the parser to name."""
    data = source.encode() if isinstance(source, str) else source
    depth = length = total = 0
    with contextlib.suppress(SyntaxError, ValueError, tokenize.TokenError):
        for token in tokenize.tokenize(io.BytesIO(data).readline):
            # Before Python 3.12 an f-string is one token, however much code it holds.
            is_formatted = token.type == tokenize.STRING and _F_STRING.match(token.string)
            size = len(re.findall(r"\w+|\S", token.string)) if is_formatted else 1
            total += size
            depth += (token.exact_type in _OPENING) - (token.exact_type in _CLOSING)
            if token.type not in (tokenize.COMMENT, tokenize.NL):
                length = 0 if token.type == tokenize.NEWLINE else length + size
            line = f"line {token.start[0]}"
            if total > MOST_TOKENS:
                raise Refusal(f"it has more than {MOST_TOKENS:,} tokens, the limit for a script")
            if depth > DEEPEST:
                raise Refusal(f"{line} is nested more than {DEEPEST} levels deep, the limit")
            if length > LONGEST_STATEMENT:
                limit = f"{LONGEST_STATEMENT:,} tokens, the limit"
                raise Refusal(f"the statement at {line} has more than {limit}")
