"""A loader's place in its epoch."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any


def sampler_of(loader: Any) -> Any:
    """The sampler that has a state, be it the loader's or its dataset's. Otherwise None."""
    for owner in (loader, getattr(loader, "dataset", None)):
        sampler = getattr(owner, "sampler", None)
        if hasattr(sampler, "load_state_dict"):
            return sampler
    return None


def sampler_state(sampler: Any) -> Mapping[str, Any] | None:
    try:
        return sampler.state_dict()
    except Exception as error:  # some of lhotse's refuse, and the weights matter more
        logging.warning(f"Stability guard: the sampler has no state to save: {error!r}")
        return None


def restore_sampler(sampler: Any, state: Mapping[str, Any]) -> None:
    try:
        sampler.load_state_dict(dict(state))
    except (AssertionError, LookupError, ValueError) as error:
        logging.warning(
            f"Stability guard: the sampler's state does not fit any more ({error!r}), so this epoch"
            " starts from its beginning."
        )
