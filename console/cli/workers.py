"""`tailtuner worker` and `tailtuner beat`, which become Celery processes."""

import os
import socket
import sys
from argparse import Namespace

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.processes import python_module
from console.jobs.queues import DEFAULT_QUEUE, HOUSEKEEPING_QUEUE, check_queue
from console.jobs.workers import live_workers, own_queue, this_worker
from console.retention.services import check_settings

_HOUSEKEEPING_THREADS = 4
_MOST_THREADS = 256


def worker(options: Namespace) -> int:
    if options.check:
        return _check("worker", None)
    if not 1 <= options.concurrency <= _MOST_THREADS:
        raise BadInput(f"--concurrency is {options.concurrency}. Give a number of jobs from 1 to {_MOST_THREADS}.")
    queues = [check_queue(name) for name in options.queue or [DEFAULT_QUEUE]]
    print(f"Worker for {', '.join(queues)}, with {options.concurrency} jobs at a time.", file=sys.stderr, flush=True)
    return _become_celery([*queues, own_queue(this_worker())], options.concurrency)


def beat(options: Namespace) -> int:
    if options.check:
        return _check("beat", HOUSEKEEPING_QUEUE)
    check_settings()
    return _become_celery([HOUSEKEEPING_QUEUE], _HOUSEKEEPING_THREADS, "--beat")


def _become_celery(queues: list[str], threads: int, *more: str) -> int:
    """It keeps this process's id. Threads suffice, since a job mostly waits on its load processes and its server."""
    argv = [*python_module("celery"), "--quiet", "--app", "console.celery", "worker", "--queues", ",".join(queues)]
    argv += ["--pool", "threads", "--concurrency", str(threads), *more]
    os.execv(sys.executable, [*argv, "--without-gossip", "--without-mingle", "--without-heartbeat"])


def _check(what: str, queue: str | None) -> int:
    if not any(each.host == socket.gethostname() for each in live_workers(queue)):
        raise CannotMeasure(f"No {what} on this host has been heard from lately. Start one with: tailtuner {what}")
    return 0
