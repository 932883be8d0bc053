"""Files that are too large, too deep, or hold fields of the wrong type."""

import gzip
import json
import pickle
import zipfile

import pytest

from icefall_stability.cli import main

from .logs import kinds, make_log

INCIDENT = {"version": 1, "time": "2024-01-01 00:05:00", "step": 300, "message": "why"}


@pytest.fixture
def exp(tmp_path):
    (tmp_path / "stability" / "failures" / "step-1").mkdir(parents=True)
    (tmp_path / "log-train").write_text(make_log(steps=900))
    return tmp_path


@pytest.fixture
def refusal(exp, capsys):
    def run():
        assert main(["doctor", str(exp)]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "quarantine", "cuts": 5},
        {"kind": "pardon", "cuts": [["a"]]},
        {"kind": "rollback", "to_step": "5"},
        {"kind": "rate_cut", "base_lr": 10**400},
        {"kind": "abort", "advice": "One."},
        {"kind": "abort", "last_good_checkpoint": 3},
        {"kind": ["skip"]},
        {"kind": "skip", "step": 1.5},
    ],
    ids=lambda fields: list(fields)[-1],
)
def test_an_incident_with_a_field_of_the_wrong_type(exp, refusal, fields):
    (exp / "stability" / "incidents.jsonl").write_text(json.dumps({**INCIDENT, **fields}))
    assert f'incidents.jsonl:1: "{list(fields)[-1]}" must be' in refusal()


def test_a_status_with_a_field_of_the_wrong_type(exp, refusal):
    (exp / "stability" / "status.json").write_text('{"version": 1, "state": {}}')
    assert '"state" must be text' in refusal()


def test_unknown_kinds_and_keys_are_welcome(doctor, exp):
    incident = {**INCIDENT, "kind": "new_kind", "cuts": 5, "cause": {"new": 1}}
    (exp / "stability" / "incidents.jsonl").write_text(json.dumps(incident))
    (exp / "stability" / "status.json").write_text('{"version": 1, "state": "new", "more": []}')
    report = doctor(exp)
    assert (report["status"], kinds(report)) == ("healthy", ["incidents"])
    assert "new kind (1)" in report["findings"][0]["message"]


GUARD_FILES = [f"stability/{name}" for name in ("incidents.jsonl", "status.json")]
GUARD_FILES.append("stability/failures/step-1/record.json")


@pytest.mark.parametrize("name", [*GUARD_FILES, "log-train", "recogs-test.txt"])
def test_a_huge_file(exp, refusal, name):
    with open(exp / name, "wb") as file:
        file.truncate(11 * 10**9)  # sparse
    assert f"{name} is larger than" in refusal()


@pytest.mark.parametrize("name", GUARD_FILES)
def test_deep_json(exp, refusal, name):
    (exp / name).write_text("[" * 100_000)
    assert "nested more than 100" in refusal()


def test_a_log_that_unpacks_without_end(exp, refusal):
    (exp / "log-train").write_bytes(gzip.compress((b"a" * 10**6 + b"\n") * 2) * 100)
    assert "unpacks to more than" in refusal()


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    "content, tensor_bytes, fault",
    [
        (lambda: {"model": {}, "x": nested(101)}, 0, "nested more than 100"),
        (lambda: {"model": {}, "x": bytes(33_000_000)}, 0, "more than 32 MB"),
        (lambda: {"model": {}}, 1_000_000, "unpacks to more than"),
    ],
)
def test_a_checkpoint_past_the_limits(exp, refusal, content, tensor_bytes, fault):
    with zipfile.ZipFile(exp / "epoch-1.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickle.dumps(content()))
        archive.writestr("a/data/0", bytes(tensor_bytes))
    assert fault in refusal()
