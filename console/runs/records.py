"""A run's records in the database."""

from contextlib import closing

from django.db.models import Max, Sum

from benchmarks.errors import BadInput
from benchmarks.records import Records
from console.runs.models import RecordChunk, Run

_RECORDS_PER_CHUNK = 50_000


def chunks_of(run: Run, records: Records) -> list[RecordChunk]:
    """Not yet saved, so that a long run can be packed before its transaction begins."""
    starts = range(0, len(records), _RECORDS_PER_CHUNK)
    parts = (records.where(slice(first, first + _RECORDS_PER_CHUNK)) for first in starts)
    return [RecordChunk(run=run, count=len(part), data=part.encode()) for part in parts]


def store_records(run: Run, records: Records) -> None:
    for chunk in chunks_of(run, records):
        chunk.save()


def load_records(run: Run) -> Records:
    so_far = run.chunks.aggregate(count=Sum("count"), last=Max("pk"))  # A live run goes on adding chunks.
    chunks = run.chunks.filter(pk__lte=so_far["last"] or 0).order_by("pk").values_list("data", flat=True)
    with closing(data for data in chunks.iterator(50)) as stored:  # Or a damaged chunk would leave the cursor open.
        records = Records.join((Records.decode(bytes(data)) for data in stored), count=so_far["count"] or 0)
    # Asked after the reading, during which they may have begun to go.
    if expired_at := run.row().values_list("records_expired_at", flat=True).first():
        raise BadInput(
            f"The records of {run} expired on {expired_at:%Y-%m-%d}; its report and charts are kept. "
            "Measure it again, or import an earlier export. TAILTUNER_KEEP_RECORDS_DAYS says how long records stay."
        )
    return records
