"""Naming the process that runs a job, and telling when it has gone."""

import os
import socket
from datetime import timedelta

import psutil
from django.utils import timezone

from console.jobs.models import Job

STALE_AFTER = timedelta(seconds=40)


def this_worker() -> str:
    return f"{socket.gethostname()} {os.getpid()}"


def has_vanished(job: Job) -> bool:
    """A worker on this machine can be checked at once; any other, by its heartbeat."""
    if timezone.now() - job.heartbeat_at > STALE_AFTER:
        return True
    host, _, rest = job.worker.partition(" ")
    if host != socket.gethostname():
        return False
    try:
        return psutil.Process(int(rest)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
