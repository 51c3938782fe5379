"""A text file gives the text that was saved, or is refused. It never gives another text."""

import pytest

from qtool.errors import InputError
from qtool.system.text import read_lines, read_text

READERS = pytest.mark.parametrize(
    "read", [read_text, lambda path: "".join(read_lines(path))], ids=["whole", "streamed"]
)


@READERS
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
def test_every_unicode_encoding_gives_the_same_text(tmp_path, read, encoding):
    (tmp_path / "a.txt").write_bytes("Café “naïve”\r\n日本語 🎨\r\n".encode(encoding))
    assert read(tmp_path / "a.txt") == "Café “naïve”\n日本語 🎨\n"


@READERS
@pytest.mark.parametrize(
    ("text", "encoding"), [("Café “naïve”", "cp1252"), ("Привет", "cp1251"), ("日本語の文章", "shift_jis")]
)
def test_a_legacy_encoding_is_refused_and_never_guessed(tmp_path, read, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(tmp_path / "a.txt")


@READERS
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf_16_is_never_read_in_the_wrong_byte_order(tmp_path, read, encoding):
    (tmp_path / "a.txt").write_bytes("一 means one.\n".encode(encoding))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read(tmp_path / "a.txt")
