"""Naming the process that runs a job, telling when it has gone, and which workers there are."""

import contextlib
import hashlib
import os
import socket
from datetime import timedelta
from pathlib import Path

import psutil
from django.conf import settings
from django.db import models
from django.db.models.functions import Now

from benchmarks.errors import BadInput
from console.jobs.models import Job, Worker
from console.jobs.queues import HOUSEKEEPING_QUEUE

_FORGOTTEN_AFTER = timedelta(days=1)


def this_worker() -> str:
    return f"{socket.gethostname()} {os.getpid()} {_process_table()}".strip()


def own_queue(worker: str) -> str:
    """For work that must reach this worker and no other."""
    return "worker." + hashlib.sha256(worker.encode()).hexdigest()[:16]


def silent_since() -> models.Expression:
    """By the database's clock, so that the machines' clocks need not agree."""
    return Now() - timedelta(seconds=settings.LEASE_S)


def has_vanished(job: Job) -> bool:
    """A worker on this machine can be checked at once; any other, by its heartbeat."""
    return _has_died(job.worker) or job.row().filter(heartbeat_at__lt=silent_since()).exists()


def note_alive(*, queues: list[str], free_slots: int) -> None:
    facts = {"host": socket.gethostname(), "queues": queues, "free_slots": free_slots, "seen_at": Now()}
    if not Worker.objects.filter(name=this_worker()).update(**facts):
        Worker.objects.filter(seen_at__lt=Now() - _FORGOTTEN_AFTER).delete()
        Worker.objects.create(name=this_worker(), **facts)


def note_gone() -> None:
    Worker.objects.filter(name=this_worker()).delete()


def live_workers(queue: str | None = None) -> list[Worker]:
    """Those that run jobs, unless the housekeeping queue is named. The least busy come first."""
    seen = Worker.objects.filter(seen_at__gte=silent_since()).order_by("-free_slots", "name")
    serving = (each for each in seen if (queue in each.queues if queue else HOUSEKEEPING_QUEUE not in each.queues))
    return [worker for worker in serving if not _has_died(worker.name)]


def workers_for(queue: str, count: int) -> list[Worker]:
    if len(workers := live_workers(queue)) < count:
        raise BadInput(
            f"That takes {count} workers on the queue {queue!r}, which has {len(workers)}. "
            f"Ask for fewer, or start more with: tailtuner worker --queue {queue}",
            field="workers",
        )
    return workers[:count]


def _has_died(worker: str) -> bool:
    host, pid, table = [*worker.split(" "), "", ""][:3]
    if (host, table) != (socket.gethostname(), _process_table()):
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _process_table() -> str:
    """Containers, and cloned machines, can share a host name without sharing their processes."""
    with contextlib.suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}-{Path('/proc/self/ns/pid').stat().st_ino}"
    return ""
