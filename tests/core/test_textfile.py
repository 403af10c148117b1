import codecs
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvserve.core.errors import UsageError
from kvserve.core.textfile import read_text

WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
# Detection by statistics or by magic numbers gets each of these wrong in some encoding.
WESTERN = (
    "hi",
    "# cafÉ\nmodel: o/m\n",
    "model: /home/josé/m\ncontext: 8k\n",
    "model: /home/jos€/m\ncontext: 8k\n",
    "model:\xa0o/m",
    "name: “Ü”",
    "BM25 is what?\n",
    "a: \x1b[0m b\n",
    "# coding: cp1252\nmodel: é\n",
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "file"

    def read(raw):
        path.write_bytes(raw)
        return read_text(path, 2**25)

    return read


@pytest.mark.parametrize("text", WESTERN)
def test_every_encoding_gives_the_same_text(read, text):
    for encoding in ("utf-8", "cp1252", *WIDE):
        assert read(text.encode(encoding)) == text, encoding
    for encoding in ("utf-8", *WIDE):
        assert read(f"\ufeff{text}".encode(encoding)) == text, encoding


@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a\ufeff")))
def test_utf8_is_never_taken_for_anything_else(read, text):
    assert read(text.encode()) == text


@pytest.mark.slow
def test_one_accent_at_the_end_of_a_long_file(read):
    text = "a prompt\n" * 1_200_000 + "é"
    for encoding in ("utf-8", "cp1252"):
        assert read(text.encode(encoding))[-3:] == "t\né"


def test_line_ends_and_the_end_mark_of_dos(read):
    assert read(b"a\r\nb\rc\n\x1a") == "a\nb\nc\n"


@pytest.mark.parametrize(
    "raw",
    [b"GGUF\3\0\0\0", bytes(64), gzip.compress(b"a: b", mtime=0), b"a: \x81", codecs.BOM_UTF16_LE + b"a\0b"],
)
def test_other_files_are_refused(read, raw):
    with pytest.raises(UsageError, match="not a text file"):
        read(raw)
