"""A two-rank job for mp.spawn or torchrun. The file ``fault`` says what goes wrong in it."""

import argparse
import ctypes
import os
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from icefall_stability import Guard, GuardConfig, forwarding_signals, save_checkpoint

STEPS, FAULT_AT = 80, 60


def run(rank, args, rendezvous):
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    params = {**vars(args), "start_epoch": 1, "num_epochs": 1, "batch_idx_train": 0}
    config = GuardConfig.from_params(params, hang_timeout=15)
    guard = Guard(model, optimizer, exp_dir=args.exp_dir, params=params, config=config)
    guard.resume_unfinished()
    fault = Path("fault").read_text()
    is_first_start = os.environ.get("SLURM_RESTART_COUNT", "0") == "0"

    for epoch in range(params["start_epoch"], 2):
        params["cur_epoch"] = epoch
        for batch in guard.batches([torch.ones(1)] * STEPS):
            params["batch_idx_train"] += 1
            guard.step(batch, lambda model, x: model(x).square().sum())
            step = params["batch_idx_train"]
            if rank == 0:
                with open("steps", "a") as file:
                    print(step, file=file)
            if fault == "slow" and is_first_start:
                time.sleep(3 if step >= 5 else 0)
            elif step == FAULT_AT and (is_first_start or fault == "hangs every time"):
                if fault == "stops":
                    guard.finish("It is no good.")
                elif fault == "holds the GIL":
                    ctypes.PyDLL(None).sleep(600)
                elif rank == 1 and fault == "raises":
                    raise ValueError("A bug in the script.")
                elif rank == 1:
                    time.sleep(600)
        save_checkpoint(args.exp_dir / "epoch-1.pt", model, None, params, optimizer, rank=rank)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--exp-dir", type=Path)
    GuardConfig.add_arguments(parser)
    args = parser.parse_known_args()[0]
    if "RANK" in os.environ:
        run(int(os.environ["RANK"]), args, "env://")
    else:
        with tempfile.TemporaryDirectory() as folder, forwarding_signals():
            mp.spawn(run, args=(args, f"file://{folder}/ranks"), nprocs=2)
