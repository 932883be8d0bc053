"""A user's guarded program, on the public interface of 0.1.0. The stored runs belong to it."""

import copy

import numpy as np
import torch
from lhotse import CutSet, Features, MonoCut, SupervisionSegment, load_manifest_lazy
from lhotse.dataset import K2SpeechRecognitionDataset
from torch import nn
from torch.utils.data import DataLoader

from icefall_stability import (
    BatchShuffleSampler,
    Guard,
    StableBucketingSampler,
    WarmupAnneal,
    load_latest_checkpoint,
    save_checkpoint,
)
from icefall_stability.testing import inject


def write_corpus(folder):
    """Cuts whose six features spell their text."""
    folder.mkdir()
    random = np.random.RandomState(0)
    for part, count in (("train", 48), ("dev", 6)):
        cuts = []
        for number in range(count):
            name, frames = f"{part}-{number}", 20 + number
            letters = random.permutation(4)[:3] + 1
            features = np.eye(6)[letters[np.arange(frames) * 3 // frames]]
            np.save(folder / f"{name}.npy", (features + 0.1 * random.randn(frames, 6)).astype("f"))
            seconds, text = frames / 100, "".join(chr(96 + letter) for letter in letters)
            where = ("numpy_files", str(folder), f"{name}.npy", name, 0)
            stored = Features("fbank", frames, 6, 0.01, 16000, 0, seconds, *where)
            said = SupervisionSegment(name, name, 0, seconds, text=text)
            cuts.append(MonoCut(name, 0, seconds, 0, supervisions=[said], features=stored))
        CutSet.from_cuts(cuts).to_file(folder / f"{part}.jsonl")
    return folder


SAMPLERS = {
    "bucketing": lambda cuts, **more: StableBucketingSampler(
        cuts, max_duration=2.0, num_buckets=3, shuffle=True, **more
    ),
    "stream": lambda cuts, **more: StableBucketingSampler(
        cuts, max_duration=2.0, num_buckets=3, shuffle=True, streaming=True, buffer_size=20, **more
    ),
    "batch_shuffle": lambda cuts, **more: BatchShuffleSampler(cuts, 4, **more),
}


def ids(cuts):
    return sorted(cut.id for cut in cuts)


def ctc(model, batch):
    said = batch["supervisions"]
    tokens = torch.tensor([[ord(letter) - 96 for letter in text] for text in said["text"]])
    log_probs = model(batch["inputs"].transpose(1, 2)).permute(2, 0, 1).log_softmax(-1)
    counts = torch.full([len(tokens)], 3)
    return nn.functional.ctc_loss(log_probs, tokens, said["num_frames"], counts, reduction="sum")


class Program:
    """Goes on from the latest checkpoint in ``exp_dir``, if there is one."""

    def __init__(self, corpus, exp_dir):
        torch.manual_seed(0)
        self.exp_dir = exp_dir
        self.model = nn.Sequential(nn.Conv1d(6, 5, 1, bias=False), nn.BatchNorm1d(5))
        self.model_avg = copy.deepcopy(self.model).double()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        self.scheduler = WarmupAnneal(self.optimizer, 20)
        self.sampler = SAMPLERS["bucketing"](load_manifest_lazy(corpus / "train.jsonl"))
        dataset = K2SpeechRecognitionDataset(return_cuts=True)
        self.loader = DataLoader(dataset, sampler=self.sampler, batch_size=None)
        self.params = {"base_lr": 0.02, "batch_idx_train": 0, "cur_epoch": 1}
        checkpoint = load_latest_checkpoint(exp_dir)
        if checkpoint:
            for key in ("model", "model_avg", "optimizer", "scheduler", "sampler"):
                getattr(self, key).load_state_dict(checkpoint[key])
            self.params.update({key: checkpoint[key] for key in ("batch_idx_train", "cur_epoch")})
        self.guard = Guard(
            self.model,
            self.optimizer,
            self.scheduler,
            exp_dir=exp_dir,
            params=self.params,
            model_avg=self.model_avg,
        )
        self.guard.resume(checkpoint)

    def steps(self, faults=()):
        """Train without end, and yield each step with its cuts. Faults count from this call."""
        count = 0
        while True:
            self.sampler.set_epoch(self.params["cur_epoch"] - 1)
            for batch in self.guard.batches(self.loader):
                count += 1
                self.params["batch_idx_train"] += 1
                step = self.guard.step(*inject(faults, count, batch, ctc))
                yield step, ids(batch["supervisions"]["cut"])
            self.params["cur_epoch"] += 1

    def save(self):
        save_checkpoint(
            self.exp_dir / f"checkpoint-{self.params['batch_idx_train']}.pt",
            self.model,
            model_avg=self.model_avg,
            params=self.params,
            optimizer=self.optimizer,
            scheduler=self.scheduler,
            sampler=self.sampler,
        )
