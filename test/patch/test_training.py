"""The toy recipe really trains, before and after patching."""

import logging
import math
import runpy
import sys
import textwrap

import numpy as np
import pytest
import torch
from lhotse import CutSet, Features, MonoCut, SupervisionSegment

from icefall_stability.cli import main

from .toy import TRAIN, between, varied, write_recipe

pytestmark = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs torch 2.3")

NEXT = "\n            "
PLAIN_STEP = varied(
    ("scaler.scale(loss).backward()", "optimizer.zero_grad()" + NEXT + "loss.backward()"),
    (
        NEXT + "scheduler.step_batch(params.batch_idx_train)",
        NEXT + "norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=5.0)",
    ),
    (
        "scaler.step(optimizer)  # skipped on overflow",
        "optimizer.step()" + NEXT + "scheduler.step()",
    ),
    ("scaler.update()" + NEXT + "optimizer.zero_grad()", "logging.info(f'{norm:.2f}')"),
    ("Ramp(optimizer)", "torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"),
)
DRAWS_BATCHES = varied(
    (
        "    for batch_idx, batch in enumerate(train_dl):\n",
        "    batches, batch_idx = iter(train_dl), -1\n    while True:\n        try:\n"
        "            batch = next(batches)\n        except StopIteration:\n            break\n"
        "        batch_idx += 1\n",
    )
)
_EPOCH = between("    model.train()\n", "\n\ndef scan_pessimistic")
ONE_FUNCTION = varied(
    (between("def train_one_epoch", "def scan_pessimistic"), ""),
    (
        between("        train_one_epoch(", "\n        save_checkpoint(\n"),
        textwrap.indent(_EPOCH.replace("=world_size", "=1"), "    "),
    ),
)
SKIPS_ON_RESUME = varied(
    (
        "    for batch_idx, batch in enumerate(train_dl):\n",
        '    cur_batch_idx = params.get("cur_batch_idx", 0)\n\n'
        "    for batch_idx, batch in enumerate(train_dl):\n"
        "        if batch_idx < cur_batch_idx:\n            continue\n",
    ),
    ("    return saved\n", "    params.cur_batch_idx = 2\n    return saved\n"),
)


