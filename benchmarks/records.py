"""Records are the truth: one flat row per request, from which every figure is computed."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.errors import BadInput
from benchmarks.record_layout import FIELDS, GAP_COUNT_BITS, MAX_GAP_COUNT, MAX_LABELS, NOT_KNOWN, UNFINISHED
from benchmarks.slo import GAP_METRICS

ROW_DTYPE = np.dtype([(name, "<" + code) for name, code in FIELDS])
_ROW_BYTES = np.dtype((np.void, ROW_DTYPE.itemsize))  # Rows copy whole as these, and otherwise field by field.
CHUNK_FORMAT = 2
_SLICE_ROWS = 8192  # A long run is worked through in slices, to save memory.
LABEL_COLUMNS = ("status", "error", "cohort")
_MUCH_USED = ("status", "e2e_s", "output_tokens", "burst_tokens", "choices")
_DEFAULTS_TO = {"sent_s": "due_s", "asked_prompt_tokens": "prompt_tokens", "asked_output_tokens": "output_tokens"}
_ABSENT = {"max_itl_s": np.nan, "stall_ended_s": np.nan, "reusable_tokens": NOT_KNOWN, "cached_tokens": NOT_KNOWN}
UNTIMED = -1  # In `burst_tokens`: an imported file gave no time for the first token.

# A reply arrived all at once if its tokens came faster than any engine makes them,
IMPOSSIBLE_TPOT_S = 0.0001
# or faster than nearly any does, and in a sliver of the time for which the first was awaited.
_UNLIKELY_TPOT_S = 0.0008
_SLIVER = 0.05

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Records:
    rows: NDArray[Any]
    labels: Sequence[str] = ("",)
    gap_table: NDArray[np.uint32] = field(default_factory=lambda: np.zeros(0, "<u4"))  # Selections share it whole.
    kept: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)  # What is dear to redo.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, column: str) -> NDArray[Any]:
        if column not in _MUCH_USED:
            return self.rows[column]
        if column not in self.kept:  # Reading a column in place drags every whole row through the CPU's cache.
            self.kept[column] = np.ascontiguousarray(self.rows[column])
        return self.kept[column]

    def where(self, selection: NDArray[np.intp] | slice) -> "Records":
        # For rows of many fields, `take` is far faster than indexing.
        rows = self.rows[selection] if isinstance(selection, slice) else self.rows.take(selection)
        return Records(rows, self.labels, self.gap_table)

    def from_row(self, first: int) -> "Records":
        """It shares the packed columns, which would otherwise be held twice."""
        rest = self.where(slice(first, None))
        rest.kept.update({column: self[column][first:] for column in _MUCH_USED})
        return rest

    @property
    def ok(self) -> Mask:
        return self["status"] == 0

    @property
    def unfinished(self) -> Mask:
        """Cut off by our own stop, which is no failure of the server's."""
        if UNFINISHED not in self.labels:
            return np.zeros(len(self), bool)
        return self["status"] == self.labels.index(UNFINISHED)

    @property
    def failed(self) -> Mask:
        return ~(self.ok | self.unfinished)

    @property
    def has_gaps(self) -> Mask:
        """Those whose gaps are pooled. One that was cut off gives the gaps that it had."""
        return (self["gap_bins"] > 0) & ~self.failed & ~self.unmeasured("tpot")

    @property
    def uncached_tokens(self) -> NDArray[Any]:
        """Of each prompt: all, unless the server said otherwise."""
        return self["prompt_tokens"] - np.maximum(self["cached_tokens"], 0)

    def unmeasured(self, metric: str) -> Mask:
        """The successes that had such a figure, which could not be seen."""
        if metric in GAP_METRICS:
            absent = self["gap_bins"] == 0 if metric == "itl" else np.isnan(self["max_itl_s"])
            return self.unmeasured("tpot") | (self.ok & absent & (self._tokens_each > 2))
        if metric not in ("ttft", "tpot"):
            return np.zeros(len(self), bool)
        unseen = self["burst_tokens"] == UNTIMED
        if metric == "tpot":
            # Of two tokens, the second may only end the reply, with no text or chunk of its own.
            unseen = (self._tokens_each > 2) & (unseen | (~np.isnan(self["ttft_s"]) & np.isnan(self._tpot_s())))
        return self.ok & unseen

    def latency_s(self, metric: str) -> Floats:
        """NaN where the request failed, or has no such figure."""
        tokens = self._tokens_each
        with np.errstate(divide="ignore", invalid="ignore"):
            if metric == "tpot":
                values = self._tpot_s()
            elif metric == "max_itl":
                values = np.where(self.unmeasured(metric), np.nan, self["max_itl_s"].astype(float))
            elif metric == "e2e_per_token":
                values = np.where(tokens > 0, self["e2e_s"] / tokens, np.nan)
            else:
                values = self[f"{metric}_s"]
        return np.where(self.ok, values, np.nan)

    def gaps(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The bins and counts of the rows' histograms, row after row. Each row has `gap_bins` of them."""
        entries = self.own_gap_table()
        return entries >> GAP_COUNT_BITS, entries & MAX_GAP_COUNT

    def gap_counts(self, included: Mask, blocks: int) -> tuple[Floats, Floats]:
        """The gaps of the included rows, by bin and by equal block of rows; and how many each row has."""
        by_bin, by_row = np.zeros(0), np.zeros(len(self))
        for first in range(0, len(self) if len(self.gap_table) else 0, _SLICE_ROWS):
            part = self.where(slice(first, first + _SLICE_ROWS))
            bins, counts = part.gaps()
            rows = np.repeat(np.arange(first, first + len(part)), part["gap_bins"])
            counts = counts * included[rows]
            by_row[first : first + len(part)] = np.bincount(rows - first, counts, len(part))
            more = np.bincount(bins * blocks + rows * blocks // len(self), counts, len(by_bin)).astype(float)
            more[: len(by_bin)] += by_bin
            by_bin = more
        return np.append(by_bin, np.zeros(-len(by_bin) % blocks)).reshape(-1, blocks), by_row

    def own_gap_table(self) -> NDArray[np.uint32]:
        sizes = self["gap_bins"].astype(np.intp)
        return self.gap_table[np.repeat(self["gaps_at"] - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())]

    @property
    def _tokens_each(self) -> NDArray[Any]:
        """Several choices are generated side by side, so a time per token is of one of them."""
        choices = self["choices"]
        return self["output_tokens"] / np.maximum(choices, 1) if choices.any() else self["output_tokens"]

    def _tpot_s(self) -> Floats:
        """Over the tokens that came after the first and its burst, if those are most of them."""
        if "tpot_s" not in self.kept:
            gaps, decode_s = self._tokens_each - 1 - self["burst_tokens"], self["e2e_s"] - self["ttft_s"]
            is_sliver, tpot_s = decode_s < _SLIVER * self["ttft_s"], decode_s  # In place, to save memory.
            tpot_s /= np.maximum(gaps, 1)
            at_once = (tpot_s < IMPOSSIBLE_TPOT_S) | (is_sliver & (tpot_s < _UNLIKELY_TPOT_S))
            tpot_s[(gaps <= self["burst_tokens"]) | at_once] = np.nan
            self.kept["tpot_s"] = tpot_s
        return self.kept["tpot_s"]

    @classmethod
    def empty(cls) -> "Records":
        return cls(np.zeros(0, ROW_DTYPE))

    @classmethod
    def from_columns(cls, *, labels: Sequence[str] = ("",), gaps: bytes = b"", **columns: Any) -> "Records":
        """Columns that are left out get the value that a punctual client and a truthful server would give.

        `gaps` holds the rows' histograms one after the other, and `gap_bins` their sizes.
        """
        rows = np.zeros(np.size(columns["due_s"]), ROW_DTYPE)
        for name, values in (_ABSENT | columns).items():
            rows[name] = values
        rows["gaps_at"] = np.cumsum(rows["gap_bins"]) - rows["gap_bins"]
        for name, like in _DEFAULTS_TO.items():
            if name not in columns:
                rows[name] = rows[like]
        if "ended_s" not in columns:
            rows["ended_s"] = rows["due_s"] + np.nan_to_num(rows["e2e_s"])
        return cls(rows, labels, np.frombuffer(gaps, "<u4"))

    @classmethod
    def join(cls, parts: Iterable["Records"], *, count: int | None = None) -> "Records":
        """Merges parts in the order due. With `count`, parts are read one by one, to save memory."""
        if count is None:
            parts = list(parts)
            count = sum(map(len, parts))
        rows, filled = np.empty(count, ROW_DTYPE), 0
        numbers, gaps = {"": 0}, bytearray()
        for part in parts:
            share = rows[filled : filled + len(part)]
            share.view(_ROW_BYTES)[:] = part.rows.view(_ROW_BYTES)
            share["gaps_at"] = len(gaps) // 4 + np.cumsum(part["gap_bins"]) - part["gap_bins"]
            gaps += part.own_gap_table().data
            renumbered = [numbers.setdefault(label, len(numbers)) for label in part.labels]
            if renumbered != list(range(len(renumbered))):
                for column in LABEL_COLUMNS:
                    share[column] = np.minimum(renumbered, MAX_LABELS - 1)[part[column]]
            filled += len(part)
        order = np.argsort(rows["due_s"][:filled], kind="stable")
        for columns in np.array_split(rows[:filled, None].view(np.uint8), 4, axis=1):  # So there is no second copy.
            strip = columns.view((np.void, columns.shape[1]))[:, 0]
            strip[:] = strip[order]
        return cls(rows[:filled], tuple(numbers), np.frombuffer(gaps, "<u4"))

    def encode(self) -> bytes:
        chunk = _Chunk(
            format=CHUNK_FORMAT,
            labels=list(self.labels),
            columns={name: self[name].tobytes() for name, _ in FIELDS if name != "gaps_at"},
            gaps=self.own_gap_table().tobytes(),
        )
        return zlib.compress(msgspec.msgpack.encode(chunk), 1)

    @classmethod
    def decode(cls, data: bytes) -> "Records":
        chunk = msgspec.msgpack.decode(zlib.decompress(data), type=_Chunk)
        if chunk.format > CHUNK_FORMAT:
            raise BadInput(f"These records are in format {chunk.format}, from a newer tailtuner. Upgrade to read them.")
        columns = {name: np.frombuffer(values, ROW_DTYPE[name]) for name, values in chunk.columns.items()}
        return cls.from_columns(labels=chunk.labels, gaps=chunk.gaps, **columns)


class _Chunk(msgspec.Struct):
    format: int
    labels: list[str]
    columns: dict[str, bytes]
    gaps: bytes = b""
