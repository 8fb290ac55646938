"""Rollouts and proposals in words and as JSON."""

from typing import Any

from benchmarks.engines.knobs import Knobs, format_value
from benchmarks.monitoring.histograms import Lateness
from benchmarks.slo import Objective
from benchmarks.units import format_span
from console.jobs.target_spec import TargetSpec
from console.rollouts.models import AFTER, BEFORE, Outcome, Proposal, Rollout, Step, Watch
from console.rollouts.selectors import restart_s
from console.runs.summaries import report_json
from console.targets.models import Server
from console.targets.selectors import is_serving
from tuner.guard import LOOK_LENGTHS

VERDICTS = {Outcome.PROMOTED.value: "met", Outcome.ROLLED_BACK.value: "missed", Outcome.PAUSED.value: "inconclusive"}

_HEADLINES = {
    Outcome.PROMOTED.value: "✓ Promoted: the new settings are in force",
    Outcome.ROLLED_BACK.value: "✗ Rolled back: the last good settings serve again",
    Outcome.PAUSED.value: "? Paused for a decision: the new settings serve, on trial",
}


def rollout_headline(rollout: Rollout) -> str:
    if rollout.outcome:
        return _HEADLINES[rollout.outcome] + " (simulated)" * rollout.simulated
    return "No setting was changed" if rollout.step == Step.BEFORE else "The settings in force are yet to be restored"


def knob_changes(spec: TargetSpec, before: Knobs, after: Knobs) -> list[tuple[str, str, str]]:
    """Name, old and new, counting what the command itself sets."""
    old, new = (spec.holding(knobs).own_knobs or {} for knobs in (before, after))
    names = (name for name in dict.fromkeys([*old, *new]) if old.get(name) != new.get(name))
    return [(name, format_value(old.get(name)), format_value(new.get(name))) for name in names]


def watch_text(subject: Rollout | Proposal) -> str:
    if subject.watch == Watch.NONE:
        return "Only that the server gives tokens"
    load = subject.load
    what = (
        f"Real traffic for {format_span(load.duration_s or 0)}"
        if subject.watch == Watch.TRAFFIC
        else f"A probe: {load.describe()}"
    )
    return f"{what}, before and after; up to {sum(LOOK_LENGTHS)} times as long while it is inconclusive"


def outage_text(proposal: Proposal) -> str:
    target = proposal.target
    if not is_serving(target):
        return "None: the target is stopped, and the rollout starts it."
    if not knob_changes(target.spec, target.knobs, target.knobs | proposal.changes):
        return "None: it has these settings already."
    if (once_s := restart_s(target, proposal.study)) is None:
        return "One restart, or two with a rollback. No restart of this target has been timed yet."
    return (
        f"About {format_span(round(once_s))} without service, as its latest restarts took, and "
        f"{format_span(round(2 * once_s))} with a rollback. A start that hangs is given up after "
        f"{format_span(target.start_timeout_s)}. Requests under way at a restart are lost."
    )


def describe_lateness(objective: Objective, slices: list[Lateness]) -> str:
    if not slices:
        return f"The server's metrics had no histogram for {objective.label}."
    requests, surely, perhaps = (sum(column) for column in zip(*slices, strict=True))
    unknown = f", and {perhaps - surely:,.0f} more fell in the bucket that the limit cuts" if perhaps > surely else ""
    return f"{objective}: {surely:,.0f} of {requests:,.0f} requests were late{unknown}."


def slices_of(rollout: Rollout, side: str, objective: Objective) -> list[Lateness]:
    return [Lateness(*each) for each in rollout.traffic.get(side, {}).get(str(objective), [])]


def traffic_rows(rollout: Rollout) -> list[tuple[str, str]]:
    sides = (side for side in (BEFORE, AFTER) if side in rollout.traffic)
    return [(side, describe_lateness(each, slices_of(rollout, side, each))) for side in sides for each in rollout.slo]


def rollout_json(rollout: Rollout) -> dict[str, Any]:
    target, server = rollout.target, Server.objects.filter(target=rollout.target_id).first()
    if target:
        target.refresh_from_db()
    spec = target.spec if target else rollout.spec
    runs = list(rollout.runs.order_by("pk").for_listing())
    return {
        "rollout": rollout.pk,
        "state": rollout.state,
        "target": rollout.spec.name,
        "source": rollout.source,
        "outcome": rollout.outcome or None,
        "reason": rollout.reason or None,
        "knobs": _stated(spec),
        "url": server.url or None if server else None,
        "before_knobs": _stated(rollout.spec.holding(rollout.before_knobs)),
        "tried_knobs": _stated(rollout.spec.holding(rollout.after_knobs)),
        "watch": rollout.watch,
        "outages_s": rollout.outages_s,
        "study": rollout.study_id,
        "before": next((report_json(run) for run in reversed(runs) if run.role == BEFORE), None),
        "looks": [report_json(run) for run in runs if run.role == AFTER and run.report],
    }


def _stated(spec: TargetSpec) -> Knobs:
    """The knobs that its command or its settings name. A command that lacks speculation does not name a width of 0."""
    return {name: value for name, value in (spec.own_knobs or {}).items() if value != 0 or value is False} | spec.knobs
