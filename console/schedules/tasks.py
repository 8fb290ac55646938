import threading

from console.celery import app
from console.schedules import turns

_ticking = threading.Lock()  # A slow factsheet must not take every housekeeping thread.


@app.task
def tick() -> None:
    if _ticking.acquire(blocking=False):
        try:
            turns.tick()
        finally:
            _ticking.release()
