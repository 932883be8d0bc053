"""Real signals, real deaths and real hangs, each in a process of its own."""

import ctypes
import itertools
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch

from icefall_stability import Guard, GuardConfig, InputError
from icefall_stability.guard.process import watchdog

from .processes import exit_codes, join, start
from .rig import Rig, ctc, ids, make_batch


def read(exp_dir, kind=None):
    if kind is None:
        return json.loads((exp_dir / "stability" / "status.json").read_text())
    path = exp_dir / "stability" / "incidents.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return [incident for incident in map(json.loads, lines) if incident["kind"] == kind]


def load(path):
    return torch.load(path, weights_only=False)


def on_cut(cut_id, event):
    def loss_fn(model, batch):
        if cut_id in ids(batch):
            event()
        return ctc(model, batch)

    return loss_fn


def signalled_in_step_7(exp_dir, number, rank=None, **config):
    if rank is not None:
        join(exp_dir, rank)
    run = Rig(exp_dir, first_batch=100 * (rank or 0), **config)
    cut_id = "7-0" if rank is None else "107-0"
    run.train_epochs(1, 20, loss_fn=on_cut(cut_id, lambda: os.kill(os.getpid(), number)))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_lets_the_step_finish_and_saves(tmp_path, rig, number):
    assert exit_codes(start(signalled_in_step_7, tmp_path, number)) == [128 + number]
    whole, saved = rig(), load(tmp_path / "checkpoint-7.pt")
    whole.train(7)
    torch.testing.assert_close(saved["model"], whole.model.state_dict(), rtol=0, atol=0)
    assert (saved["batch_idx_train"], saved["cur_epoch"]) == (7, 1) and saved["optimizer"]["state"]
    status = read(tmp_path)
    assert (status["state"], status["step"]) == ("preempted", 7)
    assert status["checkpoint"] == read(tmp_path, "preempted")[0]["checkpoint"]


def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path):
    ranks = [start(signalled_in_step_7, tmp_path, signal.SIGTERM, rank) for rank in (0, 1)]
    assert exit_codes(*ranks) == [143, 143]
    assert load(tmp_path / "checkpoint-7.pt")["batch_idx_train"] == 7
    assert len(read(tmp_path, "preempted")) == 1


def signalled_before_the_first_batch(exp_dir, rank):
    join(exp_dir, rank)
    run = Rig(exp_dir)
    if rank == 0:
        os.kill(os.getpid(), signal.SIGTERM)
    run.train_epochs(1, 20)


def test_a_signal_before_the_first_batch_saves_nothing(tmp_path):
    ranks = [start(signalled_before_the_first_batch, tmp_path, rank) for rank in (0, 1)]
    assert exit_codes(*ranks) == [143, 143]
    assert read(tmp_path)["state"] == "preempted" and not list(tmp_path.glob("*.pt"))


def signalled_in_validation(exp_dir, cut_id):
    run = Rig(exp_dir)
    for _ in run.guard.batches(range(9)):
        run.step()
        loss_fn = on_cut(cut_id, lambda: os.kill(os.getpid(), signal.SIGTERM))
        info = run.guard.validate(map(make_batch, range(100, 10**6)), loss_fn)
        assert math.isnan(info["cuts"])


def test_a_signal_cuts_validation_short_and_its_result_is_no_number(tmp_path):
    assert exit_codes(start(signalled_in_validation, tmp_path, "102-0")) == [143]
    assert (tmp_path / "checkpoint-1.pt").exists()


def with_a_handler_of_its_own(exp_dir):
    signal.signal(signal.SIGUSR1, lambda *_: (exp_dir / "called").touch())
    signalled_in_step_7(exp_dir, signal.SIGUSR1)


def test_a_handler_of_the_users_stays(tmp_path):
    assert exit_codes(start(with_a_handler_of_its_own, tmp_path)) == [0]
    assert (tmp_path / "called").exists() and read(tmp_path)["state"] == "finished"


