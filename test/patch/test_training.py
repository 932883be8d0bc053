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

from icefall_stability import read_quarantine
from icefall_stability.cli import main

from .toy import TRAIN, between, varied, write_recipe
from .toy_forms import DEEPSPEED, FINETUNE, FORMS, READS_FIRST_CUT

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
READS_LAST_INDEX = varied(
    ("    params.train_loss =", "    print(batch_idx)\n    params.train_loss =")
)


def make_corpus(folder, nan=(), missing=(), too_long=()):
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
            text *= 20 if name in too_long else 1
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

    def train(self, *flags, script="train.py"):
        """Returns the (step, cut IDs) of each forward pass."""
        sys.path.insert(0, str(self.folder))
        try:
            script = runpy.run_path(str(self.folder / script))
        finally:
            sys.path.remove(str(self.folder))
            sys.modules.pop("asr_datamodule", None)
            sys.modules.pop("train", None)
        words = ["--manifest-dir", self.corpus, "--exp-dir", self.folder / "exp", *flags]
        script["run"](script["get_parser"]().parse_args(list(map(str, words))))
        return script["SEEN"]

    def load(self, name="epoch-2"):
        return torch.load(self.folder / "exp" / f"{name}.pt", weights_only=False)

    def quarantined(self):
        return set(read_quarantine(self.folder / "exp" / "stability" / "quarantine.txt"))

    def is_finite(self):
        return all(tensor.isfinite().all() for tensor in self.load()["model"].values())


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus") / "clean")


HEALTHY = {
    "fp32": (TRAIN, []),
    "fp16": (TRAIN, ["--use-fp16", 1]),
    "no scaler, clipping": (PLAIN_STEP, []),
    "one function": (ONE_FUNCTION, []),
    **{form: (train, []) for form, train in FORMS.items()},
    "unpacks the batch, fp16": (FORMS["unpacks the batch"], ["--use-fp16", 1]),
    "accumulates without clipping": (FORMS["accumulates across epochs"], ["--base-lr", 0.01]),
    "DeepSpeed itself": (DEEPSPEED, ["--deepspeed"]),
}


