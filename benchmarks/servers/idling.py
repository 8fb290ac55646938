"""Meters a server that is left alone. It comes after the load: no run starts later, and the cards are still warm."""

import time
from collections.abc import Callable

from benchmarks.power.log import IdleLog
from benchmarks.power.sampler import PowerSampler
from benchmarks.servers.metrics import MetricsSampler

_STOP_POLL_S = 0.1


def watch_idle(
    power: PowerSampler, metrics: MetricsSampler, *, length_s: float, should_stop: Callable[[], bool]
) -> IdleLog | None:
    """None if it was stopped."""
    began_at = time.monotonic()

    def clock_s() -> float:
        return time.monotonic() - began_at

    with power.sampling(clock_s), metrics.sampling(clock_s):
        while clock_s() < length_s:
            if should_stop():
                return None
            time.sleep(_STOP_POLL_S)
    log = power.log()
    samples = metrics.samples[1:]  # The first may still show the load's last requests.
    has_requests = any(sample.get("running") or sample.get("waiting") for sample in samples)
    served_some = len({sample["queue_count"] for sample in samples if "queue_count" in sample}) > 1
    return IdleLog(length_s=length_s, cards=log.cards if log else [], server_was_busy=has_requests or served_some)
