"""Drawn sequences of starts, changed flags, signals, kills and I/O errors on one exp dir.

After each start it checks that no stored epoch is lost, that exit 0 means a sound final checkpoint
on disk, and that each command that the guard has printed runs.
"""

import argparse
import collections
import errno
import json
import logging
import os
import random
import re
import shlex
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from lhotse import CutSet, MonoCut

from icefall_stability import (
    Guard,
    GuardConfig,
    InputError,
    StableBucketingSampler,
    load_checkpoint,
    save_checkpoint,
)

CUTS, BATCH = 24, 4
INPUTS = torch.randn(CUTS, 1, 2, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS.sum(-1, keepdim=True)
FILE_OPERATIONS = ("open", "os.rename", "os.remove", "os.mkdir", "os.link", "os.listdir")


class Dataset:
    def __getitem__(self, cuts):
        rows = [cut.channel for cut in cuts]
        return {"inputs": INPUTS[rows], "input_lens": torch.ones(len(rows)), "rows": rows}


class Seen(list):
    """The cuts of the present epoch so far."""

    def state_dict(self):
        return list(self)

    def load_state_dict(self, state):
        self[:] = state


def loss_fn(model, batch):
    return (model(batch["inputs"]) - TARGETS[batch["rows"]]).square().sum()


def train(after_step):
    """As a patched icefall script does, with its flags in ``sys.argv``."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--exp-dir", type=Path)
    parser.add_argument("--base-lr", type=float, default=0.05)
    defaults = {"num-epochs": 3, "start-epoch": 1, "start-batch": 0, "num-workers": 0}
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    GuardConfig.add_arguments(parser)
    params = {**vars(parser.parse_args()), "batch_idx_train": 0, "save_every_n": 4}
    exp_dir, model, seen = params["exp_dir"], torch.nn.Linear(2, 1), Seen()
    optimizer = torch.optim.SGD(model.parameters(), params["base_lr"], momentum=0.1)
    cuts = CutSet([MonoCut(f"cut-{n}", 0, 1 + n / 100, n) for n in range(CUTS)])
    sampler = StableBucketingSampler(cuts, max_cuts=BATCH, shuffle=True)
    loader = torch.utils.data.DataLoader(Dataset(), sampler=sampler, batch_size=None)

    checkpoint = None
    if params["start_batch"] or params["start_epoch"] > 1:
        by_batch = params["start_batch"]
        name = f"checkpoint-{by_batch}" if by_batch else f"epoch-{params['start_epoch'] - 1}"
        checkpoint = load_checkpoint(exp_dir / f"{name}.pt")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        params["batch_idx_train"] = checkpoint["batch_idx_train"]
        if by_batch:
            params["start_epoch"], seen[:] = checkpoint["cur_epoch"], checkpoint["seen"]
    config = GuardConfig.from_params(params, snapshot_every=5)
    guard = Guard(
        model, optimizer, exp_dir=exp_dir, params=params, config=config, extra_state={"seen": seen}
    )
    guard.resume(checkpoint)
    guard.resume_unfinished()

    def save(name, **options):
        entries = {**params, "seen": list(seen)}
        save_checkpoint(exp_dir / name, model, None, entries, optimizer, sampler=sampler, **options)

    for epoch in range(params["start_epoch"], params["num_epochs"] + 1):
        params["cur_epoch"] = epoch
        sampler.set_epoch(epoch - 1)
        for batch in guard.batches(loader):
            params["batch_idx_train"] += 1
            seen += [(epoch, row) for row in batch["rows"]]
            if guard.step(batch, loss_fn).reason == "audit":
                del seen[-len(batch["rows"]) :]
            after_step(model)
            if params["batch_idx_train"] % params["save_every_n"] == 0:
                save(f"checkpoint-{params['batch_idx_train']}.pt", keep_last_k=1)
        if not guard.rollbacks:
            rows = sorted(row for of, row in seen if of == epoch)
            assert rows == list(range(CUTS)), f"epoch {epoch} has repeated or lost batches"
        save(f"epoch-{epoch}.pt")
    guard.finish()


class Trouble:
    """What befalls one start: at a drawn step, and at a drawn file operation."""

    def __init__(self, rng=None):
        draw = rng.choice if rng else lambda options: None
        self.at_step = draw([None, None, "signal", "kill", "damage", "NaN"])
        self.at_file = draw([None, None, "signal", "kill", "stale", "away", "full"])
        self.step = draw(range(1, 19))
        self.operation = draw(range(1, 250))

    def __repr__(self):
        return f"{self.at_step} at step {self.step}, {self.at_file} at operation {self.operation}"

    def after_step(self, model):
        if self.at_step is None:
            return
        self.step -= 1
        if self.step == 0 and self.at_step in ("damage", "NaN"):
            model.weight.data += 50 if self.at_step == "damage" else torch.nan
        elif self.step == 0:
            self._end(self.at_step)

    def watch_files(self, exp_dir):
        def hook(event, arguments):
            if event not in FILE_OPERATIONS or not str(arguments[0]).startswith(str(exp_dir)):
                return
            self.operation -= 1
            writes = event == "open" and arguments[2] & os.O_CREAT
            if self.operation == 0 and self.at_file in ("signal", "kill"):
                self._end(self.at_file)
            elif self.at_file == "stale" and -3 < self.operation <= 0:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            elif self.at_file == "away" and self.operation <= 0:
                raise OSError(errno.ESHUTDOWN, os.strerror(errno.ESHUTDOWN))
            elif self.at_file == "full" and self.operation <= 0 and writes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        if self.at_file:
            sys.addaudithook(hook)

    @staticmethod
    def _end(how):
        os.kill(os.getpid(), signal.SIGTERM if how == "signal" else signal.SIGKILL)


def start(words, exp_dir, trouble):
    """Run the command in a process of its own. Returns its exit status and its output."""
    output = exp_dir.with_name("output")
    if not (pid := os.fork()):
        status = 1
        with open(output, "w", buffering=1) as file:
            try:
                signal.alarm(120)
                logging.disable(logging.NOTSET)
                logging.basicConfig(stream=file, level=logging.INFO, force=True)
                sys.argv, sys.modules["__main__"].__spec__ = words, None
                time.sleep = lambda seconds: None  # waits for the storage take no time
                trouble.watch_files(exp_dir)
                train(trouble.after_step)
                status = 0
            except SystemExit as stop:
                status = stop.code
            except BaseException as error:
                status = 2 if isinstance(error, InputError) else 1
                traceback.print_exc(file=file)
            finally:
                os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), output.read_text()


def weights_in(paths):
    found = set()
    for path in paths:
        weights = torch.load(path, weights_only=False)["model"]["weight"]
        found.add(weights.numpy().tobytes())
    return found


def draw_command(rng, last, exp_dir):
    """The same again, or another one."""
    plain = ["train.py", "--exp-dir", str(exp_dir)]
    named = [
        ["--start-epoch", str(int(path.stem[6:]) + 1)]
        for path in sorted(exp_dir.glob("epoch-[12].pt"))
    ]
    named += [["--start-batch", path.stem[11:]] for path in sorted(exp_dir.glob("checkpoint-*.pt"))]
    others = [
        [],
        ["--num-epochs", "4"],
        ["--num-workers", "1"],
        ["--base-lr", "0.04", "--guard-continue", "1"],
        ["--guard-auto-resume", "0"],
        rng.choice(named or [[]]),
    ]
    return last if last and rng.random() < 0.5 else plain + rng.choice(others)


def run_sequence(seed, folder, starts=5):
    """Returns the exit statuses. An AssertionError has the whole story."""
    rng, exp_dir = random.Random(seed), Path(folder, "my exp")
    torch.manual_seed(seed)
    epochs, words, printed, story, statuses = set(), None, [], [], []
    for _ in range(starts):
        follows_advice = printed and rng.random() < 0.6
        words = rng.choice(printed) if follows_advice else draw_command(rng, words, exp_dir)
        trouble = Trouble(None if follows_advice else rng)
        story.append(f"{shlex.join(words)}: {trouble}")
        status, output = start(words, exp_dir, trouble)
        statuses.append(status)
        story.append(f"{output}-> {status}")
        told = f"seed {seed}\n" + "\n".join(story)

        epochs |= weights_in(exp_dir.glob("epoch-*.pt"))
        kept = (path for path in exp_dir.rglob("[!.]*") if path.suffix in (".pt", ".bak"))
        assert epochs <= weights_in(kept), f"a stored epoch is lost: {told}"
        assert "AssertionError" not in output, f"the script's own check has failed: {told}"
        assert status == 0 or not follows_advice, f"a printed command does not run: {told}"
        if status == 0:
            final = re.findall(r"(?:Checkpoint to use:|last checkpoint is) (.*?\.pt)", output)
            assert final, f"exit 0 with no verdict: {told}"
            model = torch.nn.Linear(2, 1)
            model.load_state_dict(torch.load(final[-1], weights_only=False)["model"])
            loss = (model(INPUTS) - TARGETS).square().mean()  # about 2 untrained
            assert loss < 0.5, f"exit 0 with a loss of {loss}: {told}"
        printed = [shlex.split(line) for line in re.findall(r"python (train\.py .*)", output)]
    return statuses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 1000], help="from, until")
    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)], 1)  # its slow imports, once for all processes
    statuses, failures = collections.Counter(), 0
    for seed in range(*parser.parse_args().seeds):
        with tempfile.TemporaryDirectory() as folder:
            try:
                statuses.update(run_sequence(seed, folder))
            except AssertionError as error:
                failures += 1
                print(error, flush=True)
    print(f"{failures} sequences failed. Exit statuses: {json.dumps(statuses, sort_keys=True)}")


if __name__ == "__main__":
    main()
