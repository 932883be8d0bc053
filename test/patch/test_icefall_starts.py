"""The everyday tasks on icefall's own train.py and finetune.py, patched, with real k2."""

import pytest
import torch

from .icefall_recipes import Recipe, make_corpora

pytestmark = pytest.mark.k2

FLAGS = "--enable-musan 0 --num-buckets 2 --tensorboard 0 --num-workers 0 --save-every-n 5"
FLAGS += " --average-period 5 --keep-last-k 2 --num-epochs 1"


@pytest.fixture(scope="module")
def recipe(icefall_root, shared_data, tmp_path_factory):
    pytest.importorskip("k2")
    data = tmp_path_factory.mktemp("data")
    make_corpora(shared_data / "an4", data)
    folder = tmp_path_factory.mktemp("recipe")
    recipe = Recipe(icefall_root, "zipformer", folder, data, "helpers,sampler,guard")
    recipe.patch("finetune.py")
    recipe.train("pretrained", "clean", 1)
    return recipe


def checksums(exp_dir, pattern):
    """One for the weights of each checkpoint."""
    saved = (torch.load(path, weights_only=False) for path in exp_dir.glob(pattern))
    return {sum(float(t.double().sum()) for t in one["model"].values()) for one in saved}


@pytest.mark.parametrize(
    ("script", "own_flags"),
    [
        ("train.py", ""),
        ("finetune.py", "--do-finetune 1 --finetune-ckpt pretrained/epoch-1.pt"),
    ],
)
def test_starts_in_a_used_exp_dir(recipe, script, own_flags):
    exp = script.removesuffix(".py")
    exp_dir, stored = recipe.folder / exp, set()

    def start(flags="", status=0):
        """Returns the first step that was trained, and the log."""
        done = recipe.run(script, exp, "clean", f"{FLAGS} {own_flags} {flags}")
        assert done.returncode == status, done.stderr[-3000:]
        assert stored <= checksums(exp_dir, "**/epoch-*.pt")
        stored.update(checksums(exp_dir, "epoch-*.pt"))
        return min(recipe.cuts_seen(exp), default=[None])[0], done.stderr

    def steps(name):
        return recipe.load(exp, name)["batch_idx_train"]

    exp_dir.mkdir()
    (exp_dir / "sigterm-at-7").touch()
    assert start(status=143)[0] == 1
    assert start()[0] == 8
    first, log = start()
    assert first is None and "finished" in log
    assert start("--num-epochs 2")[0] == steps("epoch-1") + 1

    changed = "--num-epochs 3 --max-duration 8"
    first, log = start(changed, status=1)
    assert first is None and "max_duration" in log and "--guard-continue 1" in log
    assert start(f"{changed} --guard-continue 1")[0] == steps("epoch-2") + 1
    assert start("--num-epochs 2", status=1)[0] is None  # an older job script comes back to life

    if script == "train.py":
        assert start("--num-epochs 2 --start-epoch 2 --base-lr 0.03")[0] == steps("epoch-1") + 1
        assert not (exp_dir / "epoch-3.pt").exists()
    assert start("--guard-auto-resume 0")[0] == 1
    assert (exp_dir / "best-valid-loss.pt").exists() and not (exp_dir / "epoch-2.pt").exists()
