import errno
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch

from icefall_stability import TrainingAborted, read_quarantine, sole_writer
from icefall_stability.cli import main
from icefall_stability.err import InputError
from icefall_stability.recipe.corpus import Corpus
from icefall_stability.recipe.data import train_loader
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.overfit import overfit
from icefall_stability.recipe.prepare import prepare
from icefall_stability.recipe.settings import Settings
from icefall_stability.recipe.train import train
from icefall_stability.testing import NanInput, NanWeight, OutOfMemory

from .helpers import ENV, QUICK, SMALL, as_flags, load, log_of, write_corpus


def test_learns_and_decodes_an_average(work_dir, trained):
    rates = decode(work_dir, trained, avg=2)
    assert rates.keys() == {"dev-tones", "test-tones"} and max(rates.values()) < 15
    results = json.loads((trained / "results.json").read_text())
    assert results["wer"] == rates and results["checkpoints"] == ["epoch-5.pt", "epoch-6.pt"]
    assert decode(work_dir, trained, epoch=1)["dev-tones"] > rates["dev-tones"]


def test_leaves_icefalls_files_keys_and_lines(trained, capsys):
    assert len(list(trained.glob("checkpoint-*.pt"))) == 5
    assert any((trained / "tensorboard").iterdir())
    keys = {"model", "optimizer", "scheduler", "grad_scaler", "sampler", "batch_idx_train"}
    assert keys | {"stability", "best_valid_loss"} <= load(trained / "epoch-6.pt").keys()
    assert main(["doctor", str(trained), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "healthy"


def test_validates_first_every_n_and_last_and_reports_the_best(trained):
    log = log_of(trained)
    events = re.findall(r"Epoch 1, (validation|batch \d+)", log)
    assert events[:3] == ["validation", "batch 0", "validation"]
    assert events[3].startswith("batch") and events[4:] == ["validation"]
    best = min(map(float, re.findall(r"validation: loss=([\d.e-]+)", log)))
    assert f"Best validation loss: {best:.4g}," in log.splitlines()[-1]
    assert load(trained / "best-valid-loss.pt")["best_valid_loss"] == pytest.approx(best, rel=1e-3)


def test_a_finished_run_is_left_alone_and_a_longer_one_keeps_its_settings(
    work_dir, trained, tmp_path
):
    exp_dir = shutil.copytree(trained, tmp_path / "exp")
    train(work_dir, exp_dir)
    assert not (exp_dir / "epoch-7.pt").exists()
    with pytest.raises(InputError, match="began with --model ds2.*--work-dir"):
        train(work_dir, exp_dir, model="zipformer")
    with pytest.raises(InputError, match="base_lr was 0.02, and is 0.005"):
        train(work_dir, exp_dir, num_epochs=7, base_lr=0.005)
    train(work_dir, exp_dir, num_epochs=7, base_lr=0.005, guard_continue=True)
    before, after = (load(exp_dir / f"epoch-{n}.pt") for n in (6, 7))
    assert after["hidden_size"] == SMALL["hidden_size"]
    assert after["scheduler"]["base_lrs"] == [0.005]
    assert after["scheduler"]["last_epoch"] > before["scheduler"]["last_epoch"]


def test_start_epoch_goes_back_and_decode_follows_it(work_dir, trained, tmp_path):
    exp_dir = shutil.copytree(trained, tmp_path / "exp")
    train(work_dir, exp_dir, start_epoch=2, num_epochs=2)
    decode(work_dir, exp_dir)
    assert json.loads((exp_dir / "results.json").read_text())["checkpoints"] == ["epoch-2.pt"]


def test_a_test_only_corpus_is_decoded_by_the_trained_model(work_dir, trained, tmp_path):
    work = shutil.copytree(work_dir, tmp_path / "work")
    prepare(work, write_corpus(tmp_path / "sample", train=0, dev=0))
    assert decode(work)["sample-test-tones"] < 25


@pytest.mark.parametrize(
    "command, cause",
    [
        ("train --base-lr nan", "--base-lr is nan"),
        ("train --num-epochs 0", "--num-epochs is 0; give 1 or more"),
        ("train --lr-power 1", "--lr-power is 1.0; give 0 or less"),
        ("train --world-size 0", "--world-size is 0"),
        ("train --use-fp16 --use-bf16 1", "not both"),
        ("train --batch-size 4", "no effect without --sampler"),
        ("train --return-to-best", "no effect without --patience"),
        ("train --start-batch 123", "There is no"),
        ("train --overfit 9999", "--overfit is 9999"),
        ("decode --avg 7", "give 1 to 6"),
        ("decode --epoch 9", "Saved epochs: [1, 2, 3, 4, 5, 6]"),
        ("decode --exp-dir nowhere", "no finished epoch"),
        ("train --work-dir nowhere", "no prepared data"),
    ],
)
def test_bad_flags_name_their_cause(work_dir, trained, tmp_path, capsys, command, cause):
    name, *flags = command.split()
    exp_dir = trained if name == "decode" else tmp_path
    assert main([name, "--work-dir", str(work_dir), "--exp-dir", str(exp_dir), *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "module, flags, advice",
    [
        ("k2", ["--loss", "pruned-rnnt"], "k2-fsa.github.io"),
        ("zipformer", ["--model", "zipformer"], "pip install '.[zipformer]'"),
    ],
)
def test_a_missing_package_says_how_to_get_it(
    work_dir, tmp_path, capsys, monkeypatch, module, flags, advice
):
    for name in [module, *(name for name in sys.modules if name.startswith(module + "."))]:
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["train", "--work-dir", str(work_dir), "--exp-dir", str(tmp_path), *flags]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"use_bf16": True},
        {"use_fp16": True},
        {"use_fp16": True, "rnn_type": "relu"},
        {"rnn_type": "gru", "accumulate": 2, "clip_norm": 50.0},
        {"sampler": "batch_shuffle_clipped", "batch_size": 4},
    ],
    ids=str,
)
def test_variants_lower_the_loss(work_dir, tmp_path, settings):
    if "use_fp16" in settings and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch has no gradient scaler for the CPU")
    flags = as_flags({**QUICK, **settings, "num_epochs": 1})
    assert main(["train", "--work-dir", str(work_dir), "--exp-dir", str(tmp_path), *flags]) == 0
    first, last = map(float, re.findall(r"validation: loss=([\d.]+)", log_of(tmp_path)))
    assert last < first


