"""What the guard costs beside the stock loop: a step, the ranks' traffic, snapshots, rollbacks."""

import itertools
import logging
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lhotse.dataset import DynamicBucketingSampler
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from icefall_stability import Guard, GuardConfig, testing

from .an4 import Setup, Training, arguments, load


def take_turns(loops, steps, clock):
    """Each loop's seconds at each step. They alternate, so that both see the same machine."""
    seconds = {loop: [] for loop in loops}
    for number in range(steps):
        for loop in loops[:: 1 if number % 2 else -1]:
            if dist.is_initialized():
                dist.barrier()
            start = clock()
            loop(number)
            seconds[loop].append(clock() - start)
    return [times[2:] for times in seconds.values()]  # the first steps warm the caches


def median_ratio(before, after):
    return statistics.median(b / a for a, b in zip(before, after))


def same_weights(*models):
    return all(map(torch.equal, *(model.parameters() for model in models)))


def endless(sampler):
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from sampler


def step(rank, world_size, args):
    """In CPU time. Each loop draws from its own sampler, and both train on the same batches."""
    speech = load(args.work_dir)
    setup = Setup(channels=16, hidden=128, batch=args.batch, augment=False)
    stock, guarded = Training(speech, setup, guarded=False), Training(speech, setup, guarded=True)
    drawn = itertools.islice(stock.batches(), rank, args.steps * world_size, world_size)
    batches = [batch for _, _, batch in drawn]
    wrapped = None
    if world_size > 1:
        wrapped = DistributedDataParallel(stock.model, find_unused_parameters=True)
    cuts = speech.cuts["train"]
    seconds = args.batch * statistics.mean(cut.duration for cut in cuts)
    theirs = endless(DynamicBucketingSampler(cuts, max_duration=seconds, shuffle=True))
    ours, handed, passes = endless(guarded.sampler), guarded.guard.batches(batches), []

    def counted(model, batch):
        passes[-1] += 1
        return guarded.loss(model, batch)

    def stock_step(number):
        next(theirs)
        stock.step(batches[number], model=wrapped)

    def guarded_step(number):
        next(ours)
        passes.append(0)
        guarded.step(next(handed), counted)

    before, after = take_turns([stock_step, guarded_step], len(batches), time.process_time)
    audits = [b - a for a, b, count in zip(before, after, passes[2:]) if count > 1]
    same = same_weights(stock.model, guarded.model)
    return (
        f"{len(before)} steps of {1000 * statistics.mean(before):.0f} ms: guarded / stock ="
        f" {sum(after) / sum(before):.4f} in all, {median_ratio(before, after):.4f} at the median"
        f" step. {len(audits)} audits took {sum(audits) / sum(before):.2%}, with their snapshots."
        f" Same weights: {same}"
    )


class Waiting(nn.Module):
    """Its passes wait, as a host does for a GPU. Each skips a layer, as Zipformer's do."""

    def __init__(self, layers, seconds):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(layers))
        self.seconds = seconds

    def forward(self, x, skipped):
        time.sleep(self.seconds / 2)
        for layer in (layer for at, layer in enumerate(self.layers) if at != skipped):
            x = x + layer(x).tanh() / len(self.layers)
            x.register_hook(lambda _: time.sleep(self.seconds / len(self.layers)))
        return x.square().sum()


