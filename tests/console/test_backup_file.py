import gzip
import io
import random
from datetime import UTC, datetime

import pytest

from benchmarks.errors import BadInput
from console.backups.archive import Header, Reader, Table, write_backup

HEADER = Header(release="0.1.0", made_at=datetime(2026, 1, 1, tzinfo=UTC), key_fingerprint="", migrations=[])
ROWS = [[number, random.Random(number).randbytes(8).hex()] for number in range(20)]


@pytest.fixture(autouse=True)
def queued():
    """These need no database."""


@pytest.fixture
def whole():
    write_backup(file := io.BytesIO(), HEADER, [(Table(model="a.b", columns=["id", "text"], last_id=None), ROWS)])
    return file.getvalue()


def rows_in(data):
    return [row for _, rows in Reader(io.BytesIO(data)).tables() for row in rows]


def test_a_file_cut_anywhere_is_refused(whole):
    assert rows_in(whole) == ROWS
    for length in range(len(whole)):
        with pytest.raises(BadInput):
            rows_in(whole[:length])


def test_no_flipped_bit_changes_a_row_unnoticed(whole):
    harmless = 0
    for position in range(len(whole)):
        try:
            assert rows_in(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]) == ROWS
            harmless += 1
        except BadInput:
            pass
    assert harmless < 10  # gzip's header has a date and hints that nothing reads.


def test_a_backup_that_failed_half_way_is_refused():
    def rows():
        yield ROWS[0]
        raise ConnectionError

    file = io.BytesIO()
    with pytest.raises(ConnectionError):
        write_backup(file, HEADER, [(Table(model="a.b", columns=["id", "text"], last_id=None), rows())])
    with pytest.raises(BadInput, match="cut short"):
        rows_in(file.getvalue())


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(BadInput, match="Upgrade tailtuner"):
        rows_in(gzip.compress(b"tailtuner backup 2\nanything"))


def test_other_line_ends_are_not_taken_for_a_later_format(whole):
    assert rows_in(gzip.compress(gzip.decompress(whole).replace(b"\n", b"\r\n"))) == ROWS
    with pytest.raises(BadInput, match="damaged"):
        rows_in(gzip.compress(gzip.decompress(whole).replace(b"\n", b"\r")))


def test_an_unpacked_backup_is_told_from_a_strange_file(whole):
    with pytest.raises(BadInput, match="was unpacked"):
        rows_in(gzip.decompress(whole))
    with pytest.raises(BadInput, match="not a tailtuner backup"):
        rows_in(b"SQLite format 3\0")