def test_survives_injected_faults(work_dir, tmp_path):
    faults = [NanInput(cut_id="1-7-0005"), OutOfMemory(step=3), NanWeight(step=16)]
    train(work_dir, tmp_path, faults=faults, **QUICK, num_epochs=3)
    assert read_quarantine(tmp_path) == {"1-7-0005"}
    assert log_of(tmp_path).count("Stability guard: rollback") == 1
    steps = [load(tmp_path / f"epoch-{n}.pt")["batch_idx_train"] for n in (1, 2, 3)]
    assert steps == [steps[0] * n for n in (1, 2, 3)]
    train(work_dir, tmp_path, start_epoch=2, num_epochs=2)  # from the file that the guard wrote
    assert load(tmp_path / "epoch-2.pt")["batch_idx_train"] == steps[1]
    assert decode(work_dir, tmp_path).keys() == {"dev-tones", "test-tones"}


def test_a_model_no_better_than_untrained_fails_the_run_every_time(work_dir, tmp_path, capsys):
    flags = as_flags({**QUICK, "base_lr": 1e-9, "num_epochs": 10, "work_dir": work_dir})
    for _ in range(2):
        assert main(["train", "--exp-dir", str(tmp_path), *flags]) == 1
        assert "no better than the untrained" in capsys.readouterr().err
    assert main(["doctor", str(tmp_path)]) == 1