def make_corpus(folder, nan=(), missing=()):
    """Cuts whose features spell their text. The last one is the longest, so the scan meets it."""
    folder.mkdir()
    random = np.random.RandomState(0)
    for part, count in (("train", 32), ("dev", 6)):
        cuts = []
        for number in range(count):
            name, frames = f"{part}-{number}", 30 + number
            letters = random.permutation(4)[:3] + 1
            features = np.eye(6)[letters[np.arange(frames) * 3 // frames]]
            features += 0.1 * random.randn(frames, 6) + (np.nan if name in nan else 0)
            if name not in missing:
                np.save(folder / f"{name}.npy", features.astype("float32"))
            seconds, text = frames / 100, "".join(chr(96 + letter) for letter in letters)
            stored = Features(
                "fbank",
                frames,
                6,
                0.01,
                16000,
                0,
                seconds,
                "numpy_files",
                str(folder),
                f"{name}.npy",
            )
            stored.channels, stored.recording_id = 0, name
            said = SupervisionSegment(name, name, 0, seconds, text=text)
            cuts.append(MonoCut(name, 0, seconds, 0, supervisions=[said], features=stored))
        CutSet.from_cuts(cuts).to_file(folder / f"{part}.jsonl")
    return folder


class Recipe:
    def __init__(self, folder, corpus, levels=None, train=TRAIN):
        self.folder, self.corpus = write_recipe(folder, train), corpus
        if levels:
            assert main(["patch", str(folder), "--levels", levels]) == 0
            assert ("guard.step(" in (folder / "train.py").read_text()) == ("guard" in levels)

    def train(self, *flags):
        """Returns the (step, cut IDs) of each forward pass."""
        sys.path.insert(0, str(self.folder))
        try:
            script = runpy.run_path(str(self.folder / "train.py"))
        finally:
            sys.path.remove(str(self.folder))
            sys.modules.pop("asr_datamodule", None)
        words = ["--manifest-dir", self.corpus, "--exp-dir", self.folder / "exp", *flags]
        script["run"](script["get_parser"]().parse_args(list(map(str, words))))
        return script["SEEN"]

    def load(self, name="epoch-2"):
        return torch.load(self.folder / "exp" / f"{name}.pt", weights_only=False)

    def is_finite(self):
        return all(tensor.isfinite().all() for tensor in self.load()["model"].values())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus") / "clean")


@pytest.mark.parametrize(
    "train, fp16",
    [(TRAIN, 0), (TRAIN, 1), (PLAIN_STEP, 0), (DRAWS_BATCHES, 0), (ONE_FUNCTION, 0)],
    ids=["fp32", "fp16", "no scaler, clipping", "while loop", "one function"],
)
def test_a_healthy_run_is_unchanged(tmp_path, clean, train, fp16):
    stock = Recipe(tmp_path / "stock", clean, train=train)
    patched = Recipe(tmp_path / "patched", clean, "helpers,guard", train)
    assert stock.train("--use-fp16", fp16) == patched.train("--use-fp16", fp16)
    theirs, ours = stock.load(), patched.load()
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    for key in ("grad_scaler", "scheduler", "train_loss", "valid_loss", "batch_idx_train"):
        assert ours[key] == theirs[key], key
    assert ours["train_loss"] < stock.load("epoch-1")["train_loss"] and "stability" in ours


@pytest.mark.parametrize("fault", ["nan", "missing"])
def test_cuts_that_kill_the_stock_recipe_are_named(tmp_path, caplog, fault):
    corpus = make_corpus(tmp_path / "corpus", **{fault: ["train-31", "dev-2"]})
    stock = Recipe(tmp_path / "stock", corpus)
    if fault == "nan":
        stock.train()
        assert not stock.is_finite()
    else:
        with pytest.raises(FileNotFoundError):
            stock.train()
    patched = Recipe(tmp_path / "patched", corpus, "helpers,sampler,guard")
    patched.train()
    assert patched.is_finite() and math.isfinite(patched.load()["valid_loss"])
    quarantine = (patched.folder / "exp" / "stability" / "quarantine.txt").read_text()
    assert "train-31" in quarantine and "dev-2" in caplog.text


def test_a_rejected_first_step_still_logs_saves_and_validates(tmp_path, clean, caplog):
    fault = "    if is_training and params.batch_idx_train == 1:\n        loss = loss * torch.nan\n"
    train = varied(("    return loss, Metrics", fault + "    return loss, Metrics"))
    patched = Recipe(tmp_path / "patched", clean, "helpers,sampler,guard", train)
    with caplog.at_level(logging.INFO):
        patched.train("--use-fp16", 1)
    lines = [line for line in caplog.messages if line.startswith("Epoch 1")]
    assert "batch 0" in lines[0] and "loss: inf" in lines[0] and "validation" in lines[1]
    assert not patched.load("checkpoint-1")["optimizer"]["state"] and patched.is_finite()


def test_the_script_goes_on_after_a_rollback(tmp_path, clean):
    fault = "if (params.cur_epoch, batch_idx) == (2, 2): model[0].weight.data.fill_(torch.nan)"
    train = varied(("batch_size = len", fault + "\n        batch_size = len"))
    patched = Recipe(tmp_path / "patched", clean, "helpers,sampler,guard", train)
    steps = [step for step, _ in patched.train("--num-epochs", 3)]
    final = patched.load("epoch-3")
    assert steps != sorted(steps) and patched.is_finite()
    assert math.isfinite(final["train_loss"]) and final["scheduler"]["base_lrs"][0] < 0.02
    saved = [int(path.stem.split("-")[1]) for path in patched.folder.glob("exp/checkpoint-*.pt")]
    assert sorted(saved) == list(range(1, final["batch_idx_train"] + 1))


@pytest.mark.parametrize(
    "train, levels",
    [(TRAIN, "sampler"), (SKIPS_ON_RESUME, "sampler,guard")],
    ids=["plain", "skips by itself"],
)
def test_resume_goes_on_at_the_right_batch(tmp_path, clean, train, levels):
    patched = Recipe(tmp_path / "patched", clean, levels, train)
    whole = patched.train()
    for start in (2, patched.load("epoch-1")["batch_idx_train"]):
        assert patched.train("--start-batch", start) == whole[start:]


def test_a_lower_rate_on_resume_is_obeyed(tmp_path, clean):
    for levels, rate in ((None, 0.02), ("guard", 0.005)):
        recipe = Recipe(tmp_path / str(levels), clean, levels)
        recipe.train("--num-epochs", 1)
        recipe.train("--start-batch", 3, "--base-lr", 0.005)
        assert recipe.load()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(rate)
