"""Why the output is empty or wrong. The files are made up, in icefall's formats."""

import math
import os

import pytest
import torch

from icefall_stability.cli import main

from .logs import kinds, learning, make_log

TEXTS = ["THE RIVER RUNS PAST A MILL", "SEVEN DOGS DON'T JUMP", "A QUIET (OLD) MILL"]
OUTPUTS = {
    "empty_output": lambda text: "",
    "unknown_output": lambda text: " ".join("⁇" for _ in text.split()),
    "output_case": str.lower,
    "wrong_output": lambda text: text[::-1].replace("A", "E"),
}
ALL_FILES = ("recogs", "errs", "wer-summary")


@pytest.fixture
def exp(tmp_path):
    (tmp_path / "my exp" / "log").mkdir(parents=True)
    return tmp_path / "my exp"


def train(exp, epochs=10, epoch_size=1000, **more):
    log = make_log(steps=epochs * epoch_size, epoch_size=epoch_size, **more)
    (exp / "log" / "log-train").write_text(log)


def decode(
    exp, output, weights="epoch-10-avg-1", files=ALL_FILES, folder="greedy_search", **params
):
    rate = 3.5 if output(TEXTS[0]) == TEXTS[0] else 100.0
    recogs, errs = "", f"%WER = {rate:.2f}\n\nPER-UTT DETAILS: corr or (ref->hyp)  \n"
    for n, text in enumerate(TEXTS):
        recogs += f"cut-{n}:\tref={text.split()}\ncut-{n}:\thyp={output(text).split()}\n"
        aligned = text if output(text) == text else f"({text}->{output(text) or '*'})"
        errs += f"cut-{n}:\t{aligned}\n"
    contents = {"recogs": recogs, "errs": errs, "wer-summary": f"settings\tWER\ngreedy\t{rate}\n"}
    (exp / folder).mkdir(parents=True, exist_ok=True)
    for name in files:
        (exp / folder / f"{name}-test-{weights}.txt").write_text(contents[name], encoding="utf-8")
    log = f"INFO [decode.py:1] Decoding started\nINFO [decode.py:2] {params}\n"
    (exp / folder / f"log-decode-{weights}-2024").write_text(log)


def words(report):
    return " ".join(f"{finding['message']} {finding['advice']}" for finding in report["findings"])


@pytest.mark.parametrize("files", [ALL_FILES, ("recogs",), ("errs",)])
def test_each_fault_is_named_from_either_file(doctor, exp, files):
    train(exp)
    decode(exp, str, files=files)
    assert (doctor(exp)["status"], kinds(doctor(exp))) == ("healthy", [])
    for kind, output in OUTPUTS.items():
        decode(exp, output, files=files)
        report = doctor(exp)
        assert (kinds(report), report["flags"]) == ([kind], [])
        assert report["status"] == ("healthy" if kind == "output_case" else "failed")
        assert "too few" not in words(report) and "averaging" not in words(report)
        assert TEXTS[0] in report["findings"][0]["evidence"][0]["text"]


def test_a_summary_alone_gives_the_rate(doctor, exp):
    decode(exp, OUTPUTS["empty_output"], files=["wer-summary"], folder="streaming/greedy_search")
    for path in (exp, *exp.glob("*/*/wer-*")):
        report = doctor(path)
        assert (kinds(report), report["decodings"][0]["error_rate"]) == (["wrong_output"], 100)


@pytest.mark.parametrize("unknown", ["<unk>", "<UNK>", "< u n k >", "⁇⁇"])
def test_the_spellings_of_unknown(doctor, exp, unknown):
    decode(exp, lambda text: unknown, files=["recogs"])
    assert kinds(doctor(exp)) == ["unknown_output"]


def test_too_few_steps_go_by_the_checkpoints_count(doctor, exp):
    train(exp, epoch_size=10, model_warm_step=3000)
    torch.save({"model": {}, "batch_idx_train": 100}, exp / "epoch-10.pt")
    decode(exp, OUTPUTS["empty_output"])
    said = words(doctor(exp))
    assert "about 100, which is inside the script's warm-up of 3,000" in said
    assert "about 300 epochs" in said


@pytest.mark.parametrize("begins", [{"do_finetune": True}, {"first_step": 450, "start_epoch": 10}])
def test_steps_are_not_blamed_if_the_model_may_have_had_more(doctor, exp, begins):
    train(exp, epoch_size=50, **begins)
    decode(exp, OUTPUTS["empty_output"])
    assert "too few steps" not in words(doctor(exp))


@pytest.mark.parametrize(
    "weights, early",
    [("epoch-10-avg-9", True), ("epoch-10_avg-5", False), ("iter-10000-avg-3", True)],
)
def test_averaging_over_early_epochs(doctor, exp, weights, early):
    train(exp, save_every_n=3000)
    decode(exp, OUTPUTS["empty_output"], weights)
    assert ("averaging over early" in words(doctor(exp))) == early
    decode(exp, str)  # the model itself is well
    assert (doctor(exp)["status"], kinds(doctor(exp))) == ("healthy", ["empty_output"])


def test_an_older_script_names_its_weights_only_in_its_log(doctor, exp):
    train(exp)
    decode(exp, OUTPUTS["empty_output"], "no_rescore", folder=".", epoch=10, avg=10)
    assert "--epoch 10 --avg 10" in words(doctor(exp))


@pytest.mark.parametrize("model, other", [("/a/lang_500/bpe.model", 0), ("mine/bpe.model", 1)])
def test_other_tokens(doctor, exp, model, other):
    train(exp, bpe_model="data/lang_500/bpe.model")
    decode(exp, OUTPUTS["wrong_output"], bpe_model=model)
    assert ("--bpe-model data/lang_500/bpe.model" in words(doctor(exp))) == other


def test_an_early_decoding_does_not_fail_a_run_that_went_on(doctor, exp):
    train(exp)
    decode(exp, OUTPUTS["empty_output"], "epoch-1-avg-1")
    report = doctor(exp)
    assert report["status"] == "healthy" and "since gone on" in words(report)


def test_results_from_before_the_run_was_trained_again(doctor, exp):
    train(exp)
    decode(exp, OUTPUTS["unknown_output"], files=["recogs"])
    os.utime(next(exp.glob("*/recogs-*")), (1e9, 1e9))
    assert (doctor(exp)["status"], kinds(doctor(exp))) == ("healthy", ["stale_decoding"])


def test_a_dead_model_is_the_cause_of_its_output(doctor, exp):
    train(exp, loss=lambda step: learning(step) if step < 5500 else math.nan)
    decode(exp, OUTPUTS["empty_output"])
    report = doctor(exp)
    assert kinds(report) == ["dead_model", "empty_output"]
    assert "training itself went wrong" in words(report) and report["flags"]


def test_transcripts_stay_text(exp, tmp_path, capsys):
    decode(exp, lambda text: "<script>\x1b[2J</script>" * 3, files=["errs"])
    assert main(["doctor", str(exp), "--html", str(tmp_path / "page.html")]) == 1
    assert "<script>" in (shown := capsys.readouterr().out) and "\x1b" not in shown
    assert "<script>" not in (tmp_path / "page.html").read_text()
