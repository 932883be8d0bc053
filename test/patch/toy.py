"""The toy recipe's text, and variations of it."""

import shutil
from pathlib import Path

_FOLDER = Path(__file__).parent / "recipe"
TRAIN = (_FOLDER / "train.py.txt").read_text()
DATAMODULE = (_FOLDER / "asr_datamodule.py.txt").read_text()


def varied(*changes: tuple[str, str], code: str = TRAIN) -> str:
    """The script with the first occurrence of each text replaced."""
    for old, new in changes:
        assert old in code, old
        code = code.replace(old, new, 1)
    return code


def between(start: str, end: str) -> str:
    return TRAIN[TRAIN.index(start) : TRAIN.index(end)]


def write_recipe(folder: Path, train: str = TRAIN) -> Path:
    folder.mkdir(parents=True)
    (folder / "train.py").write_text(train)
    shutil.copy(_FOLDER / "asr_datamodule.py.txt", folder / "asr_datamodule.py")
    return folder
