"""A user's script on a cluster, which goes on by itself. The runs in ``v2`` belong to it."""

import numpy as np
import torch
from lhotse import load_manifest_lazy
from lhotse.dataset import K2SpeechRecognitionDataset
from torch import nn
from torch.utils.data import DataLoader

from icefall_stability import Guard, GuardConfig, WarmupAnneal
from icefall_stability.testing import inject

from .program import SAMPLERS, ctc, ids, write_corpus


def write_corpus_with_a_bad_cut(folder):
    path = write_corpus(folder) / "train-7.npy"
    np.save(path, np.load(path) * np.nan)
    return folder


class Job:
    def __init__(self, corpus, exp_dir, **flags):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Conv1d(6, 5, 1, bias=False), nn.BatchNorm1d(5))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        self.scheduler = WarmupAnneal(self.optimizer, 20)
        self.sampler = SAMPLERS["bucketing"](load_manifest_lazy(corpus / "train.jsonl"))
        dataset = K2SpeechRecognitionDataset(return_cuts=True)
        self.loader = DataLoader(dataset, sampler=self.sampler, batch_size=None)
        self.params = {"base_lr": 0.02, "batch_idx_train": 0, "start_epoch": 1, "num_epochs": 10}
        self.params.update(flags)
        self.guard = Guard(
            self.model,
            self.optimizer,
            self.scheduler,
            exp_dir=exp_dir,
            params=self.params,
            config=GuardConfig.from_params(self.params),
        )
        self.went_on = self.guard.resume_unfinished()

    def steps(self, faults=()):
        """Train to the end, and yield each step with its cuts. Faults count from this call."""
        count = 0
        for epoch in range(self.params["start_epoch"], self.params["num_epochs"] + 1):
            self.params["cur_epoch"] = epoch
            self.sampler.set_epoch(epoch - 1)
            for batch in self.guard.batches(self.loader):
                count += 1
                self.params["batch_idx_train"] += 1
                step = self.guard.step(*inject(faults, count, batch, ctc))
                yield step, ids(batch["supervisions"]["cut"])