@pytest.mark.parametrize("train, flags", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_is_unchanged(tmp_path, clean, train, flags):
    stock = Recipe(tmp_path / "stock", clean, train=train)
    patched = Recipe(tmp_path / "patched", clean, "helpers,guard", train)
    assert stock.train(*flags) == patched.train(*flags)
    theirs, ours = stock.load(), patched.load()
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    for key in ("grad_scaler", "scheduler", "train_loss", "valid_loss", "batch_idx_train"):
        assert ours[key] == theirs[key], key
    assert ours["train_loss"] < stock.load("epoch-1")["train_loss"]
    assert ("stability" in ours) == ("--deepspeed" not in flags)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_names_its_bad_cuts(tmp_path, caplog, form):
    corpus = make_corpus(tmp_path / "corpus", nan=["train-9", "dev-2"], missing=["train-20"])
    patched = Recipe(tmp_path / "patched", corpus, "helpers,sampler,guard", FORMS[form])
    patched.train()
    assert patched.is_finite() and "dev-2" in caplog.text
    assert patched.quarantined() == {"train-9", "train-20"}


@pytest.mark.parametrize("both", [False, True], ids=["train.py alone", "both"])
def test_a_script_that_imports_the_validation_goes_on_working(tmp_path, caplog, both):
    recipe = Recipe(tmp_path / "recipe", make_corpus(tmp_path / "corpus", nan=["dev-2"]))
    (recipe.folder / "finetune.py").write_text(FINETUNE)
    assert main(["patch", str(recipe.folder), *[str(recipe.folder / "finetune.py")] * both]) == 0
    recipe.train(script="finetune.py")
    assert math.isfinite(recipe.load()["valid_loss"]) == ("dev-2" in caplog.text) == both


def test_a_loss_that_the_script_hides_is_still_traced_to_its_cut(tmp_path):
    corpus = make_corpus(tmp_path / "corpus", too_long=["train-9"])
    patched = Recipe(tmp_path / "patched", corpus, "guard", FORMS["tests its loss"])
    patched.train()
    assert patched.is_finite() and patched.quarantined() == {"train-9"}


@pytest.mark.parametrize(
    "train",
    [READS_FIRST_CUT, TRAIN.replace('["supervisions"]["text"])', '["inputs"][0])')],
    ids=["cut", "row"],
)
def test_the_script_goes_on_after_a_first_batch_with_no_cut(tmp_path, clean, train):
    flags = ["--max-duration", 1, "--use-fp16", 1, "--num-epochs", 1]
    (_, first), *_ = Recipe(tmp_path / "stock", clean).train(*flags)
    corpus = make_corpus(tmp_path / "corpus", missing=first)
    patched = Recipe(tmp_path / "patched", corpus, "helpers,guard", train)
    patched.train(*flags)
    assert patched.quarantined() == set(first) and patched.load("epoch-1")["optimizer"]["state"]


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
    assert patched.quarantined() == {"train-31"} and "dev-2" in caplog.text


def test_a_rejected_first_step_still_logs_saves_and_validates(tmp_path, clean, caplog):
    fault = "    if is_training and params.batch_idx_train == 1:\n        loss = loss * torch.nan\n"
    train = varied(("    return loss, Metrics", fault + "    return loss, Metrics"))
    patched = Recipe(tmp_path / "patched", clean, "helpers,sampler,guard", train)
    with caplog.at_level(logging.INFO):
        patched.train("--use-fp16", 1)
    lines = [line for line in caplog.messages if line.startswith("Epoch 1")]
    assert "batch 0" in lines[0] and "loss: inf" in lines[0] and "validation" in lines[1]
    assert not patched.load("checkpoint-1")["optimizer"]["state"] and patched.is_finite()


@pytest.mark.parametrize("train", [TRAIN, FORMS["accumulates"]], ids=["plain", "accumulates"])
def test_the_script_goes_on_after_a_rollback(tmp_path, clean, train):
    fault = "if (params.cur_epoch, batch_idx) == (2, 2): model[0].weight.data.fill_(torch.nan)"
    train = varied(("batch_size = len", fault + "\n        batch_size = len"), code=train)
    patched = Recipe(tmp_path / "patched", clean, "helpers,sampler,guard", train)
    steps = [step for step, _ in patched.train("--num-epochs", 3)]
    final = patched.load("epoch-3")
    assert steps != sorted(steps) and patched.is_finite()
    assert math.isfinite(final["train_loss"])
    saved = [int(path.stem.split("-")[1]) for path in patched.folder.glob("exp/checkpoint-*.pt")]
    assert sorted(saved) == list(range(1, final["batch_idx_train"] + 1))


@pytest.mark.parametrize(
    "train, levels",
    [(TRAIN, "sampler"), (SKIPS_ON_RESUME, "sampler,guard"), (READS_LAST_INDEX, "sampler")],
    ids=["plain", "skips by itself", "reads its last index"],
)
def test_resume_goes_on_at_the_right_batch(tmp_path, clean, train, levels):
    patched = Recipe(tmp_path / "patched", clean, levels, train)
    whole = patched.train()
    for start in (2, patched.load("epoch-1")["batch_idx_train"]):
        assert patched.train("--start-batch", start) == whole[start:]


def test_the_stock_script_resumes_once_the_patch_is_undone(tmp_path, clean):
    patched = Recipe(tmp_path / "patched", clean, "helpers,sampler,guard")
    patched.train("--num-epochs", 1)
    stock = Recipe(tmp_path / "stock", clean)
    (patched.folder / "exp").rename(stock.folder / "exp")
    assert stock.train("--start-batch", 3)[0][0] == 4 and stock.is_finite()


def test_a_lower_rate_on_resume_is_obeyed(tmp_path, clean):
    for levels, rate in ((None, 0.02), ("guard", 0.005)):
        recipe = Recipe(tmp_path / str(levels), clean, levels)
        recipe.train("--num-epochs", 1)
        recipe.train("--start-batch", 3, "--base-lr", 0.005)
        assert recipe.load()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(rate)
