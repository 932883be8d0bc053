"""A loader's worker that dies, and sparse gradients on two ranks."""

import os
import signal
import struct
import time
import traceback
from multiprocessing import resource_sharer

import pytest
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import SimpleCutSampler
from torch import nn

from icefall_stability import Guard, StableBucketingSampler

from .processes import exit_codes, join, start

CUTS = [MonoCut(f"cut-{n}", 0, 1 + n / 100, 0) for n in range(24)]


class Dataset:
    def __init__(self, fatal=None):
        self.fatal = fatal

    def __getitem__(self, cuts):
        if any(cut.id == self.fatal for cut in cuts):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"inputs": torch.ones(len(cuts), 1), "cut": list(cuts), "worker": os.getpid()}


def train(exp_dir, sampler, dataset, during_step=lambda batch: None, wrap=None, **options):
    model, seen = nn.Linear(1, 1), []
    guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
    loader = torch.utils.data.DataLoader(
        dataset, sampler=sampler, batch_size=None, num_workers=2, **options
    )
    for batch in guard.batches(wrap(loader) if wrap else loader):
        during_step(batch)
        guard.step(batch, lambda model, batch: model(batch["inputs"]).square().sum())
        seen += [cut.id for cut in batch["cut"]]
    return seen


@pytest.mark.parametrize(
    ("kind", "persistent"), [(StableBucketingSampler, True), (SimpleCutSampler, False)]
)
def test_the_loader_is_restarted_and_no_cut_is_lost_or_repeated(tmp_path, kind, persistent):
    def sampler():
        return kind(CutSet(CUTS), max_cuts=2)

    def kill_the_worker(batch):
        if batch["cut"][0].id == expected[6]:
            os.kill(batch["worker"], signal.SIGKILL)
            time.sleep(0.2)  # the news comes within the script's own code

    expected = [cut.id for cuts in sampler() for cut in cuts]
    seen = train(tmp_path, sampler(), Dataset(), kill_the_worker, persistent_workers=persistent)
    assert seen == expected
    assert "The loader was restarted" in (tmp_path / "stability/incidents.jsonl").read_text()


class HangsUp:
    """Closes the socket over which its worker hands over tensors, once the batch is packed."""

    def __reduce__(self):
        resource_sharer.stop()
        return int, ()


class HangsUpOnce(Dataset):
    def __init__(self, marker):
        super().__init__()
        self.marker = marker

    def __getitem__(self, cuts):
        batch = super().__getitem__(cuts)
        if cuts[0].id == "cut-8" and not self.marker.exists():
            self.marker.touch()
            batch["last words"] = HangsUp()
        return batch


@pytest.mark.parametrize("persistent", [False, True])
def test_a_dying_workers_socket_may_close_before_its_death_is_known(tmp_path, persistent):
    sampler, dataset = SimpleCutSampler(CutSet(CUTS), max_cuts=2), HangsUpOnce(tmp_path / "once")
    seen = train(tmp_path, sampler, dataset, persistent_workers=persistent)
    assert seen == [cut.id for cut in CUTS]
    assert "The loader was restarted" in (tmp_path / "stability/incidents.jsonl").read_text()


class DiesOnce(Dataset):
    """Its worker is killed just after ``last_deed``, which gets the locals of the worker's loop."""

    def __init__(self, marker, last_deed):
        super().__init__()
        self.marker, self.last_deed = marker, last_deed

    def __getitem__(self, cuts):
        if cuts[0].id == "cut-8" and not self.marker.exists():
            self.marker.touch()
            frames = (frame for frame, _ in traceback.walk_stack(None))
            self.last_deed(next(f for f in frames if f.f_code.co_name == "_worker_loop").f_locals)
            time.sleep(0.5)  # the earlier batches are handed over, and a step may begin
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(cuts)


def takes_the_lock(loop):
    """As a worker does before each batch, to see whether its loader is done."""
    loop["done_event"]._cond.acquire()


