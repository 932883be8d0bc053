import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from icefall_stability.cli import main
from icefall_stability.recipe import demo, prepare
from icefall_stability.recipe.synthetic import write_synthetic_corpus

from .helpers import ENV, QUICK, ROOT, as_flags


def run_sh(name, *flags, cwd):
    """In the tests' own environment, where it must find all it needs."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**ENV, "PATH": path, "PYTHONPATH": "", "PIP_NO_INDEX": "1"}
    command = [ROOT / "egs" / name / "run.sh", *flags]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)


def test_all_stages_with_spaces_in_relative_paths(corpus_dir, tmp_path):
    flags = ["--corpus-dir", corpus_dir.name, "--work-dir=my work", *as_flags(QUICK)]
    done = run_sh("librispeech", *flags, "--num-epochs", "2", "--avg", "2", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"Stage (\d)", done.stdout) == list("123456")
    exp_dir = tmp_path / "my work" / "exp"
    results = json.loads((exp_dir / "results.json").read_text())
    assert results["wer"].keys() == {"dev-tones", "test-tones"}
    assert results["checkpoints"] == ["epoch-1.pt", "epoch-2.pt"]
    assert "<html" in (exp_dir / "report.html").read_text()
    advice = done.stdout.splitlines()[-1].replace("AUDIO...", "3-7-0000.flac")
    chapter = corpus_dir / "test-tones" / "3" / "7"
    heard = subprocess.check_output(["bash", "-c", advice], cwd=chapter, text=True)
    assert heard.startswith("3-7-0000.flac\t")

    other = run_sh("librispeech", *flags, "--model", "zipformer", cwd=tmp_path)
    assert other.returncode == 2 and "began with --model ds2" in other.stderr


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--bse-lr", "1"], "--bse-lr"),
        (["--stage", "one"], "a stage is a number"),
        (["--corpus-dir"], "--corpus-dir needs a value"),
    ],
)
def test_a_bad_flag_stops_it_before_any_work(tmp_path, flags, cause):
    done = run_sh("librispeech", "--work-dir", "work", *flags, cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr
    assert not (tmp_path / "work").exists()


def test_thchs30_scores_characters_of_synthetic_mandarin(tmp_path):
    pytest.importorskip("espeakng_loader")
    write_synthetic_corpus(tmp_path / "thchs", "thchs30", utterances=16)
    flags = ["--corpus-dir", "thchs", "--work-dir", "work", "--stop-stage", "1"]
    done = run_sh("thchs30", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    work_dir = ["--work-dir", str(tmp_path / "work")]
    assert main(["train", *work_dir, *as_flags(QUICK), "--num-epochs", "1"]) == 0
    assert main(["decode", *work_dir]) == 0
    exp_dir = tmp_path / "work" / "exp"
    assert json.loads((exp_dir / "results.json").read_text())["cer"].keys() == {"dev", "test"}
    transcripts = next(exp_dir.glob("greedy_search/recogs-test-*")).read_text(encoding="utf-8")
    assert re.search(r"ref=\['[\u4e00-\u9fff]', '[\u4e00-\u9fff]'", transcripts)


def test_the_demo_dies_without_the_guard_and_learns_with_it(tmp_path, capsys, monkeypatch):
    pytest.importorskip("espeakng_loader")
    monkeypatch.setattr(prepare, "_SYNTHETIC_UTTERANCES", 200)
    monkeypatch.setitem(demo._FLAGS, "num_epochs", 3)
    assert main(["demo", "--work-dir", str(tmp_path)]) == 0
    accident, shown = " ".join(capsys.readouterr().out.split()).split(" 2. base_lr")
    assert "outcome finished finished base_lr at the end 0.01 0.01" in accident
    dead, alive = map(float, re.search(r"epoch 3 ([\d.]+) ([\d.]+)", accident).groups())
    assert alive < dead and "rollback" in accident
    assert re.search(r"are sound.* Of ([1-9]\d*) lost steps, \1 were made up", accident)

    assert re.search(r"outcome NaN weights from step \d+ finished", shown)
    assert float(re.search(r"epoch 3 \(dead\) ([\d.]+)", shown)[1]) < 1.5
    assert float(re.search(r"base_lr at the end 0.1 ([\d.]+)", shown)[1]) < 0.1
    assert "quarantine: 1 cut (damaged)" in shown and "rollback" in shown
