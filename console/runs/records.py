"""A run's records in the database."""

from django.db.models import Max, Sum

from benchmarks.records import Records
from console.runs.models import RecordChunk, Run


def store_records(run: Run, records: Records) -> None:
    if len(records):
        RecordChunk.objects.create(run=run, count=len(records), data=records.encode())


def load_records(run: Run) -> Records:
    so_far = run.chunks.aggregate(count=Sum("count"), last=Max("pk"))  # A live run goes on adding chunks.
    chunks = run.chunks.filter(pk__lte=so_far["last"] or 0).order_by("pk").values_list("data", flat=True)
    return Records.join((Records.decode(bytes(data)) for data in chunks.iterator(50)), count=so_far["count"] or 0)
