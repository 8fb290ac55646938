import io

import pytest

from benchmarks.errors import BadInput
from benchmarks.files.document import open_document, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["é", "café", "QuÅ es?\n", "5 €\n", "20°", '<meta charset="utf-16"> Zürich'])
def test_a_short_file_with_one_accented_letter_reads_back(text, encoding):
    assert read_text(io.BytesIO(text.encode(encoding))) == text


def test_windows_1252_is_noted_however_late_it_shows():
    document = open_document(io.BytesIO(("1,2,3,chat\n" * 100_000 + "1,2,3,café\n").encode("cp1252")))
    assert document.data.endswith("café\n".encode())
    assert document.notes == ["The file is not UTF-8, so it was read as Windows-1252."]


def test_files_joined_with_cat_lose_each_byte_order_mark():
    assert read_text(io.BytesIO("one\r\n".encode("utf-8-sig") * 2)) == "one\none\n"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("été\nété".encode()[:-1], "line 2: the text is damaged"),
        ("你好 café\n".encode() * 200 + b"caf\xe9 au lait\n", "line 201: the text is damaged"),
        ("one\ntwo".encode("utf-16")[:-1], "line 2: the text is damaged"),
        ("こんにちは。\n".encode("shift_jis"), "line 1: the text is damaged"),
        (b"a line of text\n" * 20 + b"\0", "line 21: it holds a NUL byte"),
        (bytes(range(256)), "it is not text"),
    ],
    ids=["cut UTF-8", "stray byte", "cut UTF-16", "Shift JIS", "NUL", "binary"],
)
def test_what_is_not_text_in_a_known_encoding_is_refused(data, message):
    with pytest.raises(BadInput, match=message):
        read_text(io.BytesIO(data))
