"""The reader against every line about an epoch that icefall's scripts can log."""

import ast

from icefall_stability.doctor.logs.inputs import read_run

METRICS = "loss=0.25, over 9.00 frames. "


def filled_in(node):
    """The message, with 0.25 for every loss and 0.02 for every rate."""
    if isinstance(node, ast.Constant):
        return str(node.value)
    if isinstance(node, ast.JoinedStr):
        return "".join(map(filled_in, node.values))
    if isinstance(node, ast.BinOp):
        return filled_in(node.left) + filled_in(node.right)
    if isinstance(node, ast.IfExp):
        return filled_in(node.body)
    if not isinstance(node, ast.FormattedValue):
        return ""
    name = ast.unparse(node.value)
    if node.format_spec:
        return format(0.02 if "lr" in name else 0.25, filled_in(node.format_spec))
    if name.endswith("_str"):
        return ""
    if name.endswith(("_info", "tot_loss")):
        return METRICS
    return "giga" if name in ("prefix", "valid_set") else "8.0" if "scale" in name else "3"


def test_every_batch_and_validation_line_is_read(icefall_root, tmp_path):
    forms = {}
    for script in icefall_root.glob("egs/**/*.py"):
        source = "" if script.is_symlink() else script.read_text(encoding="utf-8")
        for call in source.split("logging.info(")[1:] if "cur_epoch}" in source else ():
            lines = call.split("\n")[:30] if "cur_epoch}" in call[:200] else []
            for end in range(1, len(lines) + 1):
                try:
                    tree = ast.parse("info(" + "\n".join(lines[:end]), mode="eval")
                except SyntaxError:
                    continue
                forms[filled_in(tree.body.args[0])] = script
                break
    forms = {message: script for message, script in forms.items() if "Epoch 3" in message}
    assert len(forms) >= 20
    for message, script in forms.items():
        (tmp_path / "log").write_text(f"INFO [train.py:1] {message}\n")
        timeline = read_run([str(tmp_path / "log")]).timeline
        if "valid" in message:
            assert [reading.value for reading in timeline.validations] == [0.25], script
        else:
            (point,) = timeline.points
            assert (point.epoch, point.batch, point.loss, point.tot_loss) == (3, 3, 0.25, 0.25)
            assert point.lr == (0.02 if "lr" in message else None), script
            assert point.scale == (8.0 if "grad_scale" in message else None), script
