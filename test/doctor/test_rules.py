import math
import random
import re

import pytest

from .logs import decaying, kinds, learning, make_log

TRACEBACK = 'Traceback (most recent call last):\n  File "zipformer/train.py", line 9, in run\n'
LHOTSE = TRACEBACK + '  File "/x/site-packages/lhotse/serialization.py", line 9, in {}\n'
WATCHDOG = "Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)"


def test_slow_decay_names_the_checkpoint_before_it(doctor):
    report = doctor(make_log(decaying, steps=11_000, done=False))
    assert (report["status"], kinds(report)) == ("degrading", ["slow_decay"])
    assert 6000 < report["onset"]["step"] < 7500
    assert report["last_good_checkpoint"] in ("exp/epoch-3.pt", "exp/checkpoint-6000.pt")
    assert report["flags"][2:] == ["--base-lr", "0.04"]


@pytest.mark.parametrize("factor, status", [(3, "degrading"), (1000, "failed")])
def test_a_finite_blow_up(doctor, factor, status):
    report = doctor(make_log(lambda s: learning(s) * (factor if s > 7400 else 1)))
    assert report["status"] == status
    assert 7000 < report["onset"]["step"] <= 7400


@pytest.mark.parametrize(
    "loss",
    [
        lambda s: 0.5,
        lambda s: learning(s) * (2 if 3000 < s < 4500 else 1),
        lambda s: learning(s) * (1000 if s == 7710 else 1),
        lambda s: 0.3 + 0.2 * (s % 2000) / 2000,
        lambda s: 2 * 0.997**s + 0.01 * (1 + (s > 7000)),
    ],
    ids=["plateau", "came back", "one huge batch", "sorted epochs", "learnt by heart"],
)
@pytest.mark.parametrize("seed", range(2))
def test_what_is_not_decay(doctor, loss, seed):
    assert doctor(make_log(loss, seed=seed, noise=0.2))["status"] == "healthy"


@pytest.mark.parametrize("each_epoch, kind", [(True, "data_order"), (False, "slow_decay")])
def test_a_rise_that_returns_in_each_epoch_is_the_order_of_the_data(doctor, each_epoch, kind):
    def loss(step):
        hard = step % 6000 > 3000 and (each_epoch or step > 6000)
        return learning(step / 2) * (1.35 if hard else 1)

    report = doctor(make_log(loss, steps=11_500, epoch_size=6000))
    assert kinds(report) == [kind] and bool(report["flags"]) != each_epoch


def test_harder_data_is_not_decay_while_validation_improves(doctor):
    def loss(step):
        return 0.3 if step < 4000 else 0.38

    assert doctor(make_log(loss, valid=learning))["status"] == "healthy"
    assert doctor(make_log(loss, valid=loss))["status"] == "degrading"


@pytest.mark.parametrize("names", [("simple_loss", "pruned_loss"), ("joint", "rnnt_b")])
@pytest.mark.parametrize("loss, status", [(learning, "healthy"), (decaying, "degrading")])
def test_a_rise_of_the_weights_is_not_a_rise_of_the_terms(doctor, names, loss, status):
    def with_terms(match):
        weight = 0.0 if len(seen) < 60 else 0.1 if len(seen) < 120 else 1.0
        seen.append(match)
        term, accuracy = float(match[1]), len(seen) / 500
        parts = f"{names[0]}={term}, {names[1]}={term}, Top10Accuracy={accuracy}"
        return f"[loss={term * (0.5 + weight):.4g}, {parts},"

    seen = []
    report = doctor(re.sub(r"\[loss=([^,]+),", with_terms, make_log(loss, steps=11_000)))
    assert report["status"] == status
    assert status == "healthy" or report["onset"]["step"] > 6000


def dead(step):
    return 3.4 if step < 100 else 0.9


def worse(step):
    return 3.4 if step == 0 else 3.9


def test_validation_that_ends_above_where_it_began(doctor):
    report = doctor(make_log(dead, valid=worse, base_lr=0.3))
    assert (report["status"], kinds(report)) == ("failed", ["no_gain"])
    assert (report["last_good_checkpoint"], report["flags"]) == (None, ["--base-lr", "0.15"])
    assert doctor(make_log(dead, valid=worse, done=False))["status"] == "failed"
    assert doctor(make_log(dead, valid=worse, done=False, steps=3000))["status"] == "healthy"


