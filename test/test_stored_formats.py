"""Files as each format version wrote them. Never regenerate them: later code must read them.

In ``stored/v1``, all written by 0.1.0:

- ``guarded/`` is the exp dir of ``stored/program.py`` at step 270, after a NaN cut and a rollback
  from step 62. ``guarded-next.json`` has that run's next four batches and its weights after them.
- ``samplers.json`` has sampler states, each with the batches that every rank had still to see.
- ``work/`` is the recipe's work dir, stopped in its second epoch, without the features.

In ``stored/v2``, where the guard's state, the ledger and the quarantine are at version 2:

- ``preempted/`` is the exp dir of ``stored/job.py`` after a SIGTERM at step 70. It has had a NaN
  cut, two cuts listed by the user, and two rollbacks to step 50, which ``epoch-3.pt`` precedes.
  ``preempted-next.json`` has that run's next four batches and its weights after them.
- ``work/`` is the recipe's work dir after a SIGTERM in its second epoch, without the features.
- ``hung/`` has the incidents and the report of a hang.
- ``died-twice.txt`` is its record of deaths, after two further starts were killed in step 72.
- ``patched/`` has the toy recipe as ``patch`` left it, with no ``guard.finish()``.
"""

import json
import runpy
import shutil
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from lhotse import CutSet, load_manifest_lazy
from lhotse.testing.dummies import dummy_cut

from icefall_stability import StableBucketingSampler, average_checkpoints, read_quarantine
from icefall_stability.cli import main
from icefall_stability.sampling.state import SamplerState
from icefall_stability.testing import NanWeight

from .guard.rig import Eden, Rig
from .stored.job import Job, write_corpus_with_a_bad_cut
from .stored.program import SAMPLERS, Program, ids, write_corpus

V1 = Path(__file__).parent / "stored" / "v1"
V2 = V1.with_name("v2")
SAMPLER_STATES = json.loads((V1 / "samplers.json").read_text())


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("stored") / "cuts")


@pytest.fixture
def program(corpus, tmp_path):
    return Program(corpus, shutil.copytree(V1 / "guarded", tmp_path / "exp"))


def load(path):
    return torch.load(path, map_location="cpu", weights_only=False)


