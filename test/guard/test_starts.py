"""Starting in a used exp dir: nothing is lost, and no batch is repeated or left out."""

import errno
import json
import os
import shlex
import sys
import warnings

import pytest
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import RoundRobinSampler, SimpleCutSampler, ZipSampler

from icefall_stability import (
    Guard,
    GuardConfig,
    InputError,
    StableBucketingSampler,
    load_checkpoint,
    save_checkpoint,
)

from .processes import exit_codes, start
from .rig import Net, ctc, fail_again, make_batch


class Killed(BaseException):
    pass


class Job:
    """A script of three epochs of ten steps, which saves as icefall's do."""

    def __init__(self, exp_dir, killed_at=None, loader=range(10), guarded=True, **flags):
        torch.manual_seed(0)
        self.exp_dir, self.model, self.seen = exp_dir, Net(), []
        self.optimizer = torch.optim.Adam(self.model.parameters(), flags.get("base_lr", 0.01))
        params = {"base_lr": 0.01, "start_epoch": 1, "num_epochs": 3, "start_batch": 0, **flags}
        self.params = params = {**params, "batch_idx_train": 0, "save_every_n": 4}
        checkpoint = self._load_named()
        config = GuardConfig.from_params(params)
        self.guard = Guard(
            self.model, self.optimizer, exp_dir=exp_dir, params=params, config=config
        )
        self.guard.resume(checkpoint)
        if guarded:
            self.guard.resume_unfinished()
        self.began_at = params["batch_idx_train"]
        try:
            self._train(loader, killed_at)
        except Killed:
            self.guard = None

    def _load_named(self):
        params = self.params
        if not (params["start_batch"] or params["start_epoch"] > 1):
            return None
        name = f"epoch-{params['start_epoch'] - 1}"
        name = f"checkpoint-{params['start_batch']}" if params["start_batch"] else name
        checkpoint = load_checkpoint(self.exp_dir / f"{name}.pt")
        self.model.load_state_dict(checkpoint["model"])
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        params["batch_idx_train"] = checkpoint["batch_idx_train"]
        params["start_epoch"] = checkpoint["cur_epoch"] + (not params["start_batch"])
        return checkpoint

    def _train(self, loader, killed_at):
        params, sampler = self.params, getattr(loader, "sampler", None)
        for epoch in range(params["start_epoch"], params["num_epochs"] + 1):
            params["cur_epoch"] = epoch
            if sampler:
                sampler.set_epoch(params["cur_epoch"])
            for item in self._batches(loader):
                params["batch_idx_train"] += 1
                self.seen.append(item)
                self.guard.step(make_batch(params["batch_idx_train"]), ctc)
                if params["batch_idx_train"] % 4 == 0:
                    self._save(f"checkpoint-{params['batch_idx_train']}", sampler, keep_last_k=1)
                if params["batch_idx_train"] == killed_at:
                    raise Killed
            self._save(f"epoch-{params['cur_epoch']}", sampler)
        self.guard.finish()

    def _batches(self, loader):
        return self.guard.batches(loader)

    def _save(self, name, sampler, **options):
        path = self.exp_dir / f"{name}.pt"
        save_checkpoint(
            path, self.model, None, self.params, self.optimizer, sampler=sampler, **options
        )


@pytest.fixture
def exp(tmp_path):
    return tmp_path / "my exp"


def contents(paths):
    return {path.read_bytes() for path in paths if path.is_file()}


def epochs(exp):
    return contents(exp.glob("epoch-*.pt"))


def everything(exp):
    return contents(exp.rglob("*"))


