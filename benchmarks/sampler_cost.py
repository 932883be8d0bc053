"""The time and memory of StableBucketingSampler beside lhotse's DynamicBucketingSampler.

    python -m benchmarks.sampler_cost DURATIONS_DIR [--size 281000] [--pairs 3] [--times 10]

A rank "alone" is one of the ranks with no process group. In a "group" all of them run at once, on
gloo over the loopback, and the figures are those of the rank that spent most. lhotse's ranks share
nothing, so one stands for all. Each run has new processes. Times are CPU seconds, and the first
batch and epoch include the constructor. Memory is the peak resident size over that after the
imports (Linux only).
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
import time
from pathlib import Path
from statistics import median

import torch.distributed as dist

from .sampler import build
from .sampler_corpus import enlarged, read_durations, write_manifest


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cost(name, path, world_size, rank=0):
    imports, began = megabytes("VmRSS"), time.process_time()
    sampler = build(name, path, world_size, rank=rank)
    found, built = {}, time.process_time()
    for _ in sampler:
        found.setdefault("first batch, s", time.process_time() - began)
    found["first epoch, s"] = time.process_time() - began
    if name == "ours":  # lhotse's keeps nothing between epochs, so its first is timed instead
        built = time.process_time()
        sampler.set_epoch(1)
        sum(1 for _ in sampler)
    found["later epoch, s"] = time.process_time() - built
    found["peak memory, MB"] = megabytes("VmHWM") - imports
    return found


def cost_in_group(path, world_size, rank, port, listener):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    server = {"is_master": True, "master_listen_fd": listener} if rank == 0 else {}
    store = dist.TCPStore("127.0.0.1", port, world_size, **server)
    dist.init_process_group("gloo", store=store, world_size=world_size, rank=rank)
    found = cost("ours", path, world_size, rank)
    dist.barrier()
    return found


def in_new_processes(function, calls):
    with multiprocessing.get_context("fork").Pool(len(calls)) as pool:
        return pool.starmap(function, calls, chunksize=1)


def one_pair(path, world_size):
    (theirs,) = in_new_processes(cost, [("lhotse", path, world_size)])
    (alone,) = in_new_processes(cost, [("ours", path, world_size)])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = listener.getsockname()[1], listener.fileno()
        calls = [(path, world_size, rank, *server) for rank in range(world_size)]
        ranks = in_new_processes(cost_in_group, calls)
    group = {row: max(rank[row] for rank in ranks) for row in alone}
    return theirs, alone, group


def write_corpus(path, durations_dir, size):
    write_manifest(path, enlarged(read_durations(durations_dir, "train-clean-100"), size))


def print_medians(pairs):
    heads = "lhotse", "alone", "group", "lhotse/alone", "lhotse/group"
    print(f"{f'{len(pairs)} pair(s)':18}" + "".join(f"{head:>14}" for head in heads))
    for row in pairs[0][0]:
        figures = [median(pair[side][row] for pair in pairs) for side in range(3)]
        figures += [median(pair[0][row] / pair[side][row] for pair in pairs) for side in (1, 2)]
        print(f"{row:18}" + "".join(f"{figure:14.2f}" for figure in figures), flush=True)


def print_growth(path, world_size, times):
    """A rank alone, on the manifest and on one that repeats it."""
    larger = path.with_name("larger.jsonl.gz")
    larger.write_bytes(path.read_bytes() * times)
    runs = [in_new_processes(cost, [("ours", each, world_size)])[0] for each in (path, larger)]
    print(f"{'alone':18}{'once':>14}{f'{times} times':>14}{'ratio':>14}")
    for row, once in runs[0].items():
        print(f"{row:18}{once:14.2f}{runs[1][row]:14.2f}{runs[1][row] / once:14.2f}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("durations_dir", type=Path)
    parser.add_argument("--size", type=int, default=281_000)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--times", type=int, default=10, help="How much larger; 1 leaves it out.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, pairs = Path(folder) / "cuts.jsonl.gz", []
        in_new_processes(write_corpus, [(path, args.durations_dir, args.size)])
        for _ in range(args.pairs):
            pairs.append(one_pair(path, args.ranks))
            print_medians(pairs)
        if args.times > 1:
            print_growth(path, args.ranks, args.times)


if __name__ == "__main__":
    main()
