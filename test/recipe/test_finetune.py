import shutil

import pytest
import torch

from icefall_stability.cli import main
from icefall_stability.err import InputError
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.prepare import prepare
from icefall_stability.recipe.train import train

from .helpers import Interrupt, load, log_of, same_weights, write_corpus

RUN = {"max_duration": 4.0, "tensorboard": False, "save_every_n": 1, "num_epochs": 2}


def prepared(folder, edit):
    """With BPE pieces, where the exported model has characters."""
    corpus = write_corpus(folder / "corpus")
    path = corpus / "train-tones/1/7/1-7.trans.txt"
    path.write_text(edit(path.read_text()))
    return prepare(folder / "work", corpus, vocab_size=20, speed_perturb=False).work_dir


@pytest.fixture(scope="module")
def new_work_dir(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("new"), lambda text: text.replace("\n", "É\n", 1))


def test_starts_from_the_model_with_its_tokens_at_a_lower_rate(new_work_dir, exported, tmp_path):
    dirs = ["--work-dir", str(new_work_dir), "--exp-dir", str(tmp_path)]
    assert main(["train", *dirs, "--finetune-ckpt", str(exported), "--num-epochs", "1"]) == 0
    last, first = load(tmp_path / "epoch-1.pt"), load(exported)
    assert (last["base_lr"], last["hidden_size"]) == (0.0003, 24)
    weights = (each["model"]["output.weight"] for each in (last, first))
    torch.testing.assert_close(*weights, atol=0.005, rtol=0)
    assert "1 of the cuts ('1-7-0000'). They lack the characters 'É'" in log_of(tmp_path)
    assert decode(new_work_dir, tmp_path)["test-tones"] < 25
    assert main(["export", *dirs, "--output", str(tmp_path / "tuned.pt")]) == 0
    assert load(tmp_path / "tuned.pt")["tokens"] == first["tokens"]


def test_a_requeued_run_goes_on_from_its_own_checkpoint(new_work_dir, exported, tmp_path):
    model, cut = shutil.copy(exported, tmp_path), tmp_path / "cut"
    train(new_work_dir, tmp_path / "whole", finetune_ckpt=model, **RUN)
    with pytest.raises(KeyboardInterrupt):
        train(new_work_dir, cut, faults=[Interrupt(3)], finetune_ckpt=model, **RUN)
    shutil.rmtree(cut / "lang")  # as on a machine that does not share the exp dir
    with pytest.raises(KeyboardInterrupt):
        train(new_work_dir, cut, faults=[Interrupt(5)], **RUN)
    (tmp_path / exported.name).unlink()
    train(new_work_dir, cut, finetune_ckpt=model, **RUN)
    assert same_weights(tmp_path / "whole" / "epoch-2.pt", cut / "epoch-2.pt")
    assert log_of(cut).count("Fine-tuning") == 1


def test_text_in_another_case_is_refused(exported, tmp_path):
    with pytest.raises(InputError, match="little but <unk>.*differ in letter case"):
        train(prepared(tmp_path, str.lower), finetune_ckpt=exported, **RUN)


def test_flags_and_runs_that_do_not_fit_the_model_are_refused(
    work_dir, trained, exported, tmp_path
):
    with pytest.raises(InputError, match="has --hidden-size 24, so it cannot be fine-tuned with 8"):
        train(work_dir, tmp_path, finetune_ckpt=exported, hidden_size=8)
    with pytest.raises(InputError, match="no exported model.*export"):
        train(work_dir, tmp_path, finetune_ckpt=trained / "epoch-1.pt")
    with pytest.raises(InputError, match="began without --finetune-ckpt.*--exp-dir"):
        train(work_dir, shutil.copytree(trained, tmp_path / "exp"), finetune_ckpt=exported)