@pytest.mark.parametrize(
    "begins_trained",
    [
        {"do_finetune": True},
        {"finetune_ckpt": "pretrained.pt"},
        {"first_step": 2000, "start_epoch": 2},
        {"first_step": 1000, "start_batch": 1000},
        {"before": "Loading pre-trained model from model.pt"},
    ],
    ids=str,
)
def test_a_trained_model_fails_only_if_its_training_loss_rises_too(doctor, begins_trained):
    def log(loss, factor):
        text = make_log(loss, valid=lambda s: 1.2 * (factor if s > first else 1), **options)
        return text.replace("Training started", f"Training started\nINFO [train.py:2] {before}")

    options = {"epoch_size": 1000 if "start_batch" in begins_trained else 2000, **begins_trained}
    first, before = options.get("first_step", 0), options.pop("before", "")
    assert doctor(log(learning, 1.05))["status"] == "healthy"
    assert doctor(log(learning, 2))["status"] == "healthy"
    assert "no_gain" in kinds(doctor(log(lambda s: 1.0 if s == first else 3.0, 2)))


def saves(*epochs):
    return "".join(
        f"INFO [checkpoint.py:9] Saving checkpoint to exp/epoch-{n}.pt\n" for n in epochs
    )


DONE = "INFO [train.py:9] Done!\n"


@pytest.mark.parametrize(
    "log, status",
    [
        (make_log(steps=0, done=False) + saves(1, 2) + DONE, "failed"),
        (make_log(steps=0, done=False) + saves(1, 2, 3), "failed"),
        (make_log(steps=2000, done=False) + saves(2) + DONE, "failed"),
        (make_log(steps=0, done=False, start_batch=500) + saves(1) + DONE, "unknown"),
        (make_log(steps=0), "unknown"),
        (saves(28, 29, 30) + DONE, "unknown"),
    ],
    ids=["all", "so far", "used up", "resumed at its end", "nothing left to do", "a tail"],
)
def test_epochs_without_a_batch(doctor, log, status):
    report = doctor(log)
    assert (report["status"], "empty_epoch" in kinds(report)) == (status, status == "failed")
    if status == "failed":
        assert report["last_good_checkpoint"] == (report["last_batch"] and "exp/epoch-1.pt")


def test_short_epochs_between_lines_logged_by_global_step(doctor):
    log = make_log(steps=0, done=False)
    for epoch in range(1, 15):
        if epoch % 5 == 0:
            log += f"Epoch {epoch}, batch 20, train_loss[loss=1, ], tot_loss[loss=1, ], lr: 0.1,\n"
        log += saves(epoch)
    assert doctor(log + DONE)["status"] == "healthy"


def test_only_flags_that_the_parameters_show(doctor):
    log = make_log(steps=3500, done=False) + "RuntimeError: CUDA out of memory.\n"
    assert doctor(log)["flags"] == ["--start-batch", "3000", "--max-duration", "750"]
    log = log.replace("start_batch", "other").replace("max_duration", "batch_size")
    report = doctor(log)
    assert report["flags"] == ["--start-epoch", "2"] and "--" not in report["findings"][0]["advice"]
    assert report["last_good_checkpoint"] == "exp/epoch-1.pt"
    assert doctor(log.replace("start_epoch", "another"))["flags"] == []


@pytest.mark.parametrize(
    "warning, rate, flag",
    [
        ("WARNING:root:Failed import k2\n", 0.02, "--use-fp16"),
        ("", 1e-4, "--use-fp16"),
        ("", 0.0045, "--use-fp16"),
        ("", 0.045, "--base-lr"),
    ],
)
def test_a_collapse_at_once(doctor, warning, rate, flag):
    log = make_log(steps=120, done=False, base_lr=rate, use_fp16=True)
    report = doctor(warning + log + "RuntimeError: grad_scale is too small, exiting: 2e-06\n")
    assert report["flags"][::2] == [flag]
    assert ("k2" in report["findings"][0]["advice"]) == (flag == "--use-fp16")


@pytest.mark.parametrize("scale", [None, lambda step: 8.0], ids=["fp32", "fp16"])
def test_dead_model_behind_an_improving_tot_loss(doctor, scale):
    report = doctor(make_log(lambda s: learning(s) if s < 6510 else math.nan, scale=scale))
    assert (report["status"], kinds(report), report["finished"]) == ("failed", ["dead_model"], True)
    assert report["onset"]["batch"] == 500
    assert "seems to improve" in report["findings"][0]["message"]


