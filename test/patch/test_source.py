"""What is edited, and above all what is not."""

import inspect
import io
import itertools
import tokenize
from pathlib import Path

import pytest

from icefall_stability.patch.sampler_level import ARGUMENTS
from icefall_stability.patch.source import LEVELS, patch_source, undefined_names

from .toy import DATAMODULE, TRAIN, varied
from .toy_forms import ACCUMULATES, FORMS

NEXT = "\n            "
BACKWARD = "scaler.scale(loss).backward()"
STEP = "scaler.step(optimizer)  # skipped on overflow"
SCHEDULE = "scheduler.step_batch(params.batch_idx_train)"
ZERO = "optimizer.zero_grad()"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 5.0)"
UNSCALE = "scaler.unscale_(optimizer)"
AUTOCAST = 'torch.autocast("cpu", dtype=torch.float16, enabled=bool(params.use_fp16))'
RULE = "cur_grad_scale < 8.0 or (cur_grad_scale < 32.0 and batch_idx % 400 == 0)"
RAISE = 'raise RuntimeError(f"grad_scale is too small, exiting: {cur_grad_scale}")'


def after(line, *more):
    return line, NEXT.join([line, *more])


def comments(code):
    tokens = tokenize.generate_tokens(io.StringIO(code).readline)
    return sorted(token.string for token in tokens if token.type == tokenize.COMMENT)


@pytest.fixture(scope="module")
def patched():
    return patch_source(TRAIN).code


def test_a_comment_goes_only_with_its_code(patched):
    assert set(comments(TRAIN)) - set(comments(patched)) == {
        "# The loss is summed over the utterances.",
        "# skipped on overflow",
        "# Left alone, a small scale grows back too slowly.",
    }


@pytest.mark.parametrize(
    "header",
    [
        "import os\n\nimport torch\nfrom data import a\n{}from joiner import b\n",
        "import os\n\nimport k2\nfrom data import a\n{}\nfrom icefall import b\n",
        "import os\n\nimport torch\n{}\nimport icefall\n",
        "from os import sep\n\n{}from lhotse import a\nfrom torch import b\n",
        "import torch\n{}\n# about the next line\nfrom Model import a\n",
        "import torch\nfrom data import a\n{}",
    ],
)
def test_our_import_stands_where_isort_would_put_it(header):
    body = "\n\n" + DATAMODULE[DATAMODULE.index("class ") :]
    ours = "from icefall_stability import StableBucketingSampler\n"
    assert patch_source(header.format("") + body).code.startswith(header.format(ours) + "\n\nclass")


@pytest.mark.parametrize(
    "code", [TRAIN, DATAMODULE, *FORMS.values()], ids=["train", "data", *FORMS]
)
def test_a_second_run_changes_nothing(code):
    once = patch_source(code).code
    twice = patch_source(once)
    assert code != once == twice.code
    assert any(outcome.present for outcome in twice.levels.values())
    assert undefined_names(once) == set()


@pytest.mark.parametrize("order", list(itertools.permutations(LEVELS))[3::2], ids="-".join)
def test_levels_add_up_in_any_order(patched, order):
    code = TRAIN
    for level in order:
        code = patch_source(code, [level]).code
    assert code == patched


@pytest.mark.parametrize(
    "rule, growth",
    [
        (RULE, "standard"),
        ("(batch_idx % 400 == 0 and cur_grad_scale < 8) or cur_grad_scale < 1", "cautious"),
        (
            "batch_idx % 25 == 0 and cur_grad_scale < 2.0 or batch_idx % 100 == 0 and"
            " cur_grad_scale < 8.0 or batch_idx % 400 == 0 and cur_grad_scale < 32.0",
            "eager",
        ),
    ],
    ids=["standard", "cautious", "eager"],
)
def test_the_growth_rule_is_the_scripts_own(rule, growth):
    code = patch_source(varied((RULE, rule)), ["helpers"]).code
    assert f'growth="{growth}"' in code and "save_bad_model=save_bad_model" in code
    assert "saved_bad_model" not in code and "Guard" not in code


@pytest.mark.parametrize(
    "change",
    [
        ("< 32.0", "< 64.0"),
        ("cur_grad_scale * 2.0", "cur_grad_scale * 4.0"),
        ("< 0.01", "< 0.1"),
        ("batch_idx % 100 == 0 and params", "batch_idx % 10 == 0 and params"),
        ("saved_bad_model = True", "saved_bad_model = True; break"),
        ("    params.train_loss =", "    params.warned = saved_bad_model\n    params.train_loss ="),
    ],
    ids=lambda change: change[1][:24],
)
def test_a_block_of_ones_own_keeps_all_but_its_error(change):
    code = varied(change)
    result = patch_source(code, ["helpers"])
    assert result.code == varied(
        (RAISE, "raise_grad_scale_is_too_small_error(cur_grad_scale, params=params)"),
        (
            "from lhotse ",
            "from icefall_stability import raise_grad_scale_is_too_small_error\nfrom lhotse ",
        ),
        code=code,
    )
    assert "block stays" in result.levels["helpers"].notes[0]
    assert patch_source(result.code, ["helpers"]).code == result.code


