"""A gateway's records in the database, and the figures of a stretch of them."""

import math
import zlib
from collections.abc import Sequence
from contextlib import closing

import msgspec

from benchmarks.errors import BadInput
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import Report, summarise
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load
from console.gateways.models import BATCH_FORMAT, Batch, Gateway
from gateway.records import Record, as_records

MOST_RECORDS = 200_000  # That are read at once.

_decode = msgspec.msgpack.Decoder(list[Record]).decode


def store_batch(gateway: Gateway, records: list[Record]) -> None:
    ended_s = max(each.start_s + each.e2e_s for each in records)
    data = zlib.compress(msgspec.msgpack.encode(records), 1)
    Batch.objects.create(gateway=gateway, ended_s=ended_s, count=len(records), data=data)


def unpack(batch: Batch) -> list[Record]:
    if batch.format > BATCH_FORMAT:
        raise BadInput(f"These records are in format {batch.format}, from a newer tailtuner. Upgrade to read them.")
    return _decode(zlib.decompress(batch.data))


def traffic_of(gateway: Gateway, from_s: float, to_s: float = math.inf, *, most: int = MOST_RECORDS) -> list[Record]:
    """The requests that arrived then and have ended, in order. If there are too many, it is the latest."""
    batches, found = gateway.batches.filter(ended_s__gte=from_s), list[Record]()
    if to_s < math.inf:
        batches = batches.filter(ended_s__lt=to_s + 3600)
    with closing(each for each in batches.order_by("-ended_s").iterator(200)) as latest_first:
        for batch in latest_first:
            if len(found) >= most:  # Of those that arrived before this, only the slow ones have been read.
                from_s = batch.ended_s
                break
            found += [each for each in unpack(batch) if from_s <= each.start_s < to_s]
    return sorted((each for each in found if each.start_s >= from_s), key=lambda each: each.start_s)


def conditions_of(records: Sequence[Record]) -> Conditions:
    return Conditions(source="simulated" if any(each.simulated for each in records) else "measured", real_text=True)


def report_on(records: Sequence[Record], slo: Slo) -> Report | None:
    if not records or not len(judged := as_records(records, start_s=min(each.start_s for each in records))):
        return None
    return summarise(judged, load=Load(requests=len(judged)), slo=slo, conditions=conditions_of(records))
