"""Loaders whose augmentation depends only on the seed, the epoch and the cut."""

from __future__ import annotations

import hashlib
import logging
import random
from typing import Any

import torch
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import K2SpeechRecognitionDataset, SpecAugment
from torch.utils.data import DataLoader

from .. import Alignable, BatchShuffleSampler, RankGroup, StableBucketingSampler
from .corpus import Corpus
from .settings import Settings


def seed_for(*key: object) -> int:
    """The same number for the same key, in any process."""
    return int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:7], "big")


class AugmentedDataset(K2SpeechRecognitionDataset):
    """Noise and SpecAugment that are the same in any worker, in any batch and after a restart.

    Set ``epoch`` before the loader starts its workers.
    """

    def __init__(self, seed: int, spec_augment: SpecAugment | None, noises: list[Any]) -> None:
        super().__init__(return_cuts=True)
        self.seed, self.spec_augment, self.noises = seed, spec_augment, noises
        self.epoch = 0

    def __getitem__(self, cuts: CutSet) -> dict[str, Any]:
        if self.noises:
            cuts = CutSet.from_cuts(map(self._with_noise, cuts))
        batch: dict[str, Any] = super().__getitem__(cuts)
        if self.spec_augment is not None:
            rows = batch["supervisions"]
            for features, frames, cut in zip(batch["inputs"], rows["num_frames"], rows["cut"]):
                # lhotse's SpecAugment draws from the global generators.
                seed = seed_for("masks", self.seed, self.epoch, cut.id)
                random.seed(seed)
                torch.default_generator.manual_seed(seed)
                features[:frames] = self.spec_augment(features[None, :frames])[0]
        return batch

    def _with_noise(self, cut: Any) -> Any:
        """Half of the cuts get noise at 10 to 20 dB, as in icefall."""
        rng = random.Random(seed_for("noise", self.seed, self.epoch, cut.id))
        if rng.random() < 0.5:
            return cut
        noises = CutSet.from_cuts(rng.sample(self.noises, min(len(self.noises), 8)))
        mixed = CutSet.from_cuts([cut]).mix(
            noises, snr=(10, 20), preserve_id="left", seed=rng, random_mix_offset=True
        )
        return next(iter(mixed))


class _Learnable:
    """Leaves out cuts with too few frames for their tokens, and names the first few."""

    def __init__(self, corpus: Corpus, settings: Settings) -> None:
        self.alignable = Alignable(
            corpus.tokenizer,
            loss="rnnt" if settings.loss == "pruned-rnnt" else "ctc",
            subsampling="zipformer" if settings.model == "zipformer" else 4,
        )
        self.named: set[str] = set()

    def __call__(self, cut: Any) -> bool:
        if self.alignable(cut):
            return True
        if len(self.named) < 10 and cut.id not in self.named:
            self.named.add(cut.id)
            reason = self.alignable.why_not(cut.supervisions[0].text or "", cut.duration)
            more = " `check-data` lists any further ones." if len(self.named) == 10 else ""
            logging.warning(f"Leaving out cut {cut.id}: {reason}.{more}")
        return False


def learnable_cuts(corpus: Corpus, settings: Settings, role: str) -> CutSet:
    """All parts of that role, read lazily, without the cuts whose loss would be infinite."""
    first, *others = (load_manifest_lazy(corpus.manifest(name)) for name in corpus.names(role))
    return sum(others, first).filter(_Learnable(corpus, settings))


def train_loader(corpus: Corpus, settings: Settings) -> Any:
    cuts = learnable_cuts(corpus, settings, "train")
    shared = {"sortagrad": settings.sortagrad, "seed": settings.seed, **_place()}
    sampler = (
        StableBucketingSampler(cuts, max_duration=settings.max_duration, shuffle=True, **shared)
        if settings.sampler == "bucketing"
        else BatchShuffleSampler(cuts, settings.batch_size, settings.sampler, **shared)
    )
    has_noise = settings.enable_musan and "noise" in corpus.parts
    noises = list(load_manifest_lazy(corpus.manifest("noise"))) if has_noise else []
    # icefall's masks are too heavy for a tiny model to learn through.
    masks = SpecAugment(None, 2, 15, 10, 20) if settings.size == "tiny" else SpecAugment()
    dataset = AugmentedDataset(settings.seed, masks if settings.enable_spec_aug else None, noises)
    return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=settings.num_workers)


def plain_loader(cuts: CutSet, settings: Settings) -> Any:
    """Every cut once over all ranks, with no augmentation."""
    sampler = StableBucketingSampler(cuts, max_duration=settings.max_duration, **_place())
    dataset = K2SpeechRecognitionDataset(return_cuts=True)
    return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=settings.num_workers)


def _place() -> dict[str, Any]:
    """Left to itself, lhotse would believe a stray RANK in the environment."""
    return {"world_size": RankGroup().world_size, "rank": RankGroup().rank}