def test_goes_on_from_the_checkpoint_that_an_abort_leaves(work_dir, tmp_path):
    faults = [NanInput(step=step) for step in range(15, 200)]
    with pytest.raises(TrainingAborted) as aborted:
        train(work_dir, tmp_path, faults=faults, **QUICK, num_epochs=8)
    advice = re.search(r"--start-batch \d+", str(aborted.value))[0].split()
    (tmp_path / "stability" / "quarantine.txt").write_text("")
    dirs = ["--work-dir", str(work_dir), "--exp-dir", str(tmp_path)]
    assert main(["train", *dirs, *advice]) == 0
    assert load(tmp_path / "epoch-8.pt")["hidden_size"] == SMALL["hidden_size"]


def test_an_unalignable_cut_is_named_and_left_out(corpus_dir, tmp_path):
    path = corpus_dir / "train-tones/1/7/1-7.trans.txt"
    path.write_text(path.read_text().replace("1-7-0002", "1-7-0002" + " A B" * 40))
    prepare(tmp_path / "work", corpus_dir, speed_perturb=False)
    train(tmp_path / "work", **QUICK, num_epochs=1)
    assert "Leaving out cut 1-7-0002" in log_of(tmp_path / "work" / "exp")
    assert not (tmp_path / "work" / "exp" / "stability" / "incidents.jsonl").exists()


def test_plateau_anneals_and_returns_to_the_best_weights(work_dir, tmp_path):
    # Noise at this rate makes some validations worse than the best.
    flags = {
        "base_lr": 0.3,
        "warmup_steps": 1,
        "valid_interval": 1,
        "save_every_n": 1,
        "keep_last_k": 99,
    }
    train(work_dir, tmp_path, **QUICK, **flags, num_epochs=1, patience=1, return_to_best=True)
    saved = [load(tmp_path / f"checkpoint-{step}.pt") for step in range(1, 11)]
    worse = next(c for c in saved if c["progress"]["valid_loss"] > c["best_valid_loss"])
    best = saved[worse["progress"]["best_step"] - 1]
    assert worse["scheduler"]["plateau_scale"] == 0.75
    assert all(torch.equal(worse["model"][key], value) for key, value in best["model"].items())


@pytest.mark.parametrize("off", ["enable_musan", "enable_spec_aug"])
def test_each_augmentation_follows_the_epoch_and_not_the_batch(work_dir, off):
    loader = train_loader(Corpus.load(work_dir), Settings(**{off: False}))
    cuts = next(iter(loader.sampler))

    def features(cuts, epoch):
        loader.dataset.epoch = epoch
        batch = loader.dataset[cuts]
        rows = zip(batch["supervisions"]["cut"], batch["inputs"])
        return {cut.id: inputs[: cut.num_frames] for cut, inputs in rows}

    whole, later, part = features(cuts, 1), features(cuts, 2), features(cuts.subset(last=5), 1)
    torch.testing.assert_close(part, {name: whole[name] for name in part}, atol=1e-3, rtol=0)
    assert sum(not torch.equal(whole[name], later[name]) for name in whole) > len(whole) / 2
    assert {cut.id: cut.num_frames for cut in cuts} == {k: len(v) for k, v in whole.items()}


def test_overfit_tells_success_from_failure(work_dir, capsys):
    assert overfit(work_dir, 2, **SMALL, base_lr=0.02)
    assert "the loss reached zero" in capsys.readouterr().out
    assert not overfit(work_dir, 2, **SMALL, base_lr=1e-7, num_epochs=10)
    assert "did NOT reach zero" in capsys.readouterr().out


def test_a_second_run_cannot_share_the_exp_dir(tmp_path):
    attempt = (
        "import pathlib, sys; from icefall_stability import sole_writer\n"
        "with sole_writer(pathlib.Path(sys.argv[1]), patience=0): pass"
    )
    command = [sys.executable, "-c", attempt, tmp_path]
    with sole_writer(tmp_path):
        refused = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert "Another run is still writing" in refused.stderr
    assert subprocess.run(command, env=ENV).returncode == 0


def test_a_file_system_without_locks_does_not_stop_a_run(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    with sole_writer(tmp_path / "exp", patience=0):
        assert (tmp_path / "exp").is_dir()
