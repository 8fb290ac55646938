"""A file's bytes as UTF-8 with Unix line ends, however it was packed and encoded, and what reading it turned up."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from benchmarks.errors import BadInput
from benchmarks.files.options import MAX_FILE_BYTES, MAX_LINE_BYTES, MAX_ROWS

HEAD_LINES = 100  # How far down a header may be.
SLICE_ROWS = 10_000  # Rows held as Python objects at a time.

_PARQUET_ROWS = 64
_SHOWN_CHARS = 60
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252")
_BEGINS_AS_UTF_8 = re.compile(rb"[\0-\x7f]*+(?:[\xc2-\xdf]|[\xe0-\xf4][\x80-\xbf])[\x80-\xbf]")
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
    b"\xfd7zXZ": "packed with xz",
    b"BZh91AY": "packed with bzip2",
    b"\x1f\x8b": "packed twice",
}


@dataclass(slots=True, kw_only=True)
class _Skip:
    count: int
    first_line: int
    detail: str
    damaged: bool


@dataclass(slots=True, kw_only=True)
class Document:
    name: str
    data: bytes = b""
    notes: list[str] = field(default_factory=list)
    _skips: dict[str, _Skip] = field(default_factory=dict)

    @property
    def suffix(self) -> str:
        return PurePath(self.name.lower().removesuffix(".gz")).suffix

    def lines(self) -> Iterator[bytes]:
        return iter(io.BytesIO(self.data))

    def problem(self, message: str, *, line: int | None = None, column: str = "", field: str | None = None) -> BadInput:
        place = [self.name, *([f"line {line}"] if line else []), *([f"column {shown(column)}"] if column else [])]
        return BadInput(f"{', '.join(place)}: {message}", field=field)

    def skip(self, reason: str, *, line: int, count: int = 1, detail: str = "", damaged: bool = True) -> None:
        """`damaged` is False for rows that a sound file has too, such as failed requests."""
        self._skips.setdefault(reason, _Skip(count=0, first_line=line, detail=detail, damaged=damaged)).count += count

    def skipped(self) -> list[dict[str, Any]]:
        skips = sorted(self._skips.items(), key=lambda item: item[1].first_line)
        return [{"reason": reason, "count": skip.count, "first_line": skip.first_line} for reason, skip in skips]

    def check_enough_kept(self, kept: int) -> None:
        """What is left of a mostly unreadable file would misrepresent it."""
        damaged = sum(skip.count for skip in self._skips.values() if skip.damaged)
        total = kept + sum(skip.count for skip in self._skips.values())
        if kept and 2 * damaged <= total:
            return
        if not self._skips:
            raise self.problem("it holds no requests. Check that the export finished.")
        reason, skip = max(self._skips.items(), key=lambda item: item[1].count)
        raise self.problem(
            f"{reason}{skip.detail and f' ({skip.detail})'}. Only {kept:,} of {total:,} rows can be used. "
            "Correct the rows like this one, or export the file again.",
            line=skip.first_line,
        )

    def check_lines(self) -> None:
        self.check_rows(self.data.count(b"\n") - HEAD_LINES)
        start = 0
        while len(self.data) - start > MAX_LINE_BYTES:
            end = self.data.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
            if end < 0:
                raise self.problem(
                    f"the line is longer than {MAX_LINE_BYTES >> 20} MiB. Put one request on each line.",
                    line=self.line_at(start),
                )
            start = end + 1

    def check_rows(self, count: int) -> None:
        if count > MAX_ROWS:
            raise self.problem(f"it has more than {MAX_ROWS:,} rows. Keep only the period that you need.")

    def line_at(self, offset: int) -> int:
        return self.data.count(b"\n", 0, offset) + 1


def shown(text: str) -> str:
    """A user's text inside a message: quoted, short and without control characters."""
    return repr(text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "…")


def read_text(source: Path | BinaryIO, name: str = "") -> str:
    return open_document(source, name).data.decode()


