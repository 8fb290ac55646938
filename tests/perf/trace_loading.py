"""How long a trace of a million rows takes to load and describe."""

import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from random import Random

from benchmarks.files.description import describe
from benchmarks.files.workload_files import read_workload_file

ROWS = 1_000_000
TARGET_S = 10.0

_START = datetime(2024, 1, 30, 18)


def _iso_row(row: int, at_ms: int, prompt: int, output: int) -> str:
    return f"{(_START + timedelta(milliseconds=at_ms)).isoformat(' ', 'microseconds')}0,{prompt},{output}\r\n"


def _spreadsheet_row(row: int, at_ms: int, prompt: int, output: int) -> str:
    moment = _START + timedelta(milliseconds=at_ms)
    return f"{moment:%d.%m.%Y %H:%M:%S},{at_ms % 1000:03};{f'{prompt:,}'.replace(',', '.')};{output}\r\n"


def _mooncake_row(row: int, at_ms: int, prompt: int, output: int) -> str:
    blocks = [0, *range(row * 8 + 1, row * 8 + 1 + (prompt - 1) // 512)]
    return f'{{"timestamp": {at_ms}, "input_length": {prompt}, "output_length": {output}, "hash_ids": {blocks}}}\n'


_FILES = (
    ("CSV with date-times", "TIMESTAMP,ContextTokens,GeneratedTokens\r\n", _iso_row),
    ("CSV from a German spreadsheet", "Time;Prompt tokens;Output tokens\r\n", _spreadsheet_row),
    ("JSON Lines with prefix blocks", "", _mooncake_row),
)


def measure() -> list[tuple[str, str, str, bool]]:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace"
        for what, header, format_row in _FILES:
            with path.open("w", newline="") as file:
                file.write(header)
                file.writelines(_lines(format_row))
            started_s = time.perf_counter()
            requests = describe(read_workload_file(path))["requests"]
            took_s = time.perf_counter() - started_s
            reached = took_s <= TARGET_S and requests == ROWS
            results.append((f"Load a million rows: {what}", f"{took_s:.1f} s", f"{TARGET_S:g} s", reached))
    return results


def _lines(format_row: Callable[[int, int, int, int], str]) -> Iterator[str]:
    rng, at_ms = Random(0), 0
    for row in range(ROWS):
        at_ms += rng.randrange(100)
        yield format_row(row, at_ms, rng.randint(1, 4096), rng.randint(1, 800))
