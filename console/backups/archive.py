"""A backup's file: gzip over JSON lines. A header, then each table followed by its rows, then an end mark."""

import base64
import gzip
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import IO, Any, TypeVar

import msgspec

from benchmarks.errors import BadInput

FORMAT = 1
_MAGIC = b"tailtuner backup "
_END = {"end": True}
_COMPRESSION_LEVEL = 3  # Most of the bytes are records, which are compressed already.

Shape = TypeVar("Shape")


class Header(msgspec.Struct, frozen=True, kw_only=True):
    release: str
    made_at: datetime
    key_fingerprint: str
    migrations: list[tuple[str, str]]


class Table(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    columns: list[str]
    last_id: int | None  # The highest ever given out, which a deleted row may have had.


def write_backup(file: IO[bytes], header: Header, tables: Iterable[tuple[Table, Iterable[Sequence[Any]]]]) -> int:
    """The number of rows. After an error the file has no end mark."""
    with gzip.GzipFile(filename="", fileobj=file, mode="wb", compresslevel=_COMPRESSION_LEVEL) as zipped:
        zipped.write(b"%s%d\n%s" % (_MAGIC, FORMAT, _as_line(msgspec.to_builtins(header))))
        count = 0
        for table, rows in tables:
            zipped.write(_as_line(msgspec.to_builtins(table)))
            for row in rows:
                zipped.write(_as_line(row))
                count += 1
        zipped.write(_as_line(_END))
    return count


class Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self._zipped = gzip.GzipFile(fileobj=file, mode="rb")
        self._check_format()
        self.header = self._as(Header, self._line())
        self._next = self._line()

    def tables(self) -> Iterator[tuple[Table, Iterator[list[Any]]]]:
        """Use up each table's rows before asking for the next."""
        while self._next != _END:
            yield self._as(Table, self._next), self._rows()
        self.verify()

    def verify(self) -> None:
        """Reads on to the checksum."""
        while self._read_line():
            pass

    def _rows(self) -> Iterator[list[Any]]:
        while isinstance(line := self._line(), list):
            yield line
        self._next = line

    def _check_format(self) -> None:
        try:
            first = self._zipped.readline(len(_MAGIC) + 8)
        except OSError as error:
            if repr(_MAGIC[:2]) in str(error):  # gzip quotes the two bytes that it found.
                raise BadInput("That looks like a backup that was unpacked. Pack it again with gzip.") from None
            first = b""
        except (EOFError, zlib.error):
            raise damaged() from None
        if not first.startswith(_MAGIC):
            raise BadInput("That is not a tailtuner backup. Give a file as tailtuner backup wrote it.")
        if not (number := first.removeprefix(_MAGIC).strip()).isdigit():
            raise damaged()
        if int(number) != FORMAT:
            self.verify()
            raise BadInput("The backup is in the format of a newer release. Upgrade tailtuner, and restore again.")

    def _as(self, shape: type[Shape], line: Any) -> Shape:
        try:
            return msgspec.convert(line, shape)
        except msgspec.ValidationError:
            raise damaged() from None

    def _line(self) -> Any:
        try:
            return json.loads(self._read_line())
        except ValueError:
            raise damaged() from None

    def _read_line(self) -> bytes:
        try:
            return self._zipped.readline()
        except (OSError, EOFError, zlib.error):
            raise damaged() from None


def damaged() -> BadInput:
    return BadInput("The backup is damaged or cut short, so nothing was changed. Copy it again, or use an earlier one.")


def _as_line(value: Any) -> bytes:
    return json.dumps(value, default=_as_text, separators=(",", ":")).encode() + b"\n"


def _as_text(value: Any) -> str:
    """As a field's `to_python` reads it. Django's own encoder would drop the microseconds."""
    return base64.b64encode(value).decode() if isinstance(value, bytes | memoryview) else str(value)
