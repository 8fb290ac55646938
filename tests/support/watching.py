"""Drives a monitor through hours of traffic in moments."""

import time

from console.alerts.models import Alert
from console.monitoring.ingest import record_poll
from console.monitoring.models import Status
from console.monitoring.services import save_monitor
from console.monitoring.sources import Poll
from tests.support.metered_server import MeteredServer


class Watch:
    """Its clock begins `ago_s` before the real one, and pages see the present once it has caught up."""

    def __init__(self, target, *, ago_s, slo=("e2e:p99<=2s",), **settings):
        self.monitor, self.now_s = save_monitor(target, slo=slo, **settings), time.time() - ago_s
        self.server = MeteredServer(born_s=self.now_s - 1)
        Status.objects.filter(pk=self.monitor.pk).update(began_s=self.now_s)
        self.read(after_s=0)

    def read(self, after_s=15, **more):
        self.now_s += after_s
        record_poll(Poll(monitor_id=self.monitor.pk, at_s=self.now_s, reading=self.server.reading(), **more))

    def traffic(self, seconds, *, fast=0, slow=0, step_s=15, **like):
        """So many requests in each step. The slow ones wait 3 s in the queue."""
        for _ in range(round(seconds / step_s)):
            self.server.serve(fast, **like)
            self.server.serve(slow, **like | {"queue_s": 3})
            self.read(step_s)

    def outage(self, seconds, **more):
        for _ in range(seconds // 15):
            self.now_s += 15
            record_poll(Poll(monitor_id=self.monitor.pk, at_s=self.now_s, problems=["It did not answer."], **more))

    @property
    def assessment(self):
        return Status.objects.get(pk=self.monitor.pk).assessment

    @property
    def alerts(self):
        """Every one so far, and whether it still fires."""
        rows = Alert.objects.filter(key__startswith=self.monitor.alert_key("")).order_by("pk")
        return [(each.kind, each.severity, each.resolved_at is None) for each in rows]
