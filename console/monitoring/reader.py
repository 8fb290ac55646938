"""A thread in each worker that reads the targets which that worker can reach. It takes no job's slot and no message.

Each poll has a thread of its own, so a slow target delays only itself. Only the reader's thread uses the database.
"""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from django.conf import settings
from django.db import connection

from benchmarks.endpoint import Endpoint
from benchmarks.errors import TailtunerError
from benchmarks.monitoring.counters import BRIDGED_INTERVALS
from console.core.secrets import Secrets
from console.jobs.queues import DEFAULT_QUEUE
from console.monitoring.ingest import record_poll
from console.monitoring.models import Status, only_machine
from console.monitoring.sources import Poll, PollPlan, run_poll
from console.targets.selectors import endpoint_of

logger = logging.getLogger(__name__)

_PROBE_INTERVALS = 4
_PASSES_PER_INTERVAL = 15
_MOST_CLAIMS_A_PASS = 40  # Which also spreads many targets' readings over the interval.


class Reader:
    def __init__(self, queues: Sequence[str]) -> None:
        self._queues = [*queues, ""] if DEFAULT_QUEUE in queues else list(queues)
        self._polling: set[int] = set()
        self._polls: SimpleQueue[Poll] = SimpleQueue()

    def run(self, ending: threading.Event) -> None:
        while not ending.is_set():
            pass_ends_at = time.monotonic() + settings.MONITOR_INTERVAL_S / _PASSES_PER_INTERVAL
            try:
                self.start_due()
            except Exception:
                logger.exception("Could not start the readings that are due")
                connection.close()
                ending.wait(settings.MONITOR_INTERVAL_S)
            self.record_until(pass_ends_at)
        connection.close()

    def start_due(self) -> int:
        now_s, interval_s, host = time.time(), settings.MONITOR_INTERVAL_S, socket.gethostname()
        ours = Status.objects.filter(monitor__target__queue__in=self._queues)
        due = ours.exclude(due_s__range=(now_s, now_s + 2 * interval_s)).order_by("due_s")  # A clock may be set back.
        server = "monitor__target__server__"
        rows = due.values_list("pk", "due_s", server + "url", server + "machine")
        mine = [
            (pk, due_s) for pk, due_s, *place in rows if pk not in self._polling and only_machine(*place) in ("", host)
        ]
        started = 0
        for pk, due_s in mine[:_MOST_CLAIMS_A_PASS]:
            next_s = (due_s if 0 <= now_s - due_s < interval_s / 2 else now_s) + interval_s
            if Status.objects.filter(pk=pk, due_s=due_s).update(due_s=next_s):
                started += self._start(pk, now_s)
        return started

    def record_until(self, ends_at: float) -> None:
        with contextlib.suppress(Empty):
            while True:
                self.record_next(timeout_s=max(ends_at - time.monotonic(), 0))

    def record_next(self, *, timeout_s: float) -> None:
        poll = self._polls.get(timeout=timeout_s)
        self._polling.discard(poll.monitor_id)
        try:
            record_poll(poll)
        except Exception:
            logger.exception("Could not record a reading of monitor %s", poll.monitor_id)
            connection.close()

    def _start(self, pk: int, now_s: float) -> bool:
        statuses = Status.objects.select_related("monitor__target").defer("totals", "cursor", "assessment")
        if not (status := statuses.filter(pk=pk).first()):
            return False
        try:
            threading.Thread(target=self._poll, args=(_plan_poll(status, now_s),), daemon=True).start()
        except TailtunerError as error:
            self._polls.put(Poll(monitor_id=pk, at_s=now_s, problems=[str(error)]))
        self._polling.add(pk)
        return True

    def _poll(self, plan: PollPlan) -> None:
        try:
            self._polls.put(run_poll(plan))
        except Exception as error:
            logger.exception("Could not read monitor %s", plan.monitor.pk)
            problem = f"Reading it failed with {type(error).__name__}. See the worker's log."
            self._polls.put(Poll(monitor_id=plan.monitor.pk, at_s=time.time(), problems=[problem]))


def _plan_poll(status: Status, now_s: float) -> PollPlan:
    monitor, memory = status.monitor, status.remembered
    token = Secrets.unseal(monitor.sealed_secrets).api_key
    since_probe_s = abs(now_s - (memory.probe.at_s if memory.probe else 0))
    is_probe_due = since_probe_s >= (_PROBE_INTERVALS - 0.5) * settings.MONITOR_INTERVAL_S
    return PollPlan(
        monitor=monitor,
        server=endpoint_of(monitor.target),
        prometheus=Endpoint(url=monitor.prometheus_url, api_key=token) if monitor.prometheus_url else None,
        probes=monitor.probe and is_probe_due and not memory.own_load,
        is_first=now_s - (status.read_s or 0) > BRIDGED_INTERVALS * settings.MONITOR_INTERVAL_S,
    )
