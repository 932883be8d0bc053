"""Looks through a lazy CutSet's chain of iterators, and copies it for one pass.

The copy makes a pass a function of the seed and the epoch, so that every rank, and a resumed
run, sees the same cuts. The user's own objects are never changed. What is not known here is
iterated as it is, and planned in windows.
"""

from __future__ import annotations

import os
import random
from collections import deque
from dataclasses import dataclass
from typing import Any

from lhotse import CutSet
from lhotse.serialization import deserialize_item

from .manifest import ManifestReader

# lhotse's own maps that give the same cuts on every pass.
_STEADY_MAPS = {
    "_add_features_path_prefix_single",
    "_add_recording_path_prefix_single",
    "_cut_into_windows_single",
    "_drop_alignments",
    "_drop_features",
    "_drop_recordings",
    "_drop_supervisions",
    "_extend_by",
    "_fill_supervision",
    "_filter_supervisions",
    "_merge_supervisions",
    "_normalize_loudness",
    "_pad",
    "_perturb_speed",
    "_perturb_tempo",
    "_perturb_volume",
    "_resample",
    "_trim_to_alignments_single",
    "_trim_to_supervision_groups_single",
    "_trim_to_supervisions_single",
}

# lhotse's iterators whose behaviour is known.
_LINKS = {
    "LazyCutMixer",
    "LazyFilter",
    "LazyFlattener",
    "LazyInfiniteApproximateMultiplexer",
    "LazyIteratorChain",
    "LazyIteratorMultiplexer",
    "LazyMapper",
    "LazyRepeater",
    "LazyShuffler",
    "LazySlicer",
}


@dataclass(frozen=True)
class Traits:
    """What can be told about a source without reading it."""

    varies: bool = False
    """Two passes may give different cuts, and not just another order."""
    endless: bool = False
    unknown: bool = False
    """Part of it is opaque: it may be endless, carry audio, or be readable only once."""
    manifest_bytes: int = 0
    """A low estimate of its manifests' size as text."""


def survey(node: Any) -> Traits:
    """The traits of a CutSet, or of one link of its chain.

    >>> survey(CutSet([]).repeat()).endless, survey(CutSet([]).repeat(2)).endless
    (True, False)
    """
    if isinstance(node, CutSet):
        return survey(node.data)
    if isinstance(node, (list, tuple, dict)):
        return Traits()
    kind = _kind(node)
    if _is_manifest_file(node):
        size = os.path.getsize(node.path) if os.path.isfile(node.path) else 0
        return Traits(manifest_bytes=size * (5 if str(node.path).endswith(".gz") else 1))
    field = _input_field(node)
    if not field:
        return Traits(varies=True, unknown=True)

    inputs = getattr(node, field)
    parts = [survey(part) for part in (inputs if field.endswith("s") else [inputs])]
    stops_early = kind == "LazyIteratorMultiplexer" and node.stop_early
    return Traits(
        varies=any(part.varies for part in parts)
        or stops_early
        or kind in ("LazyCutMixer", "LazySlicer")
        or (kind == "LazyMapper" and not _is_steady(node)),
        endless=(all if stops_early else any)(part.endless for part in parts)
        or kind == "LazyInfiniteApproximateMultiplexer"
        or (kind == "LazyRepeater" and node.times is None),
        unknown=any(part.unknown for part in parts),
        manifest_bytes=0 if stops_early else sum(part.manifest_bytes for part in parts),
    )


def filtered_manifests(node: Any) -> list[tuple[Any, list[Any]]] | None:
    """Each manifest's path and filters; None if the chain does more than filter and concatenate."""
    if isinstance(node, CutSet):
        return filtered_manifests(node.data)
    if _is_manifest_file(node):
        return [(node.path, [])]
    kind, field = _kind(node), _input_field(node)
    if kind == "LazyFilter":
        inner = filtered_manifests(getattr(node, field))
        return inner and [(path, [*filters, node.predicate]) for path, filters in inner]
    if kind == "LazyIteratorChain" and not node.shuffle_iters:
        parts = [filtered_manifests(part) for part in getattr(node, field)]
        return None if None in parts else [manifest for part in parts for manifest in part or ()]
    return None


def copy_for_pass(node: Any, epoch: int, rng: random.Random, shared: bool) -> Any:
    """A copy of the chain, wound to ``epoch``.

    Args:
      rng: Seeds the links that would draw from a generator of the process.
      shared: Several ranks divide this pass, so even a "trng" order must agree between them.
    """
    if isinstance(node, CutSet):
        return CutSet(copy_for_pass(node.data, epoch, rng, shared))
    kind = _kind(node)
    if _is_manifest_file(node):
        return ManifestReader(node)
    field = _input_field(node)
    if not field and kind != "LazySharIterator":
        return node

    twin = object.__new__(type(node))  # copy.copy would share lhotse's __dict__
    for name, value in vars(node).items():
        if name == field and field.endswith("s"):
            value = [copy_for_pass(part, epoch, rng, shared) for part in value]
        elif name == field:
            value = copy_for_pass(value, epoch, rng, shared)
        setattr(twin, name, value.copy() if isinstance(value, deque) else value)

    drawn, seed = rng.getrandbits(31), getattr(node, "seed", 0)
    if seed is None or (shared and isinstance(seed, str)):
        twin.seed = drawn
    if kind == "LazyShuffler":
        twin.rng = random.Random(drawn)
    elif kind == "LazyIteratorChain":
        twin.num_iters = epoch
    elif kind == "LazySharIterator":
        twin.epoch = epoch
    elif kind == "LazyCutMixer":
        twin.mix_in_cuts = copy_for_pass(node.mix_in_cuts, epoch, rng, shared)
        twin.num_times_iterated = epoch if getattr(node, "stateful", False) else 0
    return twin


def _kind(node: Any) -> str:
    """The name of one of lhotse's own classes. A user's subclass may do anything."""
    return type(node).__name__ if type(node).__module__.startswith("lhotse.") else ""


def _input_field(node: Any) -> str:
    """The attribute that holds a known link's input, or its inputs. lhotse 2 renames them."""
    fields = ("iterator", "iterators", "source", "sources") if _kind(node) in _LINKS else ()
    return next((field for field in fields if field in vars(node)), "")


def _is_manifest_file(node: Any) -> bool:
    """One whose cuts are read as they stand, with or without lhotse 2's index."""
    if _kind(node) == "LazyIndexedManifestIterator":
        decodes_as_usual = getattr(node, "_decode", deserialize_item) is deserialize_item
        plain = decodes_as_usual and not (
            node.shuffle or getattr(node, "skip_decode_errors", False)
        )
    else:
        plain = _kind(node) == "LazyManifestIterator"
    return plain and isinstance(node.path, (str, os.PathLike)) and str(node.path) != "-"


def _is_steady(mapper: Any) -> bool:
    def among(function: Any, names: set[str]) -> bool:
        function = getattr(function, "func", function)
        ours = str(getattr(function, "__module__", "")).startswith("lhotse.")
        return ours and getattr(function, "__name__", "") in names

    chooser = getattr(mapper, "apply_fn", None)
    return among(mapper.fn, _STEADY_MAPS) and (chooser is None or among(chooser, {"is_cut"}))