@pytest.mark.parametrize("limit", ["32.0", "64.0"])
def test_icefalls_error_helper_is_replaced(limit):
    name = "raise_grad_scale_is_too_small_error"
    code = varied(
        ("import nn\n", f"import nn\n\n# theirs\nfrom icefall.err import {name}\nimport os\n"),
        (RAISE, f"{name}(cur_grad_scale)"),
        ("32.0", limit),
    )
    code = patch_source(code, ["helpers"]).code
    assert "icefall.err" not in code and "\n\n# theirs\nimport os\n" in code
    assert (name in code) == (limit == "64.0") and not undefined_names(code)


def test_the_scale_stays_readable_after_the_block():
    code = varied((RAISE, RAISE + NEXT + "print(cur_grad_scale)"))
    assert "cur_grad_scale = check_grad_scale(" in patch_source(code, ["helpers"]).code


BEYOND_THE_GUARD = {
    "more than one backward": [after(BACKWARD, "scaler.scale(model.extra).backward()")],
    "cannot pass `weight = 2`": [(BACKWARD, NEXT.join(["weight = 2", "loss *= weight", BACKWARD]))],
    "alone runs under": [(BACKWARD, "if batch_size > 1:" + NEXT + "    " + BACKWARD)],
    "needs `last`": [
        ("is_training=True,", "is_training=True, last=last,"),
        (
            "batch_size = len",
            "last = last + count(batch)\n        print(last)\n        batch_size = len",
        ),
    ],
    "needs the loss tensor": [after(ZERO, "print(loss.item())")],
    "add_noise": [after(BACKWARD, "add_noise(model)")],
    "log_weights": [after(STEP, "log_weights(model)")],
    "if batch_size > 9": [after(BACKWARD, "if batch_size > 9:", "    continue")],
    "runs at every batch": [(STEP, "if batch_idx % 2:" + NEXT + "    " + STEP)],
    "clip_grad_norm_": [after(BACKWARD, CLIP)],  # of scaled gradients
    "model[0]": [after(BACKWARD, UNSCALE, CLIP.replace("model", "model[0]"))],
    "in two places": [after(STEP, SCHEDULE)],
    "step_batch(batch_idx)": [(SCHEDULE, "scheduler.step_batch(batch_idx)")],
    "scaler.update()`) differs": [(ZERO, "")],
    "other.step()": [after(ZERO, "other.step()")],
    "needs gradients": [after(ZERO, "print(model[0].weight.grad)")],
    "before it sets the rate": [("params.batch_idx_train += 1", "pass")],
    "swallow": [("            raise\n", "            continue\n")],
    "needs `bad`": [
        ("loss, loss_info = compute_loss(\n", "loss, loss_info, bad = compute_loss(\n"),
        after(ZERO, "print(bad)"),
    ],
    "bare model": [("scores = model(", "scores = model.module(")],
    "outside the step": [(SCHEDULE, ""), ("fix_random_seed(epoch)", "scheduler.step()")],
    "not one object": [("fix_random_seed(epoch)", "scheduler = Ramp(optimizer)")],
    "shares its line": [(ZERO, ZERO + "; print(1)")],
    "of its own": [("class Ramp:", "class Guard: ...\n\n\nclass Ramp:")],
}


@pytest.mark.parametrize("reason", BEYOND_THE_GUARD)
def test_a_step_that_the_guard_would_change_is_left_alone(reason):
    code = varied(*BEYOND_THE_GUARD[reason])
    result = patch_source(code, ["guard"])
    assert result.code == code
    assert reason in result.levels["guard"].left_out
    assert "guard.step(batch" in result.levels["guard"].left_out


@pytest.mark.parametrize(
    "change, reason",
    [
        (("batch_idx % 3 == 2:", "batch_size > 4:"), "same batches on every rank"),
        (("batch_idx % 3 == 2:", "random.random() < 0.3:"), "same batches on every rank"),
        (("batch_idx % 3 == 2:", "tot_loss['frames'] > 99:"), "before the forward pass"),
        (
            ("!= 2:\n        ", "!= 2:\n        scaler.step(optimizer)\n        "),
            "not a plain part",
        ),
    ],
    ids=["by size", "at random", "by frames", "updates after the loop"],
)
def test_an_accumulation_that_the_guard_would_change_is_left_alone(change, reason):
    code = varied(change, code=ACCUMULATES)
    result = patch_source(code, ["guard"])
    assert result.code == code and reason in result.levels["guard"].left_out


