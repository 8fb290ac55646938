"""Gateways and shifts in words, in tables and as JSON."""

import time
from collections import Counter, defaultdict
from typing import Any

from benchmarks.options import changed_in
from benchmarks.units import format_share
from console.gateways.models import Gateway, Shift
from console.gateways.traffic import report_on, traffic_of
from console.gateways.upstreams import draining_ids, revision_of, settings_for, state_of
from console.rollouts.models import Outcome
from gateway.records import HIT, SKIP, UNEMBEDDED, Record
from tuner.policies.settings import format_setting

RECENT_S = 300
_MOST_RECENT = 20_000
_LARGEST_GROUPS = 8
_GROUPINGS = {"upstream": "Replica", "cohort": "Cohort", "version": "Version", "template": "Template"}
_HEADLINES = {
    Outcome.PROMOTED.value: "✓ Promoted: the new replicas have all the traffic",
    Outcome.ROLLED_BACK.value: "✗ Moved back: the old replicas have all the traffic",
    Outcome.PAUSED.value: "? Undecided: the old replicas have all the traffic again",
}


def shift_outcome(shift: Shift) -> str:
    """One that was stopped or lost its workers has no share any more, which is a rollback."""
    return shift.outcome or ("" if shift.is_active else Outcome.ROLLED_BACK.value)


def is_simulated(shift: Shift) -> bool:
    return any((step["new"] or {}).get("source") == "simulated" for step in shift.steps)


def shift_headline(shift: Shift) -> str:
    headline = _HEADLINES.get(shift_outcome(shift), "")
    return headline and headline + " (simulated)" * is_simulated(shift)


def shift_json(shift: Shift) -> dict[str, Any]:
    return {
        "shift": shift.pk,
        "gateway": shift.gateway.name,
        "outcome": shift_outcome(shift),
        "reason": shift.reason or "It ended before its verdict.",
        "replicas": [each.name for each in shift.gateway.targets()],
        "steps": shift.steps,
    }


def lookups_in_words(counts: dict[str, int]) -> str:
    if not (total := sum(counts.values())):
        return ""
    hits, skips, unembedded = (counts.get(each, 0) for each in (HIT, SKIP, UNEMBEDDED))
    said = f"Of {total:,} requests, {hits:,} hit ({format_share(hits / total)}) and {skips:,} could not be cached."
    return said + f" The embeddings server was too slow, or failed, for {unembedded:,}." * bool(unembedded)


def gateway_context(gateway: Gateway) -> dict[str, Any]:
    (settings, upstreams), instances = settings_for(gateway), list(gateway.live_instances())
    shift, main, fallbacks = gateway.shift_in_force(), gateway.targets(), gateway.targets(fallback=True)
    roles = dict.fromkeys(main, "replica") | dict.fromkeys(fallbacks, "fallback")
    roles |= dict.fromkeys(shift.new_targets.all(), f"new, at {shift.percent:g}%") if shift else {}
    draining = draining_ids(list(roles))
    replicas: list[dict[str, Any]] = []
    for target, role in roles.items():
        state, busy = "draining" if target.pk in draining else "stopped", None
        if upstream := upstreams.get(target):
            state = state_of(gateway, upstream.url)
            busy = sum(each.busy.get(upstream.url, 0) for each in instances) if instances else None
        replicas.append({"target": target, "role": role, "state": state, "busy": busy})
    traffic = traffic_of(gateway, time.time() - RECENT_S, most=_MOST_RECENT)
    names = {upstream.url: target.name for target, upstream in upstreams.items()}
    in_force = changed_in(settings.policies_for(len(main)))
    return {
        "instances": instances,
        "revision": revision_of(settings),
        "replicas": replicas,
        "policies": [f"{name}={format_setting(value)}" for name, value in in_force.items()],
        "span_s": time.time() - traffic[0].start_s if traffic else None,
        "report": report_on(traffic, gateway.slo),
        "statuses": Counter(each.status for each in traffic if each.status != "ok").most_common(),
        "degraded": sum(bool(each.degraded) for each in traffic),
        "lookups": lookups_in_words(Counter(each.cache for each in traffic if each.cache)),
        "groups": [row for key in _GROUPINGS for row in _groups(gateway, traffic, key, names)],
    }


def _groups(gateway: Gateway, traffic: list[Record], key: str, names: dict[str, str]) -> list[dict[str, Any]]:
    groups = defaultdict[str, list[Record]](list)
    for record in traffic:
        groups[getattr(record, key)].append(record)
    if key in ("upstream", "version"):  # A request that was shed has neither.
        groups.pop("", None)
    largest = sorted(groups.items(), key=lambda group: -len(group[1]))[:_LARGEST_GROUPS] if len(groups) > 1 else []
    return [
        {"by": _GROUPINGS[key], "name": names.get(name, name) or "(none)", "report": report_on(records, gateway.slo)}
        for name, records in largest
    ]
