"""Every training script and data module of a real checkout. Nothing is written there."""

import pytest

from benchmarks.patch import BLOCK, SAMPLER, SCALER, breaks_style, lint, survey
from icefall_stability.patch.source import patch_source


@pytest.fixture(scope="module")
def rows(icefall_root):
    return survey(icefall_root)


def test_most_scripts_are_edited(rows):
    blocks = [row for row in rows if row.group == BLOCK]
    assert sum(row.has("helpers") for row in blocks) >= 80
    assert sum(row.has("guard") for row in blocks) >= 77
    assert sum(row.has("guard") for row in rows if row.group == SCALER) >= 37
    assert all(row.has("sampler") for row in rows if row.group == SAMPLER)


def test_every_edit_compiles_with_no_new_lint(rows):
    pytest.importorskip("ruff")
    for row in (row for row in rows if row.edited):
        compile(row.after.code, row.name, "exec")
        assert not lint(row.after.code) - lint(row.before), row.name


@pytest.mark.parametrize("tool", ["black", "isort"])
def test_every_edit_passes_icefalls_style_check_if_the_script_did(rows, tool):
    pytest.importorskip(tool)
    assert [row.name for row in rows if row.edited and breaks_style(row, tool)] == []


def test_a_second_run_changes_nothing(rows):
    for row in (row for row in rows if row.edited):
        again = patch_source(row.after.code)
        assert again.code == row.after.code, row.name
        assert any(outcome.present for outcome in again.levels.values()), row.name