def open_document(source: Path | BinaryIO, name: str = "") -> Document:
    document = Document(name=name or (str(source) if isinstance(source, Path) else "The file"))
    # Files joined with `cat` have a byte order mark each.
    data = _decoded(document, _unpacked(document, source)).replace("\ufeff", "").encode()
    document.data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data
    if (offset := document.data.find(b"\0")) >= 0:
        raise document.problem(
            "it holds a NUL byte, so it is not text. Save it as CSV or JSON Lines.", line=document.line_at(offset)
        )
    if not document.data or document.data.isspace():
        raise document.problem("it is empty. Check that the export finished.")
    return document


def _unpacked(document: Document, source: Path | BinaryIO) -> bytes:
    try:
        if isinstance(source, Path):
            _check_size(document, source.stat().st_size)
            with source.open("rb") as stream:
                data = _read(document, stream)
        else:
            data = _read(document, source)
    except OSError as error:
        raise document.problem(f"it cannot be read ({error.strerror or error}). Check the path.") from None
    if data.startswith(b"\x1f\x8b"):
        try:
            data = _read(document, gzip.GzipFile(fileobj=io.BytesIO(data)))
        except (OSError, EOFError, zlib.error):
            raise document.problem("its gzip data is damaged or cut short. Download or pack it again.") from None
    if data.startswith(b"PAR1"):
        return _parquet_as_json_lines(document, data)
    if other := next((kind for magic, kind in _OTHER_FORMATS.items() if data.startswith(magic)), None):
        raise document.problem(f"it is {other}. Save it as CSV or JSON Lines, plain or with gzip.")
    return data


def _parquet_as_json_lines(document: Document, data: bytes) -> bytes:
    """Nulls are left out, and with them the keys that Parquet adds to make all structs alike."""
    from arro3.core import DataType
    from arro3.io import read_parquet, write_ndjson

    damaged = document.problem("its Parquet data is damaged, or has a column that JSON cannot hold. Export it again.")
    if not data.endswith(b"PAR1"):
        raise damaged
    lines = io.BytesIO()
    try:
        for batch in read_parquet(io.BytesIO(data), batch_size=_PARQUET_ROWS):
            for index, column in enumerate(batch.columns):
                # Some write text as bytes, which JSON would get in hexadecimal. Other bytes cast to null.
                text = column.cast(DataType.string()) if DataType.is_binary(column.type) else column
                if text is not column and text.null_count == column.null_count:
                    batch = batch.set_column(index, batch.column_names[index], text)
            write_ndjson(batch, lines, explicit_nulls=False)
            _check_size(document, lines.tell())
    except (BadInput, KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # A panic in its Rust code is no Exception.
        raise damaged from None
    return lines.getvalue()


def _decoded(document: Document, data: bytes) -> str:
    """Every file of a user's becomes text here."""
    import chardet  # A command that reads no file is spared its import.

    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MAX_FILE_BYTES, compat_names=False)
    if not (encoding := found["encoding"]):
        raise document.problem("it holds binary data, so it is not text. Save it again as UTF-8.")
    try:
        if encoding == "cp1252" and _BEGINS_AS_UTF_8.match(data):
            data.decode()  # Refuses it at the damaged byte, where Windows-1252 would garble every accent.
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(error.encoding, "replace").count("\n") + 1
        message = "the text is damaged here, or in an encoding that is not read. Save it again as UTF-8."
        raise document.problem(message, line=line) from None
    if encoding == "cp1252" and not text.isascii():
        document.notes.append("The file is not UTF-8, so it was read as Windows-1252.")
    return text


def _read(document: Document, stream: BinaryIO | gzip.GzipFile) -> bytes:
    data = stream.read(MAX_FILE_BYTES + 1)
    _check_size(document, len(data))
    return data


def _check_size(document: Document, size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise document.problem(
            f"it holds more than {MAX_FILE_BYTES >> 20} MiB. Keep only the period and the columns that you need."
        )
