import gzip
import re
import textwrap

import pytest

from icefall_stability.cli import main

from .logs import kinds

VERDICTS = {
    "grad-scale-collapse": ("failed", ["scale_collapse", "slow_decay"]),
    "healthy-transducer": ("healthy", []),
    "finetune-plateau": ("healthy", ["plateau"]),
    "ddp-killed": ("failed", ["killed"]),
    "fp32-nan-but-done": ("failed", ["dead_model"]),
    "healthy-two-ranks": ("healthy", []),
}


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


FORMS = {
    "crlf and bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode(), 1),
    "gzip without its end": lambda text: gzip.compress(text.encode(), 1)[:-8],
    "colour": lambda text: re.sub("INFO|WARNING|Epoch", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "torchrun": each_line(lambda line: "[rank0]: " + line),
    "second timestamp": each_line(lambda line: "2025-01-01T00:00:00.123Z " + line),
    "no prefix": each_line(lambda line: re.sub(r".*\.py:\d+\] ", "", line)),
    "every line twice": each_line(lambda line: f"{line}\n{line}" if "batch " in line else line),
    "wrapped": each_line(lambda line: "\n".join(re.findall(".{1,80}", line))),
    "word-wrapped": each_line(lambda line: textwrap.fill(line, 100) if "INFO [t" in line else line),
}


def read(shared_data, name):
    return (shared_data / "logs" / f"{name}.log").read_text()


def prefixes(text, every):
    lines = [line for line in text.splitlines(True) if "[scaling.py" not in line]
    ends = [i + 1 for i, line in enumerate(lines) if "] Epoch" in line]
    return ["".join(lines[:end]) for end in ends[::every]]


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict_holds_in_every_form(doctor, shared_data, name):
    text = read(shared_data, name)
    clean = doctor(text)
    assert (clean["status"], kinds(clean)) == VERDICTS[name]
    for form, change in FORMS.items():
        report = doctor(change(text))
        assert (report["status"], kinds(report)) == VERDICTS[name], form
        for key in ("flags", "last_good_checkpoint"):
            assert report[key] == clean[key], form
        assert (report["onset"] or {}).get("step") == (clean["onset"] or {}).get("step"), form


def test_collapse_is_called_3000_steps_before_icefall_warns(doctor, shared_data):
    text = read(shared_data, "grad-scale-collapse")
    before = text[: text.index("Grad scale is small")]
    warned = doctor(before)["last_batch"]["step"]
    for report in map(doctor, prefixes(before, 6)):
        step = report["last_batch"]["step"]
        if step >= warned - 3300:
            assert report["status"] == "degrading", step
            assert 4500 <= report["onset"]["step"] <= 6500
        elif step < 6000:
            assert report["status"] in ("healthy", "unknown"), step


def test_a_checkpoint_from_after_the_onset_is_not_offered(doctor, shared_data):
    report = doctor(read(shared_data, "grad-scale-collapse"))
    assert report["last_good_checkpoint"] is None
    assert (report["collapse"], report["flags"][:2]) == ("runaway", ["--base-lr", "0.04"])


@pytest.mark.parametrize("name", ["healthy-transducer", "finetune-plateau"])
def test_no_alarm_along_a_healthy_run(doctor, shared_data, name):
    for report in map(doctor, prefixes(read(shared_data, name), 7)):
        assert report["status"] in ("healthy", "unknown")
        assert set(kinds(report)) <= {"plateau", "too_little"}


@pytest.mark.parametrize("name", VERDICTS)
def test_text_fits_a_screen(shared_data, capsys, name):
    main(["doctor", str(shared_data / "logs" / f"{name}.log")])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith(VERDICTS[name][0].upper())
    assert len(lines) <= 24