def loses_a_worker_with_the_lock(exp_dir, in_a_step, options):
    def during_step(batch):
        if in_a_step and batch["cut"][0].id == "cut-0":
            time.sleep(1.5)

    sampler = SimpleCutSampler(CutSet(CUTS), max_cuts=2)
    dataset = DiesOnce(exp_dir / "once", takes_the_lock)
    seen = train(exp_dir, sampler, dataset, during_step, **options)
    assert seen == [cut.id for cut in CUTS]


@pytest.mark.parametrize(
    ("in_a_step", "options"),
    [
        (True, {"multiprocessing_context": "fork"}),
        (False, {"multiprocessing_context": "fork", "persistent_workers": True}),
        (False, {"multiprocessing_context": "forkserver"}),  # no signal tells of the death
    ],
)
def test_a_worker_may_die_with_the_loaders_lock(tmp_path, in_a_step, options):
    assert exit_codes(start(loses_a_worker_with_the_lock, tmp_path, in_a_step, options)) == [0]
    assert "The loader was restarted" in (tmp_path / "stability/incidents.jsonl").read_text()


def writes_half_a_batch(loop):
    loop["data_queue"]._wlock.acquire()
    os.write(loop["data_queue"]._writer.fileno(), struct.pack("!i", 200) + bytes(100))


def loses_a_worker_in_mid_write(exp_dir):
    """torch's own pin-memory thread, for a simulated device to which nothing is pinned."""
    always = property(lambda batches: True, lambda batches, value: None)
    torch.utils.data.dataloader._MultiProcessingDataLoaderIter._pin_memory = always
    for module in (torch.cuda, getattr(torch, "accelerator", torch.cuda)):
        module.current_device = module.current_device_index = lambda: 0
        module.set_device = module.set_device_index = lambda index: None
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor

    sampler = SimpleCutSampler(CutSet(CUTS), max_cuts=2)
    dataset = DiesOnce(exp_dir / "once", writes_half_a_batch)
    seen = train(exp_dir, sampler, dataset, multiprocessing_context="fork")
    assert seen == [cut.id for cut in CUTS]


def test_a_worker_may_die_while_the_pin_memory_thread_reads_its_batch(tmp_path):
    assert exit_codes(start(loses_a_worker_in_mid_write, tmp_path)) == [0]


def test_a_worker_that_always_dies_ends_the_run(tmp_path):
    with pytest.raises(RuntimeError, match="DataLoader worker died again"):
        train(tmp_path, SimpleCutSampler(CutSet(CUTS), max_cuts=2), Dataset(fatal="cut-9"))


def test_a_generator_cannot_be_restarted_so_its_epoch_does_not_pass_for_whole(tmp_path):
    def wrap(loader):
        yield from loader

    sampler = SimpleCutSampler(CutSet(CUTS), max_cuts=2)
    with pytest.raises((RuntimeError, OSError, EOFError)):
        train(tmp_path, sampler, HangsUpOnce(tmp_path / "once"), wrap=wrap)


def trains_a_sparse_table(exp_dir, rank):
    def table():
        torch.manual_seed(0)
        model = nn.Embedding(9, 2, sparse=True)
        return model, torch.optim.SparseAdam(model.parameters())

    def loss_fn(model, tokens):
        return model(tokens).square().sum()

    join(exp_dir, rank)
    (model, optimizer), (alone, its_optimizer) = table(), table()
    guard = Guard(model, optimizer, exp_dir=exp_dir)
    for step in range(4):
        tokens = torch.tensor([[step, 4], [step + 5, 4]])
        assert guard.step(tokens[rank], loss_fn).applied
        (loss_fn(alone, tokens) / 2).backward()
        its_optimizer.step()
        its_optimizer.zero_grad()
    torch.testing.assert_close(model.weight, alone.weight)


def test_sparse_gradients_are_averaged_and_stay_sparse(tmp_path):
    assert exit_codes(*(start(trains_a_sparse_table, tmp_path, rank) for rank in (0, 1))) == [0, 0]
