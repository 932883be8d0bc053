"""A place in an epoch, as plain data. It names no rank, so any rank's state loads on any rank."""

from __future__ import annotations

import base64
import copy
import logging
import zlib
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from ..err import InputError, check_version

VERSION = 1
POSITION_KEY = "icefall_stability"
"""Where our state stands among the diagnostics of a state in lhotse's layout."""
# The stored name of each field, in the fields' order. These never change.
_KEYS = "epoch", "batches", "cuts", "finished", "offset", "corpus", "plan", "step", "before", "done"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplerState:
    """How far an epoch has come. The defaults are its start."""

    epoch: int
    batches: int = 0
    """Batches that each rank has consumed in this epoch."""
    cuts: int = 0
    """Cuts that all ranks have consumed: enough to resume approximately."""
    finished: bool = False
    offset: int | None = None
    """Cuts of the source before the current window; None if it is indexed whole."""
    corpus: dict[str, Any] | None = None
    """Describes the index, or the window's."""
    plan: str | None = None
    """Digest of the plan. If planning again gives the same, it goes on at ``step``."""
    step: int = 0
    before: str = ""
    """Bitmap of the cuts that the plan left out, being done when it was made."""
    done: str = ""
    """Bitmap of the cuts that are not to come again. Other settings plan the rest anew."""

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **dict(zip(_KEYS, astuple(self)))}

    @classmethod
    def from_dict(cls, state: Any) -> SamplerState:
        """Read our own state or lhotse's, and leave it unchanged.

        >>> SamplerState.from_dict(SamplerState(epoch=3, batches=7).to_dict()).batches
        7
        """
        if not isinstance(state, Mapping):
            raise InputError(f"Expected a sampler's state_dict(), got {type(state).__name__}.")
        try:
            if "diagnostics" in state and not {"samplers", "version"} & set(state):
                if POSITION_KEY not in state["diagnostics"]:
                    return cls._from_lhotse(state)
                state = state["diagnostics"][POSITION_KEY]
            check_version(state["version"], VERSION, "The sampler's state")
            return cls(*(copy.deepcopy(state[key]) for key in _KEYS))
        except (KeyError, TypeError) as error:
            raise InputError(
                f"This is not the state of one sampler ({type(error).__name__}: {error}); it has"
                f" the keys {list(state)[:8]}. From a checkpoint, pass checkpoint['sampler']."
            ) from error

    @classmethod
    def _from_lhotse(cls, state: Mapping[str, Any]) -> SamplerState:
        epoch, epochs = state["epoch"], state["diagnostics"]["stats_per_epoch"]
        stats = epochs.get(epoch) or epochs.get(str(epoch)) or {"kept_cuts": 0, "kept_batches": 0}
        cuts = stats["kept_cuts"] * state["world_size"]
        logger.warning(
            f"Sampler: this state is from one of lhotse's samplers, so the resume is approximate."
            f" Epoch {epoch} goes on after as many cuts ({cuts:,}), but not the same ones: some"
            " will repeat and some will be missed, in this epoch only."
        )
        return cls(epoch, batches=stats["kept_batches"], cuts=cuts)


def pack_bits(mask: np.ndarray) -> str:
    """A boolean array as text.

    >>> unpack_bits(pack_bits(np.array([True, False, True])), 3).tolist()
    [True, False, True]
    """
    if not mask.any():
        return ""
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes(), 1)).decode()


def unpack_bits(text: str, size: int) -> np.ndarray:
    if not text:
        return np.zeros(size, bool)
    try:
        packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    except (ValueError, zlib.error) as error:
        raise InputError(f"The sampler's state is damaged ({error}).") from error
    return np.unpackbits(packed, count=size).astype(bool)