OUT_OF_REACH = {
    "GAN": after(ZERO, "scaler.scale(model.loss_d).backward()", "scaler.step(optimizer_d)"),
    "DeepSpeed": (BACKWARD, "model.backward(loss)"),
    "Noam": ("torch.optim.Adam(", "Noam("),
    "retry alone": ("    return loss, M", "    dist.all_reduce(loss)\n    return loss, M"),
}


@pytest.mark.parametrize("reason", OUT_OF_REACH)
def test_what_no_guard_fits_gets_the_other_levels_and_no_recipe(reason):
    result = patch_source(varied(OUT_OF_REACH[reason]))
    assert "check_grad_scale(" in result.code and "Guard" not in result.code
    why, _, rest = result.levels["guard"].left_out.partition("\n")
    assert reason in why and "helpers" in rest and "Guard(" not in rest


def test_statements_within_the_step_keep_their_side_of_the_update():
    code = patch_source(varied(after(SCHEDULE, "scheduler.step_epoch(params.hours)"))).code
    parts = ["step_epoch(params.hours)", "guard.step(", "set_batch_count(model, params"]
    assert sorted(parts, key=code.index) == parts


@pytest.mark.parametrize(
    "context, amp_dtype",
    [
        ("torch.cuda.amp.autocast(enabled=params.a)", "torch.float16 if params.a else None"),
        ("torch.amp.autocast('cuda', dtype=params.dtype)", "params.dtype"),
        ("torch.autocast('cpu', enabled=params.a)", None),
        ("torch.cuda.amp.autocast(params.a)", None),
        ("torch.cuda.amp.autocast(enabled=batch_idx > 9)", None),
        ("torch.cuda.amp.autocast(enabled=params.cur_epoch > 1)", None),
        ("torch.cuda.amp.autocast(), torch.profiler.record_function('x')", None),
    ],
)
def test_autocast_goes_to_the_guard_only_if_it_is_fixed(context, amp_dtype):
    code = patch_source(varied((AUTOCAST, context)), ["guard"]).code
    assert "guard.step(" in code
    if amp_dtype:
        assert f"amp_dtype={amp_dtype}," in code and context not in code
    else:
        assert "amp_dtype" not in code and f"with {context}:" in code


def test_the_scripts_own_names_are_not_shadowed():
    code = varied(("batch_size = len", "step = guard = loss_fn = batch_size = len"))
    assert (
        "stability_step = stability_guard.step(batch, stability_loss_fn)" in patch_source(code).code
    )


@pytest.mark.parametrize(
    "change",
    [
        ("assert loss.requires_grad is False", "print(batch_idx)"),
        ("params.valid_loss =", "params.last = loss\n    params.valid_loss ="),
    ],
    ids=["extra statement", "last loss"],
)
def test_validation_that_does_more_is_left_to_the_user(change):
    result = patch_source(varied(change), ["guard"])
    assert "guard.step(" in result.code and "in enumerate(valid_dl)" in result.code
    assert "guard.validate(" in result.levels["guard"].notes[0]


@pytest.mark.parametrize(
    "call",
    [
        "params, model, valid_dl, world_size",
        "params, model, valid_dl  # no comma",
        "params, model, valid_dl,",
    ],
)
def test_the_guard_reaches_a_function_however_it_is_called(call):
    old = "params=params, model=model, valid_dl=valid_dl, world_size=world_size"
    before = varied((old, call))
    code = patch_source(before, ["guard"]).code
    scope = {"Guard": None, "compute_validation_loss": None}
    exec(code[code.index("def compute_validation_loss") : code.index("def train_one_epoch")], scope)
    arguments = code.partition("valid_info = compute_validation_loss")[2].partition(")")[0]
    given = {name: name for name in ("params", "model", "valid_dl", "world_size", "guard")}
    bind = inspect.signature(scope["compute_validation_loss"]).bind
    assert all(
        k == v for k, v in eval(f"bind{arguments})", {**given, "bind": bind}).arguments.items()
    )
    assert ("# no comma" in code) == ("# no comma" in call)


def test_validation_that_also_runs_without_a_guard_keeps_its_loop_for_then():
    call = "    compute_validation_loss(params, model, valid_dl)\n"
    code = patch_source(varied(("    for epoch in", call + "    for epoch in")), ["guard"]).code
    assert call in code and "guard.validate(" in code and "in enumerate(valid_dl)" in code


def test_only_the_training_sampler_is_swapped():
    assert patch_source(DATAMODULE).code == varied(
        (
            "from lhotse",
            "from icefall_stability import StableBucketingSampler\nfrom lhotse",
        ),
        ("Using Dynamic", "Using Stable"),
        ("train_sampler = Dynamic", "train_sampler = Stable"),
        code=DATAMODULE,
    )


