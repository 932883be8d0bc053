"""Samplers: index the cuts once, plan each epoch in numpy, yield CutSets."""

from .samplers import BatchShuffleSampler, StableBucketingSampler

__all__ = ["BatchShuffleSampler", "StableBucketingSampler"]
