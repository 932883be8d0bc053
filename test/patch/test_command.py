"""The command, and what it does to files."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from icefall_stability.cli import main
from icefall_stability.patch.source import patch_source

from .toy import DATAMODULE, TRAIN, varied, write_recipe
from .toy_forms import FINETUNE

PASSES_THE_GUARD = re.compile(r"world_size=world_size,[\s+]+guard=guard")


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_recipe(tmp_path / "egs" / "toy" / "ASR" / "my recipe")


@pytest.fixture(scope="module")
def patched():
    return patch_source(TRAIN).code


def patch(*words):
    return main(["patch", *map(str, words)])


def test_a_folder_is_patched_once(recipe, capsys, patched):
    assert patch(recipe) == 0
    assert (recipe / "train.py").read_text() == patched
    assert "Stable" in (recipe / "asr_datamodule.py").read_text()
    stamps = {path: path.stat().st_mtime_ns for path in recipe.iterdir()}
    assert patch(recipe) == 0
    assert capsys.readouterr().out.count("already patched") == 2
    assert stamps == {path: path.stat().st_mtime_ns for path in recipe.iterdir()}
    assert len(stamps) == 2


def test_only_named_files_are_edited(recipe, capsys):
    assert patch(recipe / "train.py") == 0
    assert (recipe / "asr_datamodule.py").read_text() == DATAMODULE
    assert "patch 'egs/toy/ASR/my recipe/asr_datamodule.py'" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_diff_is_the_edit(recipe, capsysbinary, patched):
    script = recipe / "train.py"
    script.write_text(TRAIN.rstrip())
    assert patch(script, "--diff") == 0
    assert script.read_text() == TRAIN.rstrip()
    subprocess.run(["git", "apply"], input=capsysbinary.readouterr().out, check=True)
    assert script.read_text() == patched.rstrip()


@pytest.mark.parametrize(
    "save",
    [
        lambda code: code.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda code: ("# coding: latin-1\n# é\n" + code).encode("latin-1"),
        lambda code: code.replace("    ", "\t").encode(),
    ],
    ids=["BOM and CRLF", "latin-1", "tabs"],
)
def test_a_file_stays_as_it_was_saved(recipe, patched, save):
    script = recipe / "train.py"
    script.write_bytes(save(TRAIN))
    script.chmod(0o751)
    assert patch(script) == 0
    assert script.stat().st_mode & 0o777 == 0o751
    if b"\t" in save(TRAIN):  # a tab counts as one column, so lines may wrap elsewhere
        assert b"guard.step" in script.read_bytes() and b"\n " not in script.read_bytes()
    else:
        assert script.read_bytes() == save(patched)


@pytest.fixture
def links(recipe):
    """Data modules of three other recipes: two link to the real one, the third to the first."""
    links = [recipe.parents[2] / name / "ASR" / "x y" / "asr_datamodule.py" for name in "abc"]
    for link, target in zip(links, [recipe, recipe, links[0].parent]):
        link.parent.mkdir(parents=True)
        link.symlink_to(os.path.relpath(target / link.name, link.parent))
    return links


def have_the_sampler(*paths):
    return ["Stable" in path.read_text() for path in paths]


@pytest.mark.parametrize("by_diff", [False, True])
def test_a_symlink_becomes_a_copy_and_no_other_recipe_changes(
    recipe, links, by_diff, capsysbinary, monkeypatch
):
    script = links[0].with_name("train.py")
    script.write_text(TRAIN)
    subprocess.run(["git", "init", "--quiet"], check=True)
    monkeypatch.chdir("egs")
    assert patch("a/ASR/x y", *["--diff"] * by_diff) == 0
    if by_diff:
        assert links[0].is_symlink()
        subprocess.run(["git", "apply"], input=capsysbinary.readouterr().out, check=True)
    assert have_the_sampler(*links, recipe / "asr_datamodule.py") == [True, False, False, False]
    assert [link.is_symlink() for link in links] == [False, True, True]
    assert "guard.step(" in script.read_text()


@pytest.mark.parametrize("link_too", [True, False])
def test_a_target_that_is_named_stays_shared_and_says_so(recipe, links, capsys, link_too):
    assert patch(*links[2:] * link_too, recipe / "asr_datamodule.py") == 0
    said = " ".join(capsys.readouterr().out.split())
    assert all(link.is_symlink() for link in links) and all(have_the_sampler(*links))
    assert "b/ASR/x y" in said and said.count("edited") == 1


def test_a_linked_script_is_copied_only_where_its_imports_work(recipe, links, capsys):
    script = links[1].with_name("train.py")
    script.symlink_to(recipe / "train.py")
    links[1].rename(links[1].with_name("away"))
    assert patch(script) == 1 and "would not find asr_datamodule.py" in capsys.readouterr().err
    links[1].with_name("away").rename(links[1])
    assert patch(script) == 0 and not script.is_symlink()
    assert (recipe / "train.py").read_text() == TRAIN


def test_a_folder_that_links_to_another_recipe_is_left_alone(recipe, capsys):
    recipe.with_name("alias").symlink_to(recipe)
    assert patch(recipe.with_name("alias")) == 1
    assert "copy the folder" in capsys.readouterr().err
    assert (recipe / "train.py").read_text() == TRAIN


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"x = 1\nif x =< 1: pass\n", "line 2 is not valid Python"),
        (b"print('hello')\n", "found no training loop"),
        (b"", "found no training loop"),
        (TRAIN.encode("utf-16"), "UTF-8"),
        (b"x = 1\0\n", "Python"),
        (b"#" * 200_001, "larger than 200,000 bytes"),
        (b"x\n" * 10_001, "20,000 tokens"),
        (b"x = " + b"(" * 31 + b")" * 31, "30 levels deep"),
        (b"x = a" + b" or a" * 1_000, "2,000 tokens"),
        (b"x = f'{a" + b" or a" * 30_000 + b"}'", "tokens"),
        (b"\n" * 190_000, "tokens"),
        (b"if a: pass\n" + b"elif a: pass\n" * 3_000, "branches"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_edited_does_not_stop_the_others(recipe, capsys, content, cause):
    other = recipe / "other.py"
    other.write_bytes(content)
    assert patch(other, recipe / "asr_datamodule.py") == 1
    assert cause in capsys.readouterr().err and other.read_bytes() == content
    assert "Stable" in (recipe / "asr_datamodule.py").read_text()


def test_the_diff_can_be_caught_as_text(recipe):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert patch(recipe / "asr_datamodule.py", "--diff") == 0
    assert "+        train_sampler = StableBucketingSampler(" in out.getvalue()


def test_a_read_only_file_is_respected(recipe, capsys):
    script = recipe / "asr_datamodule.py"
    script.chmod(0o444)
    assert patch(script) == 1
    assert "read-only" in capsys.readouterr().err and script.read_text() == DATAMODULE


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
def test_a_failed_write_loses_nothing_and_torch_is_never_imported(recipe):
    program = (
        "import resource, sys; from icefall_stability.cli import main;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000));"
        "print(main(['patch', sys.argv[1]]), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-B", "-c", program, str(recipe / "train.py")]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout.split() == ["1", "False"] and "too large" in done.stderr
    assert (recipe / "train.py").read_text() == TRAIN and len(list(recipe.iterdir())) == 2


def test_a_wrong_path_or_level_edits_nothing(recipe, capsys):
    assert patch(recipe / "train.py", recipe / "trian.py") == 2
    with pytest.raises(SystemExit, match="2"):
        patch(recipe, "--levels", "guard,smapler")
    said = capsys.readouterr().err
    assert "trian.py is not a file" in said and "helpers, sampler, guard" in said
    assert (recipe / "train.py").read_text() == TRAIN


def test_a_level_that_a_file_has_no_part_in_is_no_failure(recipe):
    assert patch(recipe, "--levels", "helpers") == 0
    assert (recipe / "asr_datamodule.py").read_text() == DATAMODULE


def test_an_epoch_function_that_another_script_imports_keeps_its_signature(recipe, capsys):
    (recipe / "finetune.py").write_text("import train as base\nbase.train_one_epoch()")
    assert patch(recipe / "train.py") == 0
    assert "enumerate(train_dl)" in (recipe / "train.py").read_text()
    assert "another script imports" in " ".join(capsys.readouterr().out.split())


def test_a_shared_validation_is_guarded_whichever_script_is_named_first(recipe, capsys):
    scripts = [recipe / "finetune.py", recipe / "train.py"]
    scripts[0].write_text(FINETUNE)
    assert patch(*scripts, "--diff") == 0
    assert len(PASSES_THE_GUARD.findall(capsys.readouterr().out)) == 2
    assert patch(scripts[0]) == 0
    assert "patch train.py, and then this script" in " ".join(capsys.readouterr().out.split())
    assert patch(*scripts) == 0
    assert PASSES_THE_GUARD.search(scripts[0].read_text())
    assert "Left to do" not in capsys.readouterr().out


def test_a_folders_other_training_scripts_are_named(recipe, capsys):
    (recipe / "finetune.py").write_text(TRAIN)
    (recipe / "optim.py").write_text("def _test():\n    loss.backward()\n")
    command = f"icefall-stability patch '{recipe / 'finetune.py'}'\n"
    assert patch(recipe) == 0
    assert capsys.readouterr().out.endswith(command)
    assert (recipe / "finetune.py").read_text() == TRAIN
    for name in ("train.py", "asr_datamodule.py"):
        (recipe / name).unlink()
    assert patch(recipe) == 2
    assert capsys.readouterr().err.endswith(command)


def test_scripts_that_would_skip_batches_twice_are_named(recipe, capsys):
    skip = '    cur_batch_idx = params.get("cur_batch_idx", 0)\n    saved_bad_model = False'
    (recipe / "finetune.py").write_text(varied(("    saved_bad_model = False", skip)))
    assert patch(recipe) == 0
    assert "--levels sampler 'egs/toy/ASR/my recipe/finetune.py'" in capsys.readouterr().out
