"""Takes an instance's report, and answers with the settings that it should have."""

import time
from collections import defaultdict
from itertools import cycle

import msgspec
from django.db import transaction

from console.gateways.models import Gateway, Instance
from console.gateways.traffic import store_batch
from console.gateways.upstreams import revision_of, settings_for
from console.monitoring.ingest import record_requests
from console.targets.models import Target
from gateway.records import CANCELLED, InstanceReport, Record, SyncReply, as_records
from gateway.settings import UpstreamSettings

_TOLERATED_SKEW_S = 2.0  # Less may be only the time that the report took.
_FRESH_S = 300.0  # A backlog after an outage is stored, but must not pass for the present in a monitor.


def sync(gateway: Gateway, report: InstanceReport) -> SyncReply:
    now_s, (settings, upstreams) = time.time(), settings_for(gateway)
    if abs(skew_s := now_s - report.clock_s) > _TOLERATED_SKEW_S:
        for record in report.records:
            record.start_s = max(record.start_s + skew_s, 0)
    with transaction.atomic():
        instance, _ = Instance.objects.select_for_update().get_or_create(gateway=gateway, key=report.instance)
        records = report.records if report.batch > instance.last_batch else []
        if records:
            store_batch(gateway, records)
            instance.last_batch = report.batch
        for name in ("host", "revision", "refusal", "busy", "states", "limits", "overdue", "dropped"):
            setattr(instance, name, getattr(report, name))
        instance.seen_s, instance.has_left = now_s, report.is_leaving
        instance.save()
        fresh = [each for each in records if now_s - each.start_s - each.e2e_s < _FRESH_S]
        _feed_monitors(gateway, upstreams, fresh, report.overdue, now_s)
    revision, values = revision_of(settings), msgspec.to_builtins(settings)
    if settings.cache.match == "off":  # An instance needs no key then, and one of an earlier release can go on.
        del values["cache"]
    return SyncReply(revision=revision, settings=None if revision == report.revision else values)


def _feed_monitors(
    gateway: Gateway,
    upstreams: dict[Target, UpstreamSettings],
    records: list[Record],
    overdue: dict[str, int],
    now_s: float,
) -> None:
    """A request that reached none of today's replicas is a miss all the same, so those of its set take turns at it."""
    by_url = {upstream.url: target for target, upstream in upstreams.items()}
    sets, shares = defaultdict[str, list[Target]](list), {target: list[Record]() for target in upstreams}
    for target, upstream in upstreams.items():
        if not upstream.fallback:
            sets[upstream.set].append(target)
    turns, anyone = {name: cycle(targets) for name, targets in sets.items()}, cycle(gateway.targets())
    for record in records:
        if owner := by_url.get(record.upstream) or next(turns.get(record.set, anyone), None):
            shares.setdefault(owner, []).append(record)
    for target in sorted(shares, key=lambda each: each.pk):  # In one order, since each takes a lock.
        left = [each for each in shares[target] if each.status == CANCELLED and not each.outside_slo]
        record_requests(
            target,
            as_records(shares[target], start_s=now_s),
            left_s=[(each.ttft_s, each.e2e_s, each.max_itl_s) for each in left],
            is_overdue=target in upstreams and bool(overdue.get(upstreams[target].set)),
            now_s=now_s,
        )
