import gzip
import json
import random
import re
import subprocess
import sys

import pytest

from icefall_stability.cli import main
from icefall_stability.doctor.logs import log_reader
from icefall_stability.doctor.logs.inputs import read_run

from .logs import decaying, kinds, make_log

OVER = "over 400.00 frames."


@pytest.mark.parametrize(
    "message",
    [
        "batch avg loss {0}, total avg loss: 0.5, batch size: 12",
        "batch avg mmi loss 9, batch avg loss {0}, total avg att loss: 9, total avg loss: 0.5, ",
        f"loss[ctc_loss=9, loss={{0}}, {OVER}], tot_loss[ctc_loss=9, loss=0.5, {OVER}], ",
        f"giga_loss[loss={{0}}, {OVER} ], tot_loss[loss=0.5, ], libri_tot_loss[loss=9, ], ",
        "global_batch_idx: 7, batch size: 3, loss[discriminator_loss=9, generator_loss={0}, ],"
        " tot_loss[discriminator_loss=9, generator_loss=0.5, ], cur_lr_g: 2.00e-04, ",
        "global_batch_idx: 7, batch size: 3, loss[loss={0}, ], tot_loss[loss=0.5, ], cur_lr: 1e-4",
        "train_loss[loss={0}, ArTop10Accuracy=0.6, ], tot_loss[loss=0.5, utt_duration=9 frames, ]",
    ],
)
def test_the_forms_of_the_batch_line(tmp_path, message):
    log = tmp_path / "log"
    log.write_text(f"Epoch 0, batch 10, {message.format(0.25)}\n")
    (point,) = read_run([str(log)]).timeline.points
    assert (point.epoch, point.batch, point.loss, point.tot_loss) == (0, 10, 0.25, 0.5)


@pytest.mark.parametrize(
    "message",
    [
        f"validation: loss=0.25, simple_loss=9, {OVER}",
        f"validation ctc_loss=9, loss=0.25, {OVER}",
        f"global_batch_idx: 3000, validation: loss=0.25, {OVER}",
        "valid mmi loss 9.0000,valid loss 0.2500, best valid loss: 0.1000 best valid epoch: 0",
    ],
)
def test_the_forms_of_the_validation_line(tmp_path, message):
    log = tmp_path / "log"
    log.write_text(f"Epoch 0, {message}\n")
    assert [v.value for v in read_run([str(log)]).timeline.validations] == [0.25]


def test_a_line_cut_off_anywhere_raises_no_alarm(doctor):
    log = make_log(steps=401, scale=lambda step: 0.0625, done=False)
    log += "2024-01-01 09:00:00,000 INFO [train.py:9] Epoch 1, validation: loss=0.5, " + OVER
    for end in range(len(log) - 290, len(log)):
        report = doctor(log[:end])
        assert (report["status"], kinds(report)) == ("healthy", []), log[end - 40 : end]


def test_the_hole_that_a_rotation_leaves(doctor):
    assert doctor("\0" * 100_000 + make_log(steps=500))["status"] == "healthy"


def test_a_long_log_is_thinned_and_keeps_its_verdict(doctor, tmp_path, monkeypatch):
    log = make_log(decaying, steps=12_000, log_interval=2)
    monkeypatch.setattr(log_reader, "_MOST_LINES", 1000)
    report = doctor(log)
    assert kinds(report) == ["slow_decay"] and 5500 < report["onset"]["step"] < 7500
    points = read_run([str(tmp_path / "a run.log")]).timeline.points
    assert len(points) <= 1000 and (points[0].step, points[-1].batch) == (0, 1998)


def test_standard_input_needs_no_torch_nor_numpy():
    script = (
        "import sys; from icefall_stability.cli import main; code = main(['doctor', '--json']);"
        "assert not {'torch', 'numpy', 'lhotse'} & set(sys.modules); sys.exit(code)"
    )
    log = gzip.compress(make_log(steps=500).encode())
    done = subprocess.run([sys.executable, "-c", script], input=log, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["status"] == "healthy"


@pytest.mark.parametrize(
    "content", [None, b"", b"a shopping list\n", b"ValueError: x\n", bytes(range(256)) * 9]
)
def test_unusable_input(tmp_path, capsys, content):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    assert main(["doctor", str(path)]) == 2
    assert str(path) in capsys.readouterr().err
    assert main(["doctor", str(tmp_path)]) == 2


@pytest.mark.parametrize(
    "log",
    [
        "INFO [decode.py:9] Decoding started\nINFO [train.py:9] {'best_train_loss': inf}\n",
        "INFO [export.py:9] {'best_train_loss': inf}\nINFO [checkpoint.py:9] Loading epoch-3.pt\n",
        "INFO [compute_fbank.py:9] Processing train\nINFO [compute_fbank.py:9] Done!\n",
        'File "zipformer/pretrained.py", line 9, in main\n',
        'File "local/train_bpe_model.py", line 9, in <module>\n',
    ],
)
def test_a_log_that_is_not_of_training(doctor, tmp_path, log):
    (tmp_path / "other.log").write_text(log + "RuntimeError: CUDA out of memory.\n")
    assert main(["doctor", str(tmp_path / "other.log")]) == 2
    if log.startswith("INFO"):
        (tmp_path / "a.log").write_text(make_log(steps=500, done=False))
        assert doctor(tmp_path)["status"] == "healthy"


@pytest.mark.parametrize("seed", range(8, 11))
def test_a_mangled_log_never_crashes_the_doctor(doctor, tmp_path, seed):
    rng = random.Random(seed)
    said = {700: "Stability guard: rollback at step 700: Back to step 50, base_lr 0.4 -> 0.2,"}
    log = make_log(steps=1500, epoch_size=200, valid=decaying, after=said)
    log += make_log(first_step=1000, steps=2500, epoch_size=200, start_batch=1000, day=2)
    odd = ["0", "0.0", "nan", "inf", "-1", "1e-300", "1e+300", "999999", ""]
    for share in (0.01, 0.05, 0.5, 0.01, 0.05, 0.2, 0.5):
        text = re.sub(
            r"\d[\d.e-]*", lambda m, p=share: rng.choice(odd) if rng.random() < p else m[0], log
        )
        lines = [line for line in text.splitlines(True) if rng.random() > share / 2]
        report = doctor("".join(lines), *(["--html", tmp_path / "page.html"] * (share == 0.2)))
        assert report["status"] in ("healthy", "degrading", "failed", "unknown")
