"""A patched script is pre-empted, killed and requeued, and trains on every batch once."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch

from icefall_stability import InputError
from icefall_stability.cli import main

from ..recipe.helpers import ENV
from .test_training import Recipe, make_corpus
from .toy import DATAMODULE, varied

pytestmark = pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="needs torch 2.3")

AS_ICEFALL_STARTS = varied(
    ("import torch\n", "import os\nimport torch\nimport torch.multiprocessing as mp\n"),
    # An optimizer would import this later, and it would then keep the group's threads alive.
    ("import os\n", "import os\nimport torch.distributed.nn\n"),
    ("    return parser", '    parser.add_argument("--world-size", type=int)\n    return parser'),
    ("    fix_random_seed(7)\n", "    fix_random_seed(7)\n    params.pid = os.getpid()\n"),
    ("nn.Dropout(0.1)", "nn.Identity()"),
    ("        batch_size = len(", "        meddle(params)\n        batch_size = len("),
    (
        "def run(args):\n",
        """def meddle(params):
    step, number, whom = map(int, os.environ.get("SIGNAL", "0 0 0").split())
    if params.batch_idx_train == step and os.environ["RANK"] == "0":
        os.kill([0, os.getppid()][whom], number)


def run(rank, args):
    os.environ["RANK"] = str(rank)
    if args.world_size > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{os.getcwd()}/{os.getppid()}", rank=rank, world_size=2
        )
""",
    ),
    ("params, model, optimizer, scheduler, scaler, sampler):\n", "params, model, optimizer, "
     'scheduler, scaler, sampler):\n    if os.environ["RANK"] != "0":\n        return\n'),
    (
        '\n\nif __name__ == "__main__":',
        """
    if args.world_size > 1:  # gloo's threads can abort a process that exits without this
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":""",
    ),
    (
        "    run(get_parser().parse_args())",
        """    args = get_parser().parse_args()
    if args.world_size > 1:
        mp.spawn(run, args=(args,), nprocs=2)
    else:
        run(0, args)""",
    ),
)  # fmt: skip
WHOLE_JOB, PARENT = 0, 1


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("corpus") / "clean")


def job(recipe, exp, ranks, interruption=(0, 0, 0)):
    flags = f"--world-size {ranks} --save-every-n 1000 --max-duration 1 --exp-dir {exp}"
    return subprocess.run(
        [sys.executable, "train.py", *flags.split(), "--manifest-dir", recipe.corpus],
        cwd=recipe.folder,
        env={**ENV, "SIGNAL": " ".join(str(int(n)) for n in interruption)},
        start_new_session=True,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.mark.parametrize(
    ("ranks", "workers", "levels", "interruptions"),
    [
        (1, 2, "guard", [(4, signal.SIGTERM, WHOLE_JOB), (23, signal.SIGUSR1, WHOLE_JOB)]),
        (2, 0, "sampler,guard", [(5, signal.SIGTERM, PARENT)]),
    ],
)
def test_the_same_command_goes_on_after_a_signal(
    tmp_path, corpus, ranks, workers, levels, interruptions
):
    recipe = Recipe(tmp_path / "recipe", corpus, train=AS_ICEFALL_STARTS)
    loaders = DATAMODULE.replace("batch_size=None", f"batch_size=None, num_workers={workers}", 1)
    (recipe.folder / "asr_datamodule.py").write_text(loaders)
    assert main(["patch", str(recipe.folder), "--levels", levels]) == 0
    assert job(recipe, "whole", ranks).returncode == 0

    for interruption in interruptions:
        done = job(recipe, "exp", ranks, interruption)
        assert done.returncode == 128 + interruption[1], done.stderr
        assert "To go on: python train.py" in done.stderr and "Traceback" not in done.stderr
    done = job(recipe, "exp", ranks)
    assert done.returncode == 0, done.stderr
    whole = torch.load(recipe.folder / "whole" / "epoch-2.pt", weights_only=False)
    torch.testing.assert_close(recipe.load()["model"], whole["model"], rtol=0, atol=0)
    assert not list((recipe.folder / "exp").glob("bad-model*"))


def crashing_at(step):
    crash = (
        f"        assert params.batch_idx_train != {step} or params.exp_dir.joinpath('go').exists()"
    )
    return varied(("        batch_size = len(", crash + "\n        batch_size = len("))


def test_only_an_unfinished_run_of_the_same_command_goes_on(tmp_path, corpus, caplog):
    recipe = Recipe(tmp_path / "recipe", corpus, "sampler,guard", crashing_at(12))
    with pytest.raises(AssertionError):
        recipe.train()
    with pytest.raises(InputError, match="base_lr was 0.02, and is 0.01"):
        recipe.train("--base-lr", 0.01)

    (recipe.folder / "exp" / "go").touch()
    (recipe.folder / "exp" / "checkpoint-11.pt").write_bytes(b"cut off")
    assert recipe.train("--guard-patience", 4)[0][0] == 11
    assert recipe.train() == [] and "has already finished" in caplog.text


def test_to_go_on_works_for_a_script_that_ignores_start_batch(tmp_path, corpus):
    ignores = varied(("    if not params.start_batch:", "    if params.num_epochs:"))
    recipe = Recipe(tmp_path / "recipe", corpus, "sampler,guard", ignores)
    whole = recipe.train()
    assert recipe.train("--start-batch", 3, "--base-lr", 0.01) == whole[3:]
    assert recipe.load()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.01)


def test_the_command_to_go_on_keeps_torchrun(monkeypatch):
    from icefall_stability.guard.params import IcefallParams

    environ = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    monkeypatch.setattr(os, "environ", {**environ, "TORCHELASTIC_MAX_RESTARTS": "3"})
    monkeypatch.setattr(sys, "argv", ["my train.py", "--seed", "1"])
    expected = "torchrun --nproc_per_node=2 --max_restarts=3 'my train.py' --seed 1"
    assert shlex.join(IcefallParams.command()) == expected
