"""The values in a JSON file, each with its line: JSON Lines, one array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

from benchmarks.files.document import SLICE_ROWS, Document

Slice = tuple[Sequence[int], list[Any]]  # Lines, and their values.

_OPENING = re.compile(rb"\s*+(\{\s*+([\"'}]|$)|\[\s*+([{\"]|\]?\s*+$))")
_ASIDE = re.compile(rb"\s*(//|#|```|$)")
_BETWEEN = re.compile(r"(?:[\s,]+|(?://|#|```).*)*+")
_SAMPLED_LINES = 20
_UNREADABLE = (ValueError, RecursionError)
_decode = msgspec.json.Decoder().decode


def looks_like_json(document: Document) -> bool:
    opens = [bool(_OPENING.match(line)) for line in _first_lines(document)]
    return any(opens) and (opens[0] or 2 * sum(opens) >= len(opens))


def first_values(document: Document) -> list[Any]:
    """A sample that tells what the file holds. It counts no row as skipped."""
    scratch = Document(name=document.name, data=document.data)
    return [value for _, value in islice(_each(scratch), _SAMPLED_LINES)]


def value_slices(document: Document, *, long_lines: bool = False) -> Iterator[Slice]:
    if not long_lines and _is_one_a_line(document):
        document.check_lines()
    values, count = _each(document), 0
    while part := list(islice(values, SLICE_ROWS)):
        document.check_rows(count := count + len(part))
        yield [line for line, _ in part], [value for _, value in part]


def _each(document: Document) -> Iterator[tuple[int, Any]]:
    return _by_line(document) if _is_one_a_line(document) else _by_value(document)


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