def overlap(rank, world_size, args):
    """By the wall clock. SGD, since on a GPU the optimizer takes next to no time."""
    models = [Waiting(30, args.backward_seconds) for _ in "ab"]
    optimizers = [torch.optim.SGD(model.parameters(), 1e-5) for model in models]
    wrapped = DistributedDataParallel(models[0], find_unused_parameters=True)
    rng = random.Random(rank)
    batches = [(torch.full([1, 1024], rng.random()), rng.randrange(30)) for _ in range(args.turns)]

    def stock_step(number):
        wrapped(*batches[number]).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(models[1], optimizers[1], exp_dir=folder)

        def guarded_step(number):
            guard.step(batches[number], lambda model, batch: model(*batch))

        before, after = take_turns([stock_step, guarded_step], args.turns, time.perf_counter)
        guard.finish()
    return (
        f"{sum(p.numel() for p in models[0].parameters()) * 4 / 1e6:.0f} MB of gradients, steps of"
        f" {1000 * statistics.median(before):.0f} ms: guarded / stock ="
        f" {median_ratio(before, after):.3f} at the median of {len(before)}."
        f" Same weights: {same_weights(*models)}"
    )


def peak_bytes():
    """Since the last call."""
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    Path("/proc/self/clear_refs").write_text("5")
    return int(line.split()[1]) * 1024


def snapshot(rank, world_size, args):
    """Beside ``torch.save`` of the same state. Memory is the peak above an ordinary step's."""
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(args.millions)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-6, fused=True)
    batch, updated = torch.ones(1, 1000), []
    optimizer.register_step_post_hook(lambda *_: updated.append(time.perf_counter()))

    def after_the_update(*faults):
        updated.append(time.perf_counter())
        guard.step(*testing.inject(faults, 0, batch, lambda m, x: m(x).square().sum()))
        return time.perf_counter() - updated[-1]

    with tempfile.TemporaryDirectory() as folder:
        config = GuardConfig(snapshot_every=6, max_snapshots=3)
        guard = Guard(model, optimizer, exp_dir=folder, config=config)
        seconds = [after_the_update() for _ in range(4)]
        guard.finish()  # it gives back what the first snapshot took
        peak_bytes()
        seconds.append(after_the_update())
        ordinary, saves = peak_bytes(), []
        for _ in range(4 if world_size == 1 else 1):
            seconds += [after_the_update() for _ in range(6)]
            start = time.perf_counter()
            torch.save([model.state_dict(), optimizer.state_dict()], Path(folder, "stock"))
            saves.append(time.perf_counter() - start)
            size = Path(folder, "stock").stat().st_size
            Path(folder, "stock").unlink()
        saving = peak_bytes()
        back = after_the_update(testing.NanWeight())
        shares = [None] * world_size
        share = round((peak_bytes() - ordinary) / size, 2)
        dist.all_gather_object(shares, share) if world_size > 1 else shares.insert(0, share)
    held = [f"{s - statistics.median(seconds):.2f}" for s in seconds[5::6]]
    return (
        f"{args.millions} M parameters with Adam, {size / 1e9:.2f} GB: snapshots hold their steps"
        f" for {', '.join(held)} s, and torch.save takes {statistics.median(saves):.2f} s. With"
        f" audits they take {(saving - ordinary) / size:.2f} snapshots of memory. A rollback takes"
        f" {back:.1f} s, and by rank {shares[:world_size]} snapshots of memory"
    )


PARTS = {"step": (step, [1, 2]), "overlap": (overlap, [2]), "snapshot": (snapshot, [1, 2])}


def be_a_rank(rank, world_size, part, args, store):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    if world_size > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
    result = part(rank, world_size, args)
    if rank == 0:
        print(f"{world_size} rank(s), {result}.", flush=True)
    if world_size > 1:
        dist.destroy_process_group()


def main():
    flags = {"steps": 400, "batch": 16, "turns": 40, "backward_seconds": 0.3, "millions": 150}
    args = arguments(__doc__, parts=",".join(PARTS), ranks="1,2", **flags)
    for part, world_sizes in map(PARTS.get, args.parts.split(",")):
        for world_size in (n for n in world_sizes if str(n) in args.ranks.split(",")):
            with tempfile.TemporaryDirectory() as folder:
                store = Path(folder, "store").as_uri()
                torch.multiprocessing.spawn(be_a_rank, (world_size, part, args, store), world_size)


if __name__ == "__main__":
    main()