def stuck_in_native_code(exp_dir):
    def block():
        (exp_dir / "stuck").touch()
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.CDLL(None).pthread_mutex_lock(mutex)

    os.environ["SLURM_JOB_ID"] = "7"
    Rig(exp_dir, grace_time=0.5).train(9, on_cut("3-0", block))


@pytest.mark.skipif(sys.platform != "linux", reason="a mutex of zeros is glibc's")
def test_the_grace_time_is_enforced_where_python_cannot_run(tmp_path):
    process = start(stuck_in_native_code, tmp_path)
    while not (tmp_path / "stuck").exists():
        time.sleep(0.05)
    time.sleep(0.2)
    process.terminate()
    assert exit_codes(process) == [143] and (tmp_path / "stability" / "requeue").exists()


def ends_a_forked_child(exp_dir):
    run = Rig(exp_dir)
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM
    run.train_epochs(1, 20)


def test_a_forked_child_dies_of_its_own_signal_alone(tmp_path):
    assert exit_codes(start(ends_a_forked_child, tmp_path)) == [0]


def dies_on_a_batch(exp_dir):
    Rig(exp_dir).train_epochs(1, 9, loss_fn=on_cut("5-2", lambda: os.kill(os.getpid(), 9)))


def test_a_batch_that_has_killed_twice_is_passed_over(tmp_path):
    assert [exit_codes(start(dies_on_a_batch, tmp_path))[0] for _ in range(3)] == [-9, -9, 0]
    (incident,) = read(tmp_path, "fatal_batch")
    assert incident["step"] == 5 and "5-2" in incident["cuts"]


def the_slow_line():
    time.sleep(2.5)


def test_a_hang_is_reported_once_and_the_run_goes_on(rig):
    run = rig(hang_timeout=0.5)
    assert all(step.applied for step in run.train(3, on_cut("3-1", the_slow_line)) + run.train(2))
    run.guard.finish()
    (hang,) = (incident for incident in run.incidents("hang") if incident["step"] == 3)
    assert (hang["rank"], hang["phase"]) == (0, "step") and "3-1" in hang["cuts"]
    with open(hang["stack"]) as stack:
        assert "the_slow_line" in stack.read()


FINISHES = """
import atexit, sys, threading
atexit.register(lambda: print(*(thread.name for thread in threading.enumerate())))

import torch
from icefall_stability import Guard

model = torch.nn.Linear(2, 1)
guard = Guard(model, torch.optim.Adam(model.parameters(), 1e-6), exp_dir=sys.argv[1])
guard.step(torch.ones(4, 2), lambda model, batch: model(batch).square().sum())
guard.finish()
print(*(thread.name for thread in threading.enumerate()))
"""


def test_the_watchdog_ends_before_python_does(tmp_path):
    """Or it may be freeing a batch just then, which aborts a run that has finished."""
    command = [sys.executable, "-c", FINISHES, tmp_path]
    before_exit, at_exit = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert "stability-watchdog" in before_exit and "stability-watchdog" not in at_exit


def rank_1_hangs(exp_dir, rank, frozen):
    def loader():
        yield from range(3)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP) if frozen else time.sleep(100)
        yield 3

    join(exp_dir, rank)
    Rig(exp_dir, hang_timeout=3, exit_on_hang=True).train_epochs(1, 0, loader=loader)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_rank_that_stalls_is_named_and_the_job_exits(tmp_path, frozen):
    ranks = [start(rank_1_hangs, tmp_path, rank, frozen) for rank in (0, 1)]
    assert exit_codes(ranks[0]) != [0]
    ranks[1].kill()
    (hang,) = read(tmp_path, "hang")
    assert hang["rank"] == 1 and (frozen or hang["phase"] == "loading")
    assert len(list(tmp_path.glob("stability/hangs/*/rank-*.txt"))) == 2 - frozen


def has_slow_audits(exp_dir, rank):
    def loss_fn(model, batch):
        time.sleep(0.8 * (not model.training and rank == 0 and next(calls) < 5))
        return ctc(model, batch)

    join(exp_dir, rank)
    calls, run = itertools.count(), Rig(exp_dir, hang_timeout=2.5, exit_on_hang=True)
    run.train(5)
    run.step(loss_fn=loss_fn)
    run.guard.finish()
    assert rank or next(calls) >= 5