def assert_equal(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def sampler():
    cuts = CutSet.from_cuts(dummy_cut(n, duration=2.0) for n in range(40))
    return StableBucketingSampler(cuts, max_duration=20, shuffle=True)


def test_guard_state_ledger_and_quarantine(tmp_path):
    run = Rig(shutil.copytree(V1, tmp_path / "exp"), scheduler=Eden)
    run.guard.load_state_dict(json.loads((V1 / "guard.json").read_text()))
    assert (run.guard.base_lr, run.guard.rollbacks) == (0.0025, 1)
    assert run.guard.quarantined == read_quarantine(V1) == {"2-0"}
    assert run.step().applied


def test_sampler_state():
    resumed = sampler()
    resumed.load_state_dict(json.loads((V1 / "sampler.json").read_text()))
    assert sum(map(len, resumed)) == 20


def test_incidents(capsys):
    main(["doctor", str(V1), "--json"])
    kinds = {finding["kind"] for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert kinds >= {"rollback", "quarantine"}


@pytest.mark.library
def test_a_checkpoint_goes_on_as_its_run_did(program):
    guard, then = program.guard, json.loads((V1 / "guarded-next.json").read_text())
    assert (guard.base_lr, guard.rollbacks, guard.quarantined) == (0.005, 1, {"train-7"})
    steps, cuts = zip(*islice(program.steps(), 4))
    assert all(step.applied for step in steps)
    assert list(cuts) == then["cuts"]
    for name, value in program.model.state_dict().items():
        torch.testing.assert_close(value, torch.tensor(then["weights"][name]))


@pytest.mark.library
def test_a_rollback_returns_to_a_stored_snapshot(program):
    snapshot = load(next((V1 / "guarded" / "stability" / "snapshots").glob("*-250.pt")))
    steps = program.steps([NanWeight(step=3)])
    assert any(step.rolled_back for step, _ in islice(steps, 8))
    assert program.params["batch_idx_train"] == snapshot["batch_idx_train"] == 250
    assert_equal(program.model.state_dict(), snapshot["model"])
    assert_equal(program.model_avg.state_dict(), snapshot["model_avg"])
    assert_equal(program.optimizer.state_dict()["state"], snapshot["optimizer"]["state"])
    assert program.guard.rollbacks == 2
    assert not (program.exp_dir / "checkpoint-270.pt").exists()
    assert all(step.applied for step, _ in islice(steps, 3))


@pytest.mark.library
def test_checkpoints_can_be_averaged():
    paths = [V1 / "work" / "exp" / name for name in ("epoch-1.pt", "checkpoint-6.pt")]
    first, second = (load(path)["model"]["output.weight"] for path in paths)
    torch.testing.assert_close(average_checkpoints(paths)["output.weight"], (first + second) / 2)


def test_doctor_reads_an_exp_dir(capsys):
    main(["doctor", str(V1 / "guarded"), "--json"])
    kinds = {finding["kind"] for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert kinds >= {"rollback", "quarantine"}


@pytest.mark.library
@pytest.mark.parametrize("name", SAMPLER_STATES)
def test_a_sampler_state_leaves_the_very_same_batches(corpus, name):
    stored, cuts = SAMPLER_STATES[name], load_manifest_lazy(corpus / "train.jsonl")
    for rank, left in enumerate(stored["left"]):
        resumed = SAMPLERS[stored["kind"]](cuts, world_size=len(stored["left"]), rank=rank)
        resumed.load_state_dict(stored["state"])
        assert SamplerState.from_dict(resumed.state_dict()).to_dict() == stored["state"]
        assert [ids(batch) for batch in resumed] == left


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="the toy recipe needs torch 2.3")
def test_a_patched_script_trains_and_resumes(corpus, tmp_path, monkeypatch):
    for stored in (V2 / "patched").iterdir():
        shutil.copy(stored, tmp_path / stored.stem)
    monkeypatch.syspath_prepend(tmp_path)
    script = runpy.run_path(str(tmp_path / "train.py"))
    del sys.modules["asr_datamodule"]

    def train(*flags):
        words = ["--manifest-dir", corpus, "--exp-dir", tmp_path / "exp", "--use-fp16", 1, *flags]
        script["run"](script["get_parser"]().parse_args(list(map(str, words))))
        return load(tmp_path / "exp" / "epoch-2.pt")

    whole = train()
    assert whole["valid_loss"] < load(tmp_path / "exp" / "checkpoint-2.pt")["valid_loss"]
    status = json.loads((tmp_path / "exp" / "stability" / "status.json").read_text())
    assert "stability" in whole and status["state"] == "finished"
    assert train("--start-batch", 5)["batch_idx_train"] == whole["batch_idx_train"]


def test_a_work_dir_trains_on_and_decodes(tmp_path):
    from icefall_stability.recipe.files import read_json

    from .recipe.helpers import write_corpus as write_tones

    write_tones(tmp_path / "corpus")
    work = shutil.copytree(V1 / "work", tmp_path / "work")
    listing, tokens = work / "data" / "corpus.json", Path("data", "lang", "bpe.model")
    listing.write_text(listing.read_text().replace("/tmp/v1", str(tmp_path)))
    stored = json.loads(listing.read_text())
    assert read_json(work / "exp" / "results.json")["checkpoints"] == ["epoch-1.pt"]

    assert main(["prepare", "--work-dir", str(work)]) == 0  # computes the features again
    assert json.loads(listing.read_text()).items() >= stored.items()
    shutil.copy(V1 / "work" / tokens, work / tokens)  # another sentencepiece may write other bytes

    assert main(["decode", "--work-dir", str(work)]) == 0
    results = [json.loads((w / "exp" / "results.json").read_text()) for w in (work, V1 / "work")]
    assert results[0].items() >= {**results[1], "corpus": stored["source"]}.items()

    assert main(["train", "--work-dir", str(work)]) == 0
    last = load(work / "exp" / "epoch-2.pt")
    assert (last["batch_idx_train"], last["progress"]["batches_seen"]) == (8, 8)
    assert (last["hidden_size"], last["return_to_best"], last["warmup_steps"]) == (2, True, 4)
    assert last["progress"]["valid_loss"] < load(work / "exp" / "epoch-1.pt")["best_valid_loss"]


@pytest.fixture(scope="module")
def bad_corpus(tmp_path_factory):
    return write_corpus_with_a_bad_cut(tmp_path_factory.mktemp("stored") / "cuts")


@pytest.fixture
def preempted(tmp_path):
    return shutil.copytree(V2 / "preempted", tmp_path / "exp")


@pytest.mark.library
def test_a_preempted_run_goes_on_as_it_did_and_finishes(bad_corpus, preempted):
    job, then = Job(bad_corpus, preempted), json.loads((V2 / "preempted-next.json").read_text())
    assert job.went_on and job.params["batch_idx_train"] == 70
    assert (job.guard.base_lr, job.guard.rollbacks) == (0.005, 2)
    steps = job.steps()
    assert [cuts for _, cuts in islice(steps, 4)] == then["cuts"]
    for name, value in job.model.state_dict().items():
        torch.testing.assert_close(value, torch.tensor(then["weights"][name]))
    assert all(step.applied for step, _ in steps)
    before, now = (
        json.loads((folder / "stability" / "status.json").read_text())
        for folder in (V2 / "preempted", preempted)
    )
    assert (now["state"], now["steps_made_up"]) == ("finished", before["steps_lost"])
    assert all(isinstance(now[key], type(value)) for key, value in before.items())


@pytest.mark.library
def test_a_failure_after_the_stored_ones_returns_to_a_stored_snapshot(bad_corpus, preempted):
    snapshot = load(next(preempted.glob("stability/snapshots/*-50.pt")))
    job = Job(bad_corpus, preempted)
    assert next(job.steps([NanWeight(step=1)]))[0].rolled_back
    assert_equal(job.model.state_dict(), snapshot["model"])
    assert (job.params["batch_idx_train"], job.guard.base_lr) == (50, 0.005)


@pytest.mark.library
def test_the_ledger_keeps_a_base_lr_that_was_lowered_after_the_checkpoint(bad_corpus, preempted):
    (preempted / "checkpoint-70.pt").unlink()
    assert load(preempted / "epoch-3.pt")["stability"]["ledger"]["base_lr"] == 0.02
    job = Job(bad_corpus, preempted)
    assert (job.params["start_epoch"], job.guard.base_lr, job.guard.rollbacks) == (4, 0.005, 2)


@pytest.mark.library
def test_a_new_run_keeps_the_quarantine_and_the_earlier_status(bad_corpus, preempted):
    job = Job(bad_corpus, preempted, num_epochs=1, guard_auto_resume=False)
    listed = {"take #2", "train-11", "train-7"}
    assert not job.went_on and job.guard.quarantined == read_quarantine(preempted) == listed
    trained = {cut_id for _, cuts in job.steps() for cut_id in cuts}
    assert trained == {f"train-{number}" for number in range(48)} - listed
    (kept,) = preempted.glob("stability/earlier-runs/*/status.json")
    assert kept.read_bytes() == (V2 / "preempted" / "stability" / "status.json").read_bytes()


@pytest.mark.library
def test_the_record_of_deaths_spares_a_third_start(bad_corpus, preempted):
    shutil.copy(V2 / "died-twice.txt", preempted / "stability" / "batch-0.txt")
    steps = islice(Job(bad_corpus, preempted).steps(), 3)
    assert [step.applied for step, _ in steps] == [True, False, True]
    last = json.loads((preempted / "stability" / "incidents.jsonl").read_text().splitlines()[-1])
    assert (last["kind"], last["step"]) == ("fatal_batch", 72)


@pytest.mark.library
def test_a_failure_is_replayed(bad_corpus, preempted, capsys):
    folder = preempted / "stability" / "failures" / "step-54"
    with pytest.raises(SystemExit, match="0"):
        next(Job(bad_corpus, preempted, guard_replay=str(folder)).steps())
    report, record = capsys.readouterr().out, json.loads((folder / "record.json").read_text())
    assert f"Replay of step 54, on 3 cuts ({', '.join(record['cuts'])})" in report
    assert "Even fp32 is not finite, from 0 on." in report


def test_doctor_reads_the_status_and_the_failure_record(capsys):
    main(["doctor", str(V2 / "preempted"), "--json"])
    found = json.loads(capsys.readouterr().out)
    (note,) = (finding for finding in found["findings"] if finding["kind"] == "preempted")
    assert found["preempted"] and "checkpoint-70.pt" in note["evidence"][0]["text"]
    (failure,) = found["failures"]
    assert (failure["step"], failure["first_non_finite"]) == (54, "0.weight")


def test_doctor_reads_a_hang(capsys):
    main(["doctor", str(V2 / "hung"), "--json"])
    assert "hang" in {
        finding["kind"] for finding in json.loads(capsys.readouterr().out)["findings"]
    }


def test_a_preempted_work_dir_trains_on(tmp_path):
    from .recipe.helpers import write_corpus as write_tones

    write_tones(tmp_path / "corpus")
    work = shutil.copytree(V2 / "work", tmp_path / "work")
    listing, tokens = work / "data" / "corpus.json", Path("data", "lang", "bpe.model")
    listing.write_text(listing.read_text().replace("/tmp/v2", str(tmp_path)))
    assert main(["prepare", "--work-dir", str(work)]) == 0
    shutil.copy(V2 / "work" / tokens, work / tokens)

    assert main(["train", "--work-dir", str(work)]) == 0
    before, last = load(V2 / "work" / "exp" / "checkpoint-6.pt"), load(work / "exp" / "epoch-2.pt")
    assert (last["batch_idx_train"], last["progress"]["batches_seen"]) == (8, 8)
    assert last["progress"]["untrained_loss"] == before["untrained_loss"]
    assert last["stability"]["ledger"]["run"] == before["stability"]["ledger"]["run"]
