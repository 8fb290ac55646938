"""A record for each real request, and the messages that carry records to the console and settings back, each second."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from benchmarks.record_layout import NOT_KNOWN
from benchmarks.records import Records

CANCELLED = "cancelled"  # The caller left while its request was still within the SLO...
GAVE_UP = "gave_up"  # ...or once it was late.
DOWN, FAILING, SERVING = "down", "failing", "serving"  # What is known of a replica.
HIT, MISS, UNEMBEDDED, SKIP = "hit", "miss", "miss; embeddings=failed", "skip"  # What the response cache did.
_LONGEST_LABEL = 100

_Label = Annotated[str, msgspec.Meta(max_length=1000)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Seconds = Annotated[float, msgspec.Meta(ge=-1, le=10**10)]

FORMAT = 1
SYNC_PATH = "/gateways/sync/"

_Name = Annotated[str, msgspec.Meta(max_length=300)]
_Total = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Record(msgspec.Struct, kw_only=True, gc=False):
    """It holds no text of the prompt or the reply."""

    start_s: _Seconds  # Since 1970.
    queue_s: _Seconds | None = None  # Until the attempt that answered was sent.
    ttft_s: _Seconds | None = None  # A reply that is not streamed has none.
    e2e_s: _Seconds
    prompt_tokens: _Count
    output_tokens: _Count = 0
    burst_tokens: _Count = 0  # Later tokens that arrived together with the first.
    max_itl_s: _Seconds | None = None
    stall_ended_s: _Seconds | None = None  # When that gap ended.
    itl_histogram: Annotated[bytes, msgspec.Meta(max_length=2**13)] = b""  # From `pack_gaps`.
    cached_tokens: _Count | None = None
    choices: Annotated[int, msgspec.Meta(ge=1, le=255)] = 1
    context_tokens: int = 0
    max_tokens: _Count = 0
    estimated: bool = True  # No usage came, so the prompt is counted by its bytes and the reply by its chunks.
    status: _Label = "ok"
    cohort: _Label = ""
    template: _Label = ""
    model: _Label = ""
    version: _Label = ""
    operation: _Label = ""
    set: _Label = ""
    upstream: _Label = ""
    attempts: _Count = 1
    degraded: _Label = ""
    simulated: bool = False  # The emulator answered.
    cache: _Label = ""  # What the response cache did, if there is one.
    outside_slo: bool = False  # It asked for no generated reply, of replicas that do generate them.

    def __post_init__(self) -> None:
        if len(self.itl_histogram) % 4:
            raise ValueError("itl_histogram is not a whole number of entries")

    @property
    def is_judged(self) -> bool:
        """A caller's own mistake or change of mind is neither good nor bad service, and no replica served a hit."""
        is_mistaken = self.status.startswith(("http_4", "http_501")) and self.status != "http_429"
        return not (is_mistaken or self.status == CANCELLED or self.cache == HIT or self.outside_slo)


def label(text: bytes) -> str:
    return "".join(filter(str.isprintable, text[:_LONGEST_LABEL].decode(errors="replace"))) if text else ""


def as_records(records: Sequence[Record], *, start_s: float) -> Records:
    """Those that the SLO judges, as the records of a run that began at `start_s`."""
    rows = sorted((each for each in records if each.is_judged), key=lambda each: each.start_s)
    labels = {"": 0}
    statuses = [0 if each.status == "ok" else labels.setdefault(each.status, len(labels)) for each in rows]
    cohorts = [labels.setdefault(each.cohort, len(labels)) for each in rows]
    return Records.from_columns(
        labels=tuple(labels),
        due_s=[each.start_s - start_s for each in rows],
        ended_s=[each.start_s - start_s + each.e2e_s for each in rows],
        ttft_s=[math.nan if each.ttft_s is None else each.ttft_s for each in rows],
        e2e_s=[each.e2e_s if each.status == "ok" else math.nan for each in rows],
        prompt_tokens=[each.prompt_tokens for each in rows],
        output_tokens=[each.output_tokens for each in rows],
        burst_tokens=[each.burst_tokens for each in rows],
        max_itl_s=[math.nan if each.max_itl_s is None else each.max_itl_s for each in rows],
        stall_ended_s=[math.nan if each.stall_ended_s is None else each.stall_ended_s for each in rows],
        gaps=b"".join([each.itl_histogram for each in rows]),
        gap_bins=[len(each.itl_histogram) // 4 for each in rows],
        cached_tokens=[NOT_KNOWN if each.cached_tokens is None else each.cached_tokens for each in rows],
        choices=[each.choices for each in rows],
        asked_output_tokens=[each.output_tokens if each.status == "ok" else each.max_tokens for each in rows],
        status=statuses,
        cohort=cohorts,
        estimated=[each.estimated and each.status == "ok" for each in rows],
    )


class InstanceReport(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    instance: _Name  # New with each process.
    host: _Name = ""
    revision: _Name = ""  # Of the settings in force.
    refusal: str = ""  # Why it did not take the latest.
    busy: dict[str, _Total] = {}  # Attempts at each upstream, counted after those settings were applied.
    states: dict[str, _Name] = {}  # Of each upstream of which something is known.
    limits: dict[str, _Total] = {}
    overdue: dict[str, _Total] = {}  # Requests of each set that are late, and have not ended.
    dropped: _Total = 0
    is_leaving: bool = False
    clock_s: float = 0.0  # Its own, from which the console tells how far off its records' times are.
    batch: _Total = 0  # A batch may come twice.
    records: list[Record] = []


class SyncReply(msgspec.Struct, kw_only=True):
    revision: str
    settings: dict[str, Any] | None = None  # None if the gateway has them already.
