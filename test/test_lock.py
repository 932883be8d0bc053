"""The lock between hosts, where flock is missing or holds on one host alone."""

import errno
import fcntl
import os
import random
import socket
import time

import pytest

from icefall_stability import InputError, lock, sole_writer

from .guard.processes import start


def without_flock(code):
    def flock(*_):
        if code:
            raise OSError(code, os.strerror(code))

    return flock


def holds(folder, host, code):
    fcntl.flock, socket.gethostname, lock._LEASE = without_flock(code), lambda: host, 2
    with sole_writer(folder):
        (folder / "held").touch()
        time.sleep(100)


@pytest.fixture
def first_job(tmp_path, monkeypatch):
    jobs = []

    def begin(host, code):
        monkeypatch.setattr("fcntl.flock", without_flock(code))
        monkeypatch.setattr("socket.gethostname", lambda: "here")
        jobs.append(start(holds, tmp_path, host, code))
        while not (tmp_path / "held").exists():
            time.sleep(0.05)
        return jobs[0]

    yield begin
    jobs[0].kill()


@pytest.mark.parametrize(
    ("host", "code"), [("here", errno.ENOLCK), ("there", errno.ENOSYS), ("there", None)]
)
def test_a_live_job_is_refused_and_a_dead_one_is_not(tmp_path, first_job, monkeypatch, host, code):
    monkeypatch.setattr(lock, "_WAIT_FOR_ANOTHER_HOST", 0)
    job = first_job(host, code)
    with pytest.raises(InputError, match="Another run"), sole_writer(tmp_path, patience=0):
        pass
    job.kill()
    job.join()
    if host == "there":  # its lease runs out
        monkeypatch.setattr(lock, "_WAIT_FOR_ANOTHER_HOST", 10)
        os.utime(tmp_path / ".writer.lease", (0, time.time() - 60))
    with sole_writer(tmp_path, patience=0):
        assert "here" in (tmp_path / ".writer.lease").read_text()
    assert not list(tmp_path.glob(".writer.lease*"))


def test_a_lease_is_renewed(tmp_path, first_job):
    first_job("there", errno.ENOSYS)
    os.utime(lease := tmp_path / ".writer.lease", (0, 0))
    for _ in range(200):
        time.sleep(0.05 * (lease.stat().st_mtime == 0))
    assert lease.stat().st_mtime > 0


def test_an_empty_lease_or_an_odd_name_stops_nobody_and_the_generator_is_left_alone(tmp_path):
    (folder := tmp_path / "a | b").mkdir()
    (folder / ".writer.lease").touch()
    before = random.getstate()
    with sole_writer(folder, patience=0):
        assert random.getstate() == before
