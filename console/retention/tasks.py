import logging

from console.celery import app
from console.retention.services import all_rules, expire, forget_unused_files

logger = logging.getLogger(__name__)

_ROUND_S = 120.0  # Far less than the time between rounds, so that they never pile up on the housekeeping threads.


@app.task
def expire_old() -> None:
    rules = all_rules()
    for rule in rules:
        try:
            expire(rule, within_s=_ROUND_S / len(rules))
        except Exception:  # The other rules still get their turn.
            logger.exception("Old %s could not be expired", rule.name)


@app.task(name="console.workloads.tasks.forget_unused")  # Beat's stored schedule calls it by this name.
def forget_unused() -> None:
    forget_unused_files()
