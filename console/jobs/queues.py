"""The names of Celery's queues. Flags import this, so it stays light."""

import re

from benchmarks.errors import BadInput

DEFAULT_QUEUE = "default"
HOUSEKEEPING_QUEUE = "housekeeping"  # Served beside beat and by no job's worker, so that no study can hold it up.


def check_queue(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,59}", name) or name == HOUSEKEEPING_QUEUE:
        raise BadInput(
            f"{name!r} cannot name a queue. Use up to 60 letters, digits, - and _, and not {HOUSEKEEPING_QUEUE!r}.",
            field="queue",
        )
    return name
