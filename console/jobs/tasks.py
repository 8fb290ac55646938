from typing import Any

from celery.signals import worker_shutting_down

from console.celery import app
from console.jobs import services
from console.jobs.claims import process_is_ending


@app.task
def execute_job(stream: str) -> None:
    if not process_is_ending.is_set() and (job := services.find_job(stream)):
        services.execute(job)


@app.task
def tidy() -> None:
    services.end_vanished()
    services.enqueue_waiting()


@worker_shutting_down.connect
def _stop_jobs(**_: Any) -> None:
    process_is_ending.set()
