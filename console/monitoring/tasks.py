import threading
import time
from typing import Any

from celery.signals import worker_ready

from console.celery import app
from console.jobs.claims import process_is_ending
from console.jobs.queues import HOUSEKEEPING_QUEUE
from console.monitoring import alarms
from console.monitoring.reader import Reader


@app.task
def judge_unread() -> None:
    alarms.judge_unread(time.time())


@worker_ready.connect
def _start_reading(**_: Any) -> None:
    if HOUSEKEEPING_QUEUE not in (queues := list(app.amqp.queues.consume_from)):
        threading.Thread(target=Reader(queues).run, args=(process_is_ending,), daemon=True).start()
