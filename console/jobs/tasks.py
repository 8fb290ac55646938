import logging
import threading
from typing import Any

from celery.signals import worker_ready, worker_shutting_down
from django.conf import settings
from django.db import connection

from console.celery import app
from console.jobs import services, workers
from console.jobs.claims import DATABASE_TROUBLE, process_is_ending
from console.jobs.queues import HOUSEKEEPING_QUEUE

logger = logging.getLogger(__name__)

_SIGNS_OF_LIFE_PER_LEASE = 8

_busy_threads: set[int] = set()


@app.task
def execute_job(stream: str) -> None:
    _busy_threads.add(threading.get_ident())
    try:
        if not process_is_ending.is_set() and (job := services.find_job(stream)):
            services.execute(job)
    finally:
        _busy_threads.discard(threading.get_ident())


@app.task
def tidy() -> None:
    services.end_vanished()
    # A message for a queue that nobody reads would lie there, and another would join it every time.
    free = [worker for worker in workers.live_workers() if worker.free_slots]
    services.enqueue_waiting(queues={queue for worker in free for queue in worker.queues})
    workers.note_alive(queues=[HOUSEKEEPING_QUEUE], free_slots=0)  # Which shows that beat and the broker work too.


@worker_ready.connect
def _announce(sender: Any, **_: Any) -> None:
    if HOUSEKEEPING_QUEUE not in (queues := list(app.amqp.queues.consume_from)):
        threading.Thread(target=_show_signs_of_life, args=(queues, sender.controller.concurrency), daemon=True).start()


@worker_shutting_down.connect
def _stop_jobs(**_: Any) -> None:
    process_is_ending.set()


def _show_signs_of_life(queues: list[str], slots: int) -> None:
    while True:
        try:
            if process_is_ending.is_set():
                return workers.note_gone()
            workers.note_alive(queues=queues, free_slots=slots - len(_busy_threads))
        except DATABASE_TROUBLE as error:
            logger.warning("Could not note that this worker is alive: %s", error)
            connection.close()
            threading.Event().wait(1)
        process_is_ending.wait(settings.LEASE_S / _SIGNS_OF_LIFE_PER_LEASE)
