"""What a healthy step costs beside the stock loop, on one rank and on two; and a snapshot."""

import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from icefall_stability import Guard, GuardConfig, testing

from .an4 import Setup, Training, arguments, load


def compare(rank, world_size, args, store):
    """The two loops take turns on the same batches, so that both see the same machine."""
    speech = load(args.work_dir)
    setup = Setup(channels=16, hidden=128, batch=args.batch, augment=False)
    stock = Training(speech, setup, guarded=False)
    batches = [batch for _, _, batch in itertools.islice(stock.batches(), args.steps * world_size)]
    wrapped = None
    if world_size > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
        wrapped = DistributedDataParallel(stock.model, find_unused_parameters=True)
    guarded = Training(speech, setup, guarded=True)
    seconds = {stock: [], guarded: []}
    for number, batch in enumerate(batches[rank::world_size]):
        for run in (stock, guarded)[:: 1 if number % 2 else -1]:
            if world_size > 1:
                dist.barrier()
            start = time.perf_counter()
            run.step(batch, model=wrapped)
            seconds[run].append(time.perf_counter() - start)
    if rank == 0:
        same = all(map(torch.equal, stock.model.parameters(), guarded.model.parameters()))
        before, after = seconds[stock][1:], seconds[guarded][1:]  # the first step warms caches
        print(
            f"{world_size} rank(s), {len(before)} steps of {1000 * statistics.mean(before):.0f} ms:"
            f" guarded / stock = {sum(after) / sum(before):.4f} in all, snapshots included;"
            f" {statistics.median(b / a for a, b in zip(before, after)):.4f} at the median step;"
            f" same weights: {same}",
            flush=True,
        )
    if world_size > 1:
        dist.destroy_process_group()


def resident_mb(field):
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if field in x)
    return int(line.split()[1]) / 1000


def snapshot_cost(_, millions):
    model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(millions)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    batch = torch.ones(1, 1000)

    def timed(*faults):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = resident_mb("VmRSS"), time.perf_counter()
        guard.step(*testing.inject(faults, 0, batch, lambda m, x: m(x).square().sum()))
        return time.perf_counter() - start, resident_mb("VmHWM") - before

    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(model, optimizer, exp_dir=folder, config=GuardConfig(snapshot_every=4))
        steps = [timed() for _ in range(16)]
        size = max(path.stat().st_size for path in Path(folder).rglob("*.pt"))
        plain, saving, back = steps[-2], steps[-1], timed(testing.NanWeight())
    print(
        f"{millions} M parameters with Adam: a snapshot is {size / 1e9:.2f} GB, and adds"
        f" {saving[0] - plain[0]:.1f} s and {saving[1] - plain[1]:.0f} MB of peak memory to its"
        f" step; a rollback takes {back[0]:.1f} s and {back[1]:.0f} MB"
    )


def main():
    args = arguments(__doc__, steps=400, batch=16, millions=150)
    for world_size in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store").as_uri()
            torch.multiprocessing.spawn(compare, (world_size, args, store), world_size)
    if args.millions:
        torch.multiprocessing.spawn(snapshot_cost, (args.millions,), 1)


if __name__ == "__main__":
    main()
