import bz2
import gzip
import lzma
import zlib

import pytest

from icefall_stability import files
from icefall_stability.err import InputError
from icefall_stability.files import CutOff, atomic_write, read_lines, read_text

TEXT = "a\r\n中文\r\n\r\nbar\rlast"
LINES = ["a", "中文", "", "bar", "last"]
ENCODED = {name: ("\ufeff" + TEXT).encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")}
ENCODED["plain"] = TEXT.encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a name that says nothing"


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("form", ENCODED)
def test_lines_survive_any_form_and_block_boundary(path, monkeypatch, form, compress):
    path.write_bytes(compress(ENCODED[form]))
    for size in range(1, 9):
        monkeypatch.setattr(files, "_BLOCK_BYTES", size)
        assert list(read_lines(path)) == LINES


@pytest.mark.parametrize("form", ENCODED)
def test_whole_text(path, form):
    path.write_bytes(ENCODED[form])
    assert read_text(path) == TEXT


def test_whole_text_is_never_guessed(path):
    path.write_bytes("café".encode("cp1252"))
    with pytest.raises(UnicodeDecodeError):
        read_text(path)


def test_every_line_that_a_killed_writer_flushed_is_read(path):
    writer = zlib.compressobj(wbits=31)
    path.write_bytes(writer.compress(TEXT.encode()) + writer.flush(zlib.Z_SYNC_FLUSH))
    lines = []
    with pytest.raises(CutOff):
        lines.extend(read_lines(path))
    assert lines == LINES


def test_the_limit_on_a_line(path, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_LINE", 100_000)
    path.write_text("a\n" + "b" * 100_000 + "\n" + "c" * 100_001 + "\n")
    lines = read_lines(path)
    assert [len(next(lines)), len(next(lines))] == [1, 100_000]
    with pytest.raises(InputError, match=":3 is longer than 100,000"):
        next(lines)


def test_a_failed_write_leaves_the_old_file_and_no_other(path):
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [p.read_text() for p in path.parent.iterdir()] == ["old"]


def test_two_writers_leave_each_other_alone(path):
    with atomic_write(path) as slow:
        slow.write(b"slow")
        with atomic_write(path) as quick:
            quick.write(b"quick")
    assert path.read_text() == "slow"
