"""A loader's place in its epoch."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from typing import Any

from lhotse.dataset import RoundRobinSampler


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


def state_is_exact(sampler: Any) -> bool:
    """Whether its state leaves out the batches that the workers have only fetched ahead.

    A ``RoundRobinSampler`` saves its turn as of the last of those, and a ``ZipSampler`` is as exact
    as its parts.
    """
    if isinstance(sampler, RoundRobinSampler):
        return False
    return all(hasattr(part, "track") for part in getattr(sampler, "samplers", ()))


def restore_position(sampler: Any, state: Mapping[str, Any] | None) -> bool:
    """Put a sampler where its saved state says. Returns False if it is at its epoch's start."""
    if state and state_is_exact(sampler):
        try:
            sampler.load_state_dict(copy.deepcopy(dict(state)))
            return True
        except (AssertionError, LookupError, ValueError) as error:
            logging.warning(
                f"Stability guard: the sampler's state does not fit any more ({error!r}), so its"
                " place in this epoch is found by counting batches."
            )
    elif state_is_exact(sampler) and _has_loaded_a_state(sampler):
        return True
    if hasattr(sampler, "allow_iter_to_reset_state"):
        sampler.allow_iter_to_reset_state()
    return False


def _has_loaded_a_state(sampler: Any) -> bool:
    """lhotse's samplers empty the state that they load, and keep its place for one ``iter()``."""
    return bool(
        getattr(sampler, "_just_restored_state", 0) or getattr(sampler, "consumed_batches", 0)
    )
