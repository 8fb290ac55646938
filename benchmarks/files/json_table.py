"""JSON objects as the rows of a table."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import msgspec

from benchmarks.files.document import Document
from benchmarks.files.json_values import Slice, value_slices
from benchmarks.files.limits import MAX_COLUMNS
from benchmarks.files.names import Meaning, meaning_of
from benchmarks.files.table import Column, Table, check_names

_ENCODER = msgspec.json.Encoder()


def read_json_table(document: Document, needed: Sequence[str], *, ignored: Sequence[str] = ()) -> Table:
    table = Table(document=document, names=[], separator="")
    columns: dict[Meaning, Column] = {}
    sizes: list[int] = []
    for part in value_slices(document):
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


def _objects(document: Document, part: Slice) -> tuple[list[int], list[dict[str, Any]]]:
    lines, rows = [], []
    for line, value in zip(*part, strict=True):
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
