"""Every kind of batch that icefall uses is split, and its bad cut named."""

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet, Fbank, Recording, SupervisionSegment
from lhotse.dataset import (
    AudioTaggingDataset,
    K2SurtDataset,
    OnTheFlyFeatures,
    SpeechSynthesisDataset,
    UnsupervisedWaveformDataset,
)

from icefall_stability import Guard


@pytest.fixture
def cuts(tmp_path):
    made = []
    for n in range(5):
        audio = np.random.default_rng(n).normal(0, 0.1, 8000 - 800 * n)
        soundfile.write(tmp_path / f"c{n}.wav", audio, 16000)
        cut = Recording.from_file(tmp_path / f"c{n}.wav").to_cut()
        more = {"normalized_text": f"c{n}", "audio_event": f"c{n}"}
        cut.supervisions = [
            SupervisionSegment(cut.id, cut.id, 0, cut.duration, 0, "A", custom=more)
        ]
        made.append(cut)
    return CutSet.from_cuts(made)


def fbank():
    return OnTheFlyFeatures(Fbank())


def hubert(cuts):
    batch = UnsupervisedWaveformDataset()[cuts]
    return {"cuts": cuts, "audio": batch["audio"], "kmeans": batch["audio"][:, ::320].long()}


KINDS = {
    "tts": lambda c: SpeechSynthesisDataset(feature_input_strategy=fbank(), return_cuts=True)[c],
    "tagging": lambda c: AudioTaggingDataset(return_cuts=True, input_strategy=fbank())[c],
    "surt": lambda c: K2SurtDataset(return_cuts=True, input_strategy=fbank())[c],
    "unsupervised": lambda c: UnsupervisedWaveformDataset()[c],
    "hubert": hubert,
}


def ids(batch):
    return [c.id for c in batch.get("cut") or batch.get("cuts") or batch["supervisions"]["cut"]]


def guard_of(folder, **options):
    model = torch.nn.Linear(1, 1)
    return Guard(model, torch.optim.SGD(model.parameters(), 1e-9), exp_dir=folder, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_part_equals_the_batch_of_its_cuts(cuts, tmp_path, kind):
    batch, parts = KINDS[kind](cuts), []

    def loss_fn(model, part):
        parts.append(part)
        return model.bias.sum() * (torch.nan if "c0" in ids(part) else 1)

    guard = guard_of(tmp_path)
    assert guard.step(batch, loss_fn).applied and guard.quarantined == {"c0"}
    expected = KINDS[kind](cuts.subset(last=4))
    assert parts[-1].keys() == expected.keys() and ids(parts[-1]) == ids(expected)
    for key, value in expected.items():
        if torch.is_tensor(value) and kind != "hubert":  # which has no lengths to trim by
            assert parts[-1][key].shape == value.shape, key
            torch.testing.assert_close(parts[-1][key][0].flatten()[:80], value[0].flatten()[:80])
        elif key != "supervisions":
            assert len(parts[-1][key]) == 4, key


def test_a_batch_of_the_users_own(tmp_path):
    guard = guard_of(tmp_path, select_rows=lambda batch, rows: (batch[0][rows], batch[1][:, rows]))
    inputs, targets = torch.ones(6, 1), torch.ones(3, 6)
    targets[0, 4] = torch.nan
    step = guard.step((inputs, targets), lambda m, b: ((m(b[0]).T - b[1]).sum(), len(b[0])))
    assert step.applied and step.info == 5
