"""A private SLURM of one node, on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PACKAGES = ["slurmctld", "slurmd", "slurm-client", "munge"]
PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged"]

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=requeue
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=64 RealMemory=1000000
PartitionName=low Nodes={host} Default=YES PriorityTier=1
PartitionName=high Nodes={host} PriorityTier=2 PreemptMode=off
"""


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"nothing happened in {seconds} s"
        time.sleep(0.5)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def install_or_skip(host):
    if os.environ.get("TEST_LANE") != "slurm":
        pytest.skip("SLURM cannot run: it is started only by test/run.sh --lane slurm")
    if os.geteuid():
        pytest.skip("SLURM cannot run: its daemons need root")
    with contextlib.suppress(OSError):
        if socket.gethostbyname(host).startswith("127."):
            host = None
    if host:
        pytest.skip(f"SLURM cannot run: the name {host} does not resolve to loopback")
    if not all(map(shutil.which, PROGRAMS)) and shutil.which("apt-get"):
        env = {**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        subprocess.run(["apt-get", "update"], env=env)
        subprocess.run(["apt-get", "install", "-y", "--no-install-recommends", *PACKAGES], env=env)
    if not all(map(shutil.which, PROGRAMS)):
        pytest.skip(f"SLURM cannot run: install {', '.join(PACKAGES)}")


@pytest.fixture(scope="session")
def slurm():
    """Runs one of SLURM's commands, and returns its output. Partition high pre-empts low."""
    host = socket.gethostname().split(".")[0]
    install_or_skip(host)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))
        ports = [free_port(), free_port()]
        (folder / "conf").write_text(CONFIGURATION.format(host=host, ports=ports, folder=folder))
        env = {**os.environ, "SLURM_CONF": str(folder / "conf"), "PET_LOCAL_ADDR": "127.0.0.1"}

        def command(*words, cwd=None):
            done = subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True)
            return done.stdout.strip()

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munged = ["munged", "-Ff", *(f"--{flag}={folder / name}" for flag, name in files.items())]
        for words in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = stack.enter_context(subprocess.Popen(words, env=env))
            stack.callback(daemon.terminate)
            wait_for((folder / "munge").exists, 30)
        wait_for(lambda: "idle" in command("sinfo", "--noheader"), 60)
        yield command
