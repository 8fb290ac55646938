"""Mooncake's `hash_ids`: which blocks of a prompt other prompts have too."""

from array import array

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.files.document import shown
from benchmarks.files.table import Column, Table
from benchmarks.records import Floats
from benchmarks.workloads.data import PREFIX_BLOCK_TOKENS

_decode = msgspec.json.Decoder(list[int], strict=False).decode


def read_blocks(table: Table, rows: NDArray[np.intp], prompt_tokens: Floats) -> tuple[bytes, bytes]:
    """A trace's `block_ids` and `block_ends` for these rows, in this order."""
    if not (column := table.columns.get("blocks")):
        return b"", b""
    ids, sizes = _read_lists(table, column)
    if not sizes[rows].any():
        return b"", b""
    overfull = sizes[rows] > prompt_tokens[rows] // PREFIX_BLOCK_TOKENS + 1
    if 2 * overfull.sum() > len(rows):
        table.document.notes.append(
            f"Column {shown(column.name)} was left out: its blocks are shorter than {PREFIX_BLOCK_TOKENS} tokens. "
            "The prompts will share no prefix."
        )
        return b"", b""
    ends = np.cumsum(sizes[rows])
    if not np.array_equal(rows, np.arange(len(table))):
        ids = ids[np.repeat(np.cumsum(sizes)[rows] - ends, sizes[rows]) + np.arange(ends[-1])]
    return ids.astype("<i8", copy=False).tobytes(), ends.astype("<i8").tobytes()


def _read_lists(table: Table, column: Column) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    ids, sizes = array("q"), array("q")
    for row, cell in enumerate(column):
        try:
            blocks = _decode(cell) if cell else []
            try:
                ids.fromlist(blocks)
            except OverflowError:  # Real hashes are unsigned, or longer; only their equality matters.
                ids.fromlist([(block + 2**63) % 2**64 - 2**63 for block in blocks])
        except ValueError:
            raise table.problem(column, row, "is not a list of block numbers. Write it like [0, 1, 2].") from None
        sizes.append(len(blocks))
    return np.asarray(ids), np.asarray(sizes)
