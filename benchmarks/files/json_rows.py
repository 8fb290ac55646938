"""The rows of a JSON file, as values or as a table: JSON Lines, one array, or indented objects one after another."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import Any

import msgspec

from benchmarks.files.document import SLICE_ROWS, Document
from benchmarks.files.names import Meaning, meaning_of
from benchmarks.files.options import MAX_COLUMNS
from benchmarks.files.table import Column, Table, check_names

_OPENING = re.compile(rb"\s*+(\{\s*+([\"'}]|$)|\[\s*+([{\"]|\]?\s*+$))")
_ASIDE = re.compile(rb"\s*(//|#|```|$)")
_BETWEEN = re.compile(r"(?:[\s,]+|(?://|#|```).*)*+")
_SAMPLED_LINES = 20
_UNREADABLE = (ValueError, RecursionError)
_decode = msgspec.json.Decoder().decode
_ENCODER = msgspec.json.Encoder()

Values = Iterable[tuple[int, Any]]  # Each with its line.
Slice = list[tuple[int, Any]]


def looks_like_json(document: Document) -> bool:
    opens = [bool(_OPENING.match(line)) for line in _first_lines(document)]
    return any(opens) and (opens[0] or 2 * sum(opens) >= len(opens))


def read_json_table(
    document: Document, needed: Sequence[str], *, ignored: Sequence[str] = (), values: Values | None = None
) -> Table:
    table = Table(document=document, names=[], separator="")
    columns: dict[Meaning, Column] = {}
    sizes: list[int] = []
    rest, count = iter(each_value(document) if values is None else values), 0
    while part := list(islice(rest, SLICE_ROWS)):
        document.check_rows(count := count + len(part))
        lines, rows = _objects(document, part)
        if not rows:
            continue
        keys = dict.fromkeys(chain.from_iterable(rows))
        table.names = list(dict.fromkeys([*table.names, *keys]))
        if len(table.names) > MAX_COLUMNS:
            raise document.problem(f"it has over {MAX_COLUMNS:,} different keys. Keep those that you need.")
        if not table.lines:
            check_names(document, table.names, needed, line=lines[0])
        spellings: dict[Meaning, list[str]] = {meaning: [] for meaning in columns}
        for key in keys:
            if (meaning := meaning_of(key)) and meaning.role not in ignored:
                spellings.setdefault(meaning, []).append(key)
        for meaning, names in spellings.items():
            if meaning not in columns:
                columns[meaning] = Column(names[0], meaning, ["\n" * (size - 1) for size in sizes])
            columns[meaning].extend(_cells(rows, names))
        table.lines.extend(lines)
        sizes.append(len(rows))
    table.assign(list(columns.values()), needed)
    return table


def flattened(row: dict[str, Any]) -> dict[str, Any]:
    """A log of OpenAI replies keeps its token counts one level down."""
    return row["usage"] | row if isinstance(row.get("usage"), dict) else row


def each_value(document: Document, *, long_lines: bool = False) -> Values:
    if (is_by_line := _is_one_a_line(document)) and not long_lines:
        document.check_lines()
    return _by_line(document) if is_by_line else _by_value(document)


def _first_lines(document: Document) -> list[bytes]:
    lines = (line for line in islice(document.lines(), SLICE_ROWS) if not _ASIDE.match(line))
    return list(islice(lines, _SAMPLED_LINES))


def _is_one_a_line(document: Document) -> bool:
    first, *rest = [line.strip() for line in _first_lines(document)[:2]] or [b""]
    if first.startswith(b"["):
        return bool(rest) and first.endswith(b"]")
    return not first.endswith((b"{", b"[")) and not (rest and first.endswith(b",") and rest[0].startswith(b'"'))


def _by_line(document: Document) -> Iterator[tuple[int, Any]]:
    for line, text in enumerate(document.lines(), 1):
        try:
            value = _decode(text)
        except _UNREADABLE:
            if _ASIDE.match(text):
                continue
            try:
                value = _decode_leniently(text)
            except _UNREADABLE:
                document.skip("the line is not valid JSON", line=line)
                continue
        yield line, value


def _decode_leniently(text: bytes) -> Any:
    """Takes NaN, as Python writes it, and a comma before or after the last brace."""
    text = text.rstrip().removesuffix(b",")
    if text.endswith(b"}"):
        text = text[:-1].rstrip().removesuffix(b",") + b"}"
    return json.loads(text, strict=False)


def _by_value(document: Document) -> Iterator[tuple[int, Any]]:
    text, decoder = document.data.decode(), json.JSONDecoder(strict=False)
    at, counted_to, line, in_array = 0, 0, 1, False
    while (at := _past_filler(text, at)) < len(text):
        if text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        line, counted_to = line + text.count("\n", counted_to, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            message = f"the JSON breaks at character {error.colno} ({error.msg}). Correct it, or export it again."
            raise document.problem(message, line=error.lineno) from None
        except _UNREADABLE:
            raise document.problem("the JSON is too deep, or has a huge number. Correct it.", line=line) from None
        yield line, value
    if in_array:
        raise document.problem("the JSON array never ends, so the file is cut short. Export it again.", line=line)


def _past_filler(text: str, at: int) -> int:
    match = _BETWEEN.match(text, at)
    return match.end() if match else at


def _objects(document: Document, part: Slice) -> tuple[list[int], list[dict[str, Any]]]:
    lines, rows = [], []
    for line, value in part:
        if isinstance(value, dict):
            lines.append(line)
            rows.append(flattened(value) if "usage" in value else value)
        else:
            document.skip("the line is not a JSON object", line=line)
    return lines, rows


def _cells(rows: list[dict[str, Any]], names: list[str]) -> list[str]:
    values: list[Any] = list(map(dict.get, rows, repeat(names[0]))) if names else [None] * len(rows)
    for name in names[1:]:
        values = [row.get(name, value) for row, value in zip(rows, values, strict=True)]
    try:
        if set(map(type, values)) <= {int, float, bool, list}:
            return _ENCODER.encode_lines(values).decode().split("\n")[:-1]
        return [v if type(v) is str else "" if v is None else _ENCODER.encode(v).decode() for v in values]
    except (ValueError, RecursionError):  # Half a surrogate pair, inside a list or an object.
        return ["" if value is None else str(value) for value in values]
