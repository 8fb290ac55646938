"""Their names are stored in beat's table and in queued messages, so they do not follow this module's."""

from django.conf import settings

from console.celery import app
from console.jobs.queues import DEFAULT_QUEUE
from console.jobs.workers import live_workers, own_queue
from console.targets import jobs
from console.targets.models import Server


@app.task(name="console.serving.tasks.reconcile_all")
def reconcile_all() -> None:
    workers = live_workers()
    for target_id, queue, machine in Server.objects.values_list("target", "target__queue", "machine"):
        there = (each for each in workers if machine in ("", each.host) and (queue or DEFAULT_QUEUE) in each.queues)
        if worker := next((each for each in there if each.free_slots), None):
            mine = own_queue(worker.name)
            to = mine if mine in worker.queues else queue or DEFAULT_QUEUE
            reconcile.apply_async([target_id], queue=to, expires=settings.LEASE_S)


reconcile = app.task(jobs.reconcile, name="console.serving.tasks.reconcile")