def test_an_audit_that_outlasts_the_limit_is_no_hang(tmp_path):
    assert exit_codes(*(start(has_slow_audits, tmp_path, rank) for rank in (0, 1))) == [0, 0]
    assert not read(tmp_path, "hang")


def waits_for_a_slow_rank(exp_dir, rank):
    join(exp_dir, rank)
    run = Rig(exp_dir)
    assert run.guard._run.ranks.timeout() == 1800
    group = torch.distributed.new_group(timeout=timedelta(seconds=5))
    model = torch.nn.parallel.DistributedDataParallel(run.model, process_group=group)
    guard = Guard(model, run.optimizer, exp_dir=exp_dir, config=GuardConfig(exit_on_hang=True))
    watchdog._TIME_TO_REPORT = 0.1
    for number in range(5):
        guard.step(make_batch(number), on_cut("3-0", lambda: time.sleep(100 * (rank == 0))))


@pytest.mark.skipif(torch.__version__ < "2", reason="needs torch 2")
def test_a_waiting_rank_speaks_before_the_groups_timeout(tmp_path):
    ranks = [start(waits_for_a_slow_rank, tmp_path, rank) for rank in (0, 1)]
    codes = exit_codes(ranks[1])
    ranks[0].kill()
    assert codes == [124] and "No word from rank 0" in read(tmp_path, "hang")[0]["message"]


def hangs_under_slurm(exp_dir, job, holds_the_gil=False):
    os.environ["SLURM_JOB_ID"] = job
    watchdog._TIME_TO_EXIT = 1
    sleep = ctypes.PyDLL(None).sleep if holds_the_gil else time.sleep
    run = Rig(exp_dir, hang_timeout=0.5)
    run.train(1, lambda model, batch: sleep(100))


def test_under_slurm_a_hang_asks_for_a_requeue_until_the_job_gives_up(tmp_path):
    asked = []
    for job in "7778":
        (tmp_path / "stability" / "batch-0.txt").unlink(missing_ok=True)
        assert exit_codes(start(hangs_under_slurm, tmp_path, job)) == [124]
        asked.append((tmp_path / "stability" / "requeue").exists())
    assert asked == [True, True, False, True]


def test_a_hang_that_holds_the_gil_is_reported_and_ends_the_job(tmp_path):
    assert exit_codes(start(hangs_under_slurm, tmp_path, "7", True)) == [-signal.SIGVTALRM]
    assert read(tmp_path, "hang") and (tmp_path / "stability" / "requeue").exists()


def trains_until_told(exp_dir):
    run = Rig(exp_dir)
    run.train(1)
    time.sleep(100)


def test_a_second_live_job_is_refused(tmp_path, rig, monkeypatch):
    monkeypatch.setattr("icefall_stability.guard.process.job._WAIT_FOR_THE_LOCK", 0.1)
    first = start(trains_until_told, tmp_path)
    while not (tmp_path / "stability" / "status.json").exists():
        time.sleep(0.05)
    with pytest.raises(InputError, match="Another run is still writing"):
        rig(tmp_path)
    first.kill()
    first.join()
    assert rig(tmp_path).step().applied


def test_another_run_keeps_the_earlier_ones_files(rig):
    first = rig()
    first.train(60)
    first.model.out.weight.data[0] = torch.nan
    first.train(2)
    first.guard.finish()
    files = (path for path in (first.exp_dir / "stability").rglob("*.*") if path.is_file())
    before = {path.read_bytes() for path in files if path.suffix in (".pt", ".json")}

    second = rig(first.exp_dir, lr=0.02)
    second.train(60)
    second.model.out.weight.data[0] = torch.nan
    second.train(2)
    second.guard.finish()
    assert before <= {path.read_bytes() for path in first.exp_dir.rglob("*") if path.is_file()}
