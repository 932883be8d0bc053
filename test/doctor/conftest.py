import json

import pytest

from icefall_stability.cli import main


@pytest.fixture
def doctor(tmp_path, capsys):
    """Run the command on a path, or on a log's text or bytes, and return its JSON."""

    def run(log, *flags):
        if isinstance(log, (str, bytes)):
            path = tmp_path / "a run.log"
            path.write_bytes(log.encode() if isinstance(log, str) else log)
            log = path
        code = main(["doctor", str(log), "--json", *map(str, flags)])
        report = json.loads(capsys.readouterr().out)
        assert code == (report["status"] in ("failed", "degrading"))
        return report

    return run


@pytest.fixture
def check_data(tmp_path, capsys):
    """Run the command on a path, or on a list of cuts, and return its JSON."""

    def run(cuts, *flags):
        if isinstance(cuts, list):
            path = tmp_path / "my cuts.jsonl"
            path.write_text("".join(json.dumps(cut.to_dict()) + "\n" for cut in cuts))
            cuts = path
        code = main(["check-data", str(cuts), *map(str, flags), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert code == (report["errors"] > 0)
        return report

    return run