def test_the_same_command_goes_on_exactly(exp, tmp_path):
    Job(exp, killed_at=18)
    second, whole = Job(exp), Job(tmp_path / "whole")
    assert second.began_at == 16 and second.seen == whole.seen[16:]
    torch.testing.assert_close(second.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_it_goes_on_from_a_snapshot_that_is_further(exp):
    Job(exp, killed_at=15, guard_snapshot_every=7)
    second = Job(exp, guard_snapshot_every=7)
    assert second.began_at == 14 and second.seen[0] == 4 and len(second.seen) == 16


def test_a_finished_run_is_left_as_it_is_until_it_gets_more_epochs(exp, caplog):
    Job(exp)
    before = everything(exp)
    assert not Job(exp).seen and everything(exp) == before and "already finished" in caplog.text
    assert len(Job(exp, num_epochs=4).seen) == 10


@pytest.mark.parametrize("flags", [{"num_workers": 2}, {"num_epochs": 2}, {"layers": [2, 2]}])
def test_another_command_is_refused_with_commands_that_work(exp, monkeypatch, flags):
    Job(exp, killed_at=18, layers=[1, 1])
    before, flags = everything(exp), {"layers": [1, 1], **flags}
    monkeypatch.setattr(sys, "argv", ["train.py", "--exp-dir", str(exp)])
    with pytest.raises(InputError, match=r"\w+( \(list\))? was .*, and is") as caught:
        Job(exp, **flags)
    assert everything(exp) == before
    commands = [shlex.split(line) for line in str(caught.value).splitlines() if line[0] == " "]
    assert [words[-3:] for words in commands] == [
        [str(exp), "--guard-continue", "1"],
        [str(exp), "--guard-auto-resume", "0"],
    ]
    monkeypatch.undo()
    assert Job(exp, killed_at=19, guard_continue=True, **flags).began_at == 16
    assert Job(exp, guard_continue=True, **flags).began_at == 16


def test_other_tokens_under_the_same_name_make_another_command(exp, tmp_path):
    (tmp_path / "tokens.txt").write_text("a 0")
    Job(exp, killed_at=5, lang_dir=tmp_path)
    (tmp_path / "tokens.txt").write_text("b 0")
    with pytest.raises(InputError, match=r"lang_dir \(content\) was"):
        Job(exp, lang_dir=tmp_path)


def test_a_command_that_ends_before_the_run_s_epoch_is_not_told_to_go_on(exp):
    Job(exp, killed_at=26)
    before = everything(exp)
    with pytest.raises(InputError, match="num_epochs was 3, and is 2") as caught:
        Job(exp, num_epochs=2)
    assert "--guard-continue" not in str(caught.value)
    with pytest.raises(InputError, match="from epoch 3, which is past this command's last"):
        Job(exp, num_epochs=2, guard_continue=True)
    assert everything(exp) == before and Job(exp).began_at == 24


def test_a_stock_run_is_refused_or_continued(exp):
    Job(exp, killed_at=18)
    for path in exp.glob("*.pt"):
        checkpoint = torch.load(path, weights_only=False)
        torch.save({k: v for k, v in checkpoint.items() if k != "stability"}, path)
    (exp / "stability").rename(exp / "gone")
    with pytest.raises(InputError, match="had no guard"):
        Job(exp)
    assert Job(exp, guard_continue=True).began_at == 16


@pytest.mark.parametrize(
    "flags, began_at",
    [({"guard_auto_resume": False}, 0), ({"guarded": False}, 0), ({"start_epoch": 2}, 10)],
)
def test_what_a_start_would_overwrite_is_set_aside(exp, flags, began_at):
    Job(exp)
    before = epochs(exp)
    assert Job(exp, killed_at=began_at + 6, base_lr=0.005, **flags).began_at == began_at
    assert before <= everything(exp)
    names = {path.name for path in exp.glob("*.pt")}
    assert names == ({"epoch-1.pt", "checkpoint-16.pt"} if began_at else {"checkpoint-4.pt"})


def test_an_older_command_does_not_come_back_to_life(exp):
    Job(exp, killed_at=12)
    Job(exp, killed_at=17, start_epoch=2, base_lr=0.005)
    Job(exp, base_lr=0.002, guard_continue=True)
    before = contents(exp.glob("*.pt"))
    for flags in ({}, {"start_epoch": 2, "base_lr": 0.005}):
        with pytest.raises(InputError, match="base_lr was 0.002"):
            Job(exp, **flags)
    assert contents(exp.glob("*.pt")) == before


def test_the_file_that_the_command_names_outlives_keep_last_k(exp):
    Job(exp, killed_at=9)
    Job(exp, killed_at=26, start_batch=8, base_lr=0.005)
    assert Job(exp, start_batch=8, base_lr=0.005).began_at == 24


def test_a_named_file_stays_in_place_when_its_run_is_set_aside(exp):
    Job(exp)
    flags = {"finetune_ckpt": str(exp / "epoch-3.pt"), "num_epochs": 2}
    before = (exp / "epoch-3.pt").read_bytes()
    Job(exp, killed_at=2, guard_auto_resume=False, **flags)
    assert (exp / "epoch-3.pt").read_bytes() == before and Job(exp, **flags).began_at == 0


def test_what_cannot_be_read_is_waited_for_and_then_refused(exp, monkeypatch):
    Job(exp, killed_at=18)
    before, failures, real = everything(exp), [2], os.listdir

    def listdir(path):
        failures[0] -= 1
        if failures[0] >= 0:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(path)

    monkeypatch.setattr(os, "listdir", listdir)
    monkeypatch.setattr("icefall_stability.files.STORAGE_WAIT", 0.1)
    with pytest.raises(InputError, match="cannot be read: Stale file handle"):
        Job(exp)
    assert everything(exp) == before
    failures[0] = 1
    assert Job(exp).began_at == 16


def test_an_epoch_is_begun_again_only_on_request(exp, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    class OwnLoop(Job):
        def _batches(self, loader):
            return loader

    OwnLoop(exp, killed_at=17)
    before = epochs(exp)
    with pytest.raises(InputError, match=r"(?s)checkpoint-16.* epoch 2.*--guard-continue 1"):
        OwnLoop(exp)
    assert epochs(exp) == before
    job = OwnLoop(exp, guard_continue=True)
    assert (job.began_at, len(job.seen)) == (16, 20)


def test_a_newer_version_is_refused(exp):
    Job(exp, killed_at=5)
    checkpoint = torch.load(exp / "checkpoint-4.pt", weights_only=False)
    checkpoint["stability"]["version"] = 99
    torch.save(checkpoint, exp / "checkpoint-4.pt")
    with pytest.raises(InputError, match="Upgrade"):
        Job(exp)


def test_a_checkpoint_without_the_optimizer_is_not_gone_on_from(exp):
    Job(exp, killed_at=13)
    for name, outcome in (("checkpoint-12", 10), ("epoch-1", None)):
        checkpoint = torch.load(exp / f"{name}.pt", weights_only=False)
        torch.save({**checkpoint, "optimizer": None}, exp / f"{name}.pt")
        if outcome:
            assert Job(exp, killed_at=11).began_at == outcome
    with pytest.raises(InputError, match="has the optimizer's state"):
        Job(exp)


class Ids:
    def __getitem__(self, cuts):
        return [cut.id for cut in cuts]


@pytest.mark.parametrize("inner", [SimpleCutSampler, StableBucketingSampler])
@pytest.mark.parametrize(("kind", "second"), [(ZipSampler, 10), (RoundRobinSampler, 3)])
def test_a_sampler_of_samplers_loses_no_prefetched_batch(exp, tmp_path, kind, second, inner):
    def loader():
        sizes = {"a": 10, "b": second}
        parts = [CutSet([MonoCut(f"{p}{n}", 0, 1, 0) for n in range(sizes[p])]) for p in sizes]
        sampler = kind(*(inner(cuts, max_cuts=1) for cuts in parts))
        workers = {"num_workers": 1, "prefetch_factor": 3}
        return torch.utils.data.DataLoader(Ids(), sampler=sampler, batch_size=None, **workers)

    whole = Job(tmp_path / "whole", loader=loader(), num_epochs=1)
    Job(exp, killed_at=5, loader=loader(), num_epochs=1)
    assert Job(exp, loader=loader(), num_epochs=1).seen == whole.seen[4:]


def test_a_rollback_that_cannot_set_checkpoints_aside_gives_the_report(run, monkeypatch):
    def read_only(*args, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    run.train(10)
    torch.save(run.checkpoint(), run.exp_dir / "checkpoint-10.pt")
    monkeypatch.setattr("shutil.move", read_only)
    monkeypatch.setattr("pathlib.Path.rename", read_only)
    with pytest.raises(Exception, match="(?s)cannot be written.*Last good checkpoint: /"):
        fail_again(run)


def test_an_audit_that_cannot_read_the_best_snapshot_is_put_off(run, monkeypatch, caplog):
    def stale(*args, **options):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    run.train(10)
    with monkeypatch.context() as patch:
        patch.setattr("icefall_stability.files.STORAGE_WAIT", 0.1)
        patch.setattr(torch, "load", stale)
        run.train(10)
    assert caplog.text.count("an audit is put off") == 1
    assert run.guard.state_dict()["best"] == 8
    run.train(40)
    assert run.guard.state_dict()["best"] == 50 and not run.guard.rollbacks


def test_print_diagnostics_leaves_the_exp_dir_alone(exp):
    Job(exp)
    before, model = everything(exp), Net()
    params = {"print_diagnostics": True, "batch_idx_train": 0, "start_epoch": 1}
    guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp, params=params)
    guard.resume_unfinished()
    assert guard.step(make_batch(1), ctc).applied and everything(exp) == before
    assert json.loads((exp / "stability" / "status.json").read_text())["state"] == "finished"


def run_sequences(folder):
    from benchmarks.restarts import run_sequence

    warnings.simplefilter("ignore")
    statuses = set()
    for seed in (*range(6), 115, 588, 662):
        (folder / str(seed)).mkdir()
        statuses.update(run_sequence(seed, folder / str(seed)))
    assert statuses >= {0, 2, 143, -9}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_drawn_sequences_of_starts_signals_and_io_errors(tmp_path):
    assert exit_codes(start(run_sequences, tmp_path)) == [0]
