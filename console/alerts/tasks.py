import threading

from console.alerts.delivery import deliver_due
from console.alerts.signals import look_for_changes
from console.celery import app

_delivering = threading.Lock()  # A receiver that hangs must not take every housekeeping thread.


@app.task
def deliver() -> None:
    if _delivering.acquire(blocking=False):
        try:
            deliver_due()
        finally:
            _delivering.release()


@app.task
def look_around() -> None:
    look_for_changes()
