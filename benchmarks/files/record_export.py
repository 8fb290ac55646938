"""A run's records as CSV or JSON Lines, which can be imported again or replayed as a trace."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.engines.knobs import Knobs, Value
from benchmarks.files.document import SLICE_ROWS
from benchmarks.files.labels import guarded
from benchmarks.files.window_columns import RunWindow
from benchmarks.records import Mask, Records


def export_records(
    records: Records,
    *,
    knobs: Knobs,
    format: Literal["csv", "jsonl"],
    source: str = "measured",
    window: RunWindow | None = None,
) -> Iterator[bytes]:
    constants: Knobs = {"source": source, **knobs, **(window.columns() if window else {})}
    labels = list(records.labels)
    names = [*_columns(Records.empty(), labels), *constants]
    if format == "csv":
        labels = [guarded(label) for label in labels]
        constants = {name: _csv_value(value) for name, value in constants.items()}
        yield _csv_lines([[guarded(name) for name in names]])
    for first in range(0, len(records), SLICE_ROWS):
        part = records.where(slice(first, first + SLICE_ROWS))
        columns = _columns(part, labels)
        if format == "csv":
            columns["estimated"] = ["true" if estimated else "false" for estimated in columns["estimated"]]
        rows = zip(*columns.values(), *([value] * len(part) for value in constants.values()), strict=True)
        if format == "csv":
            yield _csv_lines(rows)
        else:
            yield msgspec.json.Encoder().encode_lines([dict(zip(names, row, strict=True)) for row in rows])


def _columns(part: Records, labels: Sequence[str]) -> dict[str, list[Any]]:
    def seconds(name: str) -> list[Any]:
        return _present(part[name], np.isfinite(part[name]))

    def known_count(name: str) -> list[Any]:
        return _present(part[name], part[name] > 0)

    def texts(name: str, empty: str | None = None) -> list[Any]:
        return [labels[number] or empty for number in part[name].tolist()]

    return {
        "start_s": seconds("due_s"),
        "ttft_s": seconds("ttft_s"),
        "e2e_s": seconds("e2e_s"),
        "prompt_tokens": known_count("prompt_tokens"),
        "output_tokens": part["output_tokens"].tolist(),
        "status": texts("status", "ok"),
        "error": texts("error"),
        "sent_s": seconds("sent_s"),
        "cohort": texts("cohort"),
        "ended_s": seconds("ended_s"),
        "asked_prompt_tokens": known_count("asked_prompt_tokens"),
        "asked_output_tokens": known_count("asked_output_tokens"),
        "estimated": part["estimated"].tolist(),
    }


def _present(values: NDArray[Any], present: Mask) -> list[Any]:
    cells = values.astype(object)
    cells[~present] = None
    return cells.tolist()


def _csv_value(value: Value) -> Value:
    if isinstance(value, bool):
        return "true" if value else "false"
    return guarded(value) if isinstance(value, str) else value


def _csv_lines(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()