@pytest.mark.parametrize(
    "change",
    [
        ("shuffle=True,", "constraint=limit,"),
        ("shuffle=True,", "**options,"),
        ("cuts_train,\n", "cuts_train, cuts_target,\n"),
        ("train_sampler = DynamicBucketingSampler", "train_sampler = SimpleCutSampler"),
    ],
    ids=lambda change: change[1].strip(),
)
def test_a_sampler_that_ours_cannot_stand_in_for_stays(change):
    code = varied(change, code=DATAMODULE)
    result = patch_source(code)
    assert result.code == code and result.levels["sampler"].left_out


def test_the_sampler_takes_every_argument_that_is_passed_on():
    from icefall_stability import StableBucketingSampler

    assert set(inspect.signature(StableBucketingSampler).parameters) >= ARGUMENTS


MEANS = {
    "by its reduction": varied(('reduction="sum"', 'reduction="mean"')),
    "by its last step": varied(
        ("    return loss, M", "    loss = loss.mean()\n    return loss, M")
    ),
    "at the backward pass": varied((BACKWARD, "scaler.scale(loss / batch_size).backward()")),
    "by how it is logged": FORMS["sums a dict"],
}


@pytest.mark.parametrize("code", MEANS.values(), ids=MEANS)
def test_a_mean_is_recognised(code):
    result = patch_source(code, ["guard"])
    assert 'loss_reduction="mean"' in result.code and not result.levels["guard"].notes


@pytest.mark.parametrize(
    "change, note",
    [
        (('reduction="sum"', "reduction=params.reduction"), 'loss_reduction="mean"'),
        (
            ("batch_size = len", 'print(batch["inputs"][0])\n        batch_size = len'),
            "empty batch",
        ),
        (("checkpoints = load_checkpoint_if", "checkpoints = my_load_checkpoint_if"), "resume("),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_guard_cannot_know_is_pointed_out(change, note):
    result = patch_source(varied(change), ["guard"])
    (said,) = result.levels["guard"].notes
    assert note in said and "guard.step(" in result.code and "loss_reduction" not in result.code
    assert ("guard.batches(" in result.code) == ("empty batch" not in note)
    assert result.code.count("guard.finish()") == 1


def test_a_checkpoint_that_is_loaded_under_a_test_is_resumed_under_it():
    load = "checkpoints = load_checkpoint_if"
    code = varied(
        (load, "if params.start_batch:\n        " + load),
        ("if checkpoints:", "if params.start_batch and checkpoints:"),
    )
    assert "if params.start_batch:\n        guard.resume(checkpoints)" in patch_source(code).code


def test_an_autocast_that_is_worked_out_from_params_goes_to_the_guard():
    setting = "dtype, enabled = torch.bfloat16, params.use_fp16\n"
    code = varied(
        ("saved_bad_model = False\n", "saved_bad_model = False\n    " + setting),
        (AUTOCAST, "torch.cuda.amp.autocast(dtype=dtype, enabled=enabled)"),
    )
    before, _, run = patch_source(code, ["guard"]).code.partition("def run(")
    assert setting in run and setting not in before
    assert "amp_dtype=dtype if enabled else None" in run


def test_cudas_autocast_stays_off_where_the_script_finds_no_gpu():
    code = varied((AUTOCAST, "torch.cuda.amp.autocast(enabled=bool(params.use_fp16))"))
    assert "torch.float16 if scaler.is_enabled() else None" in patch_source(code).code


def test_a_script_that_the_last_release_patched_gains_only_the_final_check():
    old = (Path(__file__).parents[1] / "stored/v2/patched/train.py.txt").read_text()
    assert patch_source(old).code == varied(
        ("\n\n\nif __name__", "\n\n    guard.finish()\n\n\nif __name__"), code=old
    )


def test_an_empty_validation_is_never_a_new_best():
    line = 'tot_loss["loss"] / tot_loss["frames"] if tot_loss["frames"] else float("inf")'
    assert f"params.valid_loss = (\n        {line}\n    )" in patch_source(TRAIN).code


def test_a_line_that_grows_too_long_is_wrapped_as_black_would():
    call = "params=params, model=model, valid_dl=valid_dl, world_size=world_size"
    code = patch_source(varied((call, call + " + 0"))).code
    lines = [*(call + " + 0").split(", "), "guard=guard"]
    assert "(\n" + "".join(f"{' ' * 16}{line},\n" for line in lines) + " " * 12 + ")" in code


def test_a_log_line_survives_a_batch_with_no_cuts():
    line = "print(loss_info['loss'] / batch_size, loss_info['loss'] / batch_size)"
    code = patch_source(varied(after(ZERO, line)), ["guard"]).code
    safe = """(loss_info['loss'] / batch_size if batch_size else float("inf"))"""
    assert code.count(safe[1:-1]) == 2