@pytest.mark.parametrize("step", [3000, 7950])
def test_a_passing_nan_is_only_a_warning(doctor, step):
    report = doctor(make_log(lambda s: math.nan if s == step else learning(s)))
    assert (report["status"], kinds(report)) == ("healthy", ["non_finite_loss"])


def test_frequent_infinite_batches_are_data_not_death(doctor):
    rng = random.Random(0)
    log = make_log(lambda s: math.inf if s > 7820 or rng.random() < 0.6 else learning(s))
    assert "dead_model" not in kinds(doctor(log))


def test_scale(doctor):
    def falling(floor, end=9000):
        return lambda s: max(floor, 2.0 ** min(4, (7000 - s) // 50)) if s < end else 4.0

    assert kinds(doctor(make_log(scale=falling(0)))) == ["scale_collapse"]
    at_a_stroke = make_log(scale=lambda s: 0.0 if s >= 7950 else 16.0, steps=7951, done=False)
    assert kinds(doctor(at_a_stroke)) == ["scale_collapse"]
    assert doctor(make_log(scale=falling(2**-8)))["status"] == "degrading"
    report = doctor(make_log(scale=falling(2**-8, end=7700)))
    assert (report["status"], kinds(report)) == ("healthy", ["scale_dip"])


@pytest.mark.parametrize(
    "when, kind",
    [
        (lambda s: s % 2000 == 0, "epoch_start_spikes"),
        (lambda s: s % 700 == 350, "periodic_spikes"),
        (lambda s: s in (1050, 1400, 4300, 7150), "spikes"),
    ],
)
def test_spikes(doctor, when, kind):
    report = doctor(make_log(lambda s: learning(s) * (4 if when(s) else 1)))
    assert (report["status"], kinds(report)) == ("healthy", [kind])


def test_validation_alone_does_not_change_the_status(doctor):
    for valid, kind in [
        (lambda s: 0.3 + abs(s - 2000) / 10_000, "overfitting"),
        (lambda s: math.nan, "non_finite_validation"),
    ]:
        report = doctor(make_log(epoch_size=500, valid=valid))
        assert (report["status"], kinds(report)) == ("healthy", [kind])


@pytest.mark.parametrize(
    "ending, kind",
    [
        (TRACEBACK + "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried", "out_of_memory"),
        ("[rank1]: RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "out_of_memory"),
        (TRACEBACK + "    assert T >= S, (T, S)\nAssertionError: (9, 31)", "k2_length_assertion"),
        (TRACEBACK + "    assert S >= 1, S\nAssertionError: 0", "k2_length_assertion"),
        (TRACEBACK + "    assert x.size(0) == x_lens.size(0) == y.dim0", "supervision_count"),
        (TRACEBACK + "RuntimeError: grad_scale is too small, exiting: 2e-06", "scale_collapse"),
        (TRACEBACK + "RuntimeError: Too many grads were not finite", "non_finite_error"),
        ("[extra info] When calling: MonoCut.load_features(args=", "unreadable_data"),
        ("OSError: [Errno 28] No space left on device", "disk_full"),
        ("RuntimeError: unable to write to file </torch_9_1>: No space left on", "shared_memory"),
        ("RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error", "shared_memory"),
        ("ERROR: Unexpected bus error. This might be insufficient shared memory", "shared_memory"),
        (LHOTSE + f"KeyError: 'x'\n{WATCHDOG}", "lhotse_error"),
        (LHOTSE + 'File "/usr/lib/python3.9/gzip.py", line 9\nzlib.error: -3', "lhotse_error"),
        (LHOTSE + 'File "train.py", line 9, in keep_cut\nKeyError: 1', "exception"),
        (LHOTSE.format("load_state_dict") + "KeyError: 'world_size'", "sampler_state"),
        ("Killed", "killed"),
        ("./run.sh: line 7: 4242 Killed                  ./zipformer/train.py", "killed"),
        ("slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.batch", "killed"),
        ("slurmstepd: error: *** JOB 7 CANCELLED AT 2024 DUE TO TIME LIMIT ***", "terminated"),
        (TRACEBACK + "KeyError: 'frames'", "exception"),
        ("Segmentation fault (core dumped)", "exception"),
        (TRACEBACK, "crash"),
        (f"[rank1]:[E] [Rank 1] {WATCHDOG}\nRuntimeError: boom\nsignal SIGABRT", "lost_rank"),
        (f"KeyError: 'frames'\n[Rank 1] {WATCHDOG}", "exception"),
        ("torch.distributed.DistBackendError: NCCL error in: x.cpp:9, internal error", "lost_rank"),
        (f"RuntimeError: CUDA error: device-side assert triggered\n{WATCHDOG}", "cuda_fault"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED", "cuda_fault"),
        ("RuntimeError: CUDA error: out of memory", "out_of_memory"),
        ("AssertionError: Supervisions ending after the cut are not supported", "lhotse_assertion"),
        (
            TRACEBACK + '  File "lhotse/qa.py", line 9\n    assert c\nAssertionError',
            "lhotse_assertion",
        ),
        (TRACEBACK + "    assert c\nAssertionError", "exception"),
        (
            TRACEBACK + ' x = tot_loss["loss"] / tot_loss["frames"]\nZeroDivisionError: 0',
            "empty_epoch",
        ),
        ("2024-01-01 09:00:00,000 INFO [train.py:5] Saving batch to exp/batch-bdd6.pt", "crash"),
    ],
)
def test_crashes(doctor, ending, kind):
    report = doctor(make_log(steps=2500, done=False) + ending + "\n")
    assert (report["status"], kinds(report)) == ("failed", [kind])
    assert report["flags"][:2] == ["--start-epoch", "2"]
    assert ("750" in report["flags"]) == (kind == "out_of_memory")
    assert ("--base-lr" in report["flags"]) == (kind == "scale_collapse")


@pytest.mark.parametrize(
    "log",
    [
        make_log(steps=900, done=False, after={500: "Caught exception: CUDA out of memory."}),
        make_log(steps=900, done=False) + TRACEBACK + "KeyboardInterrupt\n",
        make_log(steps=900, done=False) + "Exception ignored in: x\n" + TRACEBACK + "OSError: 9\n",
        make_log(steps=900, done=False, after={899: "Exclude cut with ID a. Text: OUT OF MEMORY"}),
        make_log(steps=900) + TRACEBACK + "RuntimeError: NCCL communicator was aborted\n",
    ],
    ids=["caught", "ctrl-c", "ignored", "transcript", "after the end"],
)
def test_errors_that_do_not_fail_a_run(doctor, log):
    assert doctor(log)["status"] == "healthy"


@pytest.mark.parametrize("step, warned", [(420, False), (890, True)])
def test_nan_activations_count_only_after_the_last_batch_line(doctor, step, warned):
    said = "Whitening: name=encoder.whiten, num_groups=1, num_channels=32, metric=nan vs. limit=7.5"
    log = make_log(steps=900, after={step: said})
    report = doctor(log.replace("[train.py:1] Whitening", "[scaling.py:1] Whitening"))
    assert ("non_finite_activations" in kinds(report)) == warned


@pytest.mark.parametrize("value, severity", [("output[0]", "warning"), ("param_grad", "note")])
def test_inf_check_names_the_first_module(doctor, value, severity):
    said = [f"The sum of module.{name}.{value} is not finite" for name in ("enc.0.conv", "enc")]
    burst = "\nWARNING [hooks.py:9] ".join(said)
    (finding,) = doctor(make_log(steps=900, after={500: burst, 700: burst}))["findings"]
    assert (finding["kind"], finding["severity"]) == ("non_finite_module", severity)
    assert "enc.0.conv (2 of 2 times" in finding["message"]


def test_the_older_inf_check_raises(doctor):
    error = "ValueError: The sum of module.enc.output is not finite: tensor([nan])\n"
    report = doctor(make_log(steps=900, done=False) + TRACEBACK + error)
    assert kinds(report) == ["non_finite_error", "non_finite_module"]


def test_losses_that_the_script_left_out(doctor):
    said = {500: "Not all losses are finite!\nsimple_loss: tensor([inf, 3.0])"}
    assert kinds(doctor(make_log(steps=900, after=said))) == ["non_finite_loss"]


def test_it_says_when_it_cannot_tell(doctor):
    report = doctor(make_log(steps=1, done=False))
    assert (report["status"], kinds(report)) == ("unknown", ["too_little"])
