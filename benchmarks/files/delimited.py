"""Tables with a separator between their cells, as programs and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from operator import itemgetter
from typing import NamedTuple

from benchmarks.files.document import HEAD_LINES, SLICE_ROWS, Document
from benchmarks.files.names import UNIT_WORDS, meaning_of, roles_among
from benchmarks.files.options import MAX_COLUMNS, MAX_LINE_BYTES
from benchmarks.files.table import Column, Table, check_names

_SEPARATORS = ",;\t| "
_LONGEST_HEADER_BYTES = 2**16
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE)
_DECORATION = re.compile(r"#.*|```\w*|[-=:+|\s]*", re.DOTALL)
_UNITS = re.compile(rf"\b(units?|tokens?|count|utc|text|{'|'.join(UNIT_WORDS)})\b", re.IGNORECASE)

Row = tuple[int, list[str]]  # With its line.


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    known: int  # How many of the needed columns it names.


def find_header(document: Document, needed: Sequence[str]) -> Header:
    """The line near the top that names the most of the needed columns, or else the first that is not empty."""
    best = Header(1, ",", [], -1)
    for line, raw in enumerate(islice(document.lines(), HEAD_LINES), 1):
        if not (text := raw[:_LONGEST_HEADER_BYTES].decode(errors="ignore")).strip():
            continue
        for separator in sorted(_SEPARATORS, key=lambda separator: separator == " " or separator not in text):
            names = [name.strip() for name in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
            known = len(roles_among(names).intersection(needed))
            if separator == " " and (known < len(needed) or any(not meaning_of(name) for name in names if name)):
                continue  # Any sentence splits at its spaces.
            if known > best.known:
                best = Header(line, separator, names, known)
        if best.known == len(needed):
            break
    return best


def read_delimited(document: Document, needed: Sequence[str], *, ignored: Sequence[str] = ()) -> Table:
    document.check_lines()
    header = find_header(document, needed)
    check_names(document, header.names, needed, line=header.line)
    if len(header.names) > MAX_COLUMNS:
        raise document.problem(f"it has over {MAX_COLUMNS:,} columns. Keep those that you need.", line=header.line)
    table = Table(document=document, names=header.names, separator=header.separator)
    columns = {
        index: Column(name, meaning)
        for index, name in enumerate(header.names)
        if (meaning := meaning_of(name)) and meaning.role not in ignored
    }
    rows = _rows(document, header)
    while part := list(islice(rows, SLICE_ROWS)):
        if not table.lines and _names_units(" ".join(part[0][1])):
            _take_units(document, part.pop(0), columns)
        while part and _is_total(part[-1][1], columns):
            document.notes.append(f"Line {part.pop()[0]} sums up the others, and was left out.")
        if not part:
            continue
        table.lines.extend([line for line, _ in part])
        document.check_rows(len(table))
        cell_rows = [cells for _, cells in part]
        for index, column in columns.items():
            column.extend(list(map(itemgetter(index), cell_rows)))
    table.assign(list(columns.values()), needed)
    return table


def each_row(document: Document, header: Header) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows as JSON would give them, for cells that hold more than a figure."""
    if len(header.names) == 1:  # Nothing in a lone column needs quotes.
        header = header._replace(separator="\0")
    for (line, cells), after in pairwise(chain(_rows(document, header), [(0, header.names)])):
        if not after[0] and len(cells) > 1 and _is_total(cells, {}):
            document.notes.append(f"Line {line} sums up the others, and was left out.")
        else:
            yield line, {name: cell for name, cell in zip(header.names, cells, strict=False) if name and cell}


def _rows(document: Document, header: Header) -> Iterator[Row]:
    """The rows below the header that hold something, each with a cell for every name."""
    csv.field_size_limit(MAX_LINE_BYTES)  # A log may hold whole prompts in a column that we ignore.
    text = io.TextIOWrapper(io.BytesIO(document.data), encoding="utf-8", newline="\n")
    reader = csv.reader(islice(text, header.line, None), delimiter=header.separator, skipinitialspace=True, strict=True)
    width, next_line = len(header.names), header.line + 1
    named = max((index for index, name in enumerate(header.names) if name), default=0) + 1
    try:
        for cells in reader:
            line, next_line = next_line, header.line + reader.line_num + 1
            if len(cells) != width or not cells[0][:1].isdigit():
                if _is_decoration(cells, width) or [cell.strip() for cell in cells] == header.names:
                    continue
                if len(cells) > width and "".join(cells[named:]).strip():
                    detail = "a number or text that holds the separator needs quotes"
                    document.skip("the row has more cells than the header", line=line, detail=detail)
                    continue
                cells += [""] * (width - len(cells))
            yield line, cells
    except csv.Error:
        raise document.problem(
            'a quote (") in this row is not closed at the end of its cell. Close it, or write it twice.', line=next_line
        ) from None


def _is_decoration(cells: list[str], width: int) -> bool:
    text = "".join(cells).strip()
    return bool(_DECORATION.fullmatch(text)) and not (len(cells) == width and text.startswith("#"))


def _names_units(text: str) -> bool:
    return not any(map(str.isdigit, text)) and bool(_UNITS.search(text))


def _take_units(document: Document, row: Row, columns: dict[int, Column]) -> None:
    line, cells = row
    for index, column in columns.items():
        unit = UNIT_WORDS.get(cells[index].strip(" ()[]").lower(), "")
        column.meaning = column.meaning._replace(unit=column.meaning.unit or unit)
    document.notes.append(f"Line {line} was read as the columns' units.")


def _is_total(cells: list[str], columns: dict[int, Column]) -> bool:
    index, label = next((index, cell.strip()) for index, cell in enumerate(cells) if cell.strip())
    return bool(_TOTAL.fullmatch(label)) and not (index in columns and columns[index].meaning.role == "cohort")
