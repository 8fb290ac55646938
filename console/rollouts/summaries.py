"""Rollouts and proposals in words and as JSON."""

from contextlib import suppress
from typing import Any

from benchmarks.engines.deployment import stock_flag
from benchmarks.engines.knobs import Knobs, format_knobs, format_value
from benchmarks.errors import TailtunerError
from benchmarks.monitoring.histograms import Lateness
from benchmarks.monitoring.wording import format_shares
from benchmarks.slo import POOLED, Objective
from benchmarks.units import format_span
from benchmarks.vllm_plugin import NO_LIMIT
from console.choices.models import Choice
from console.jobs.launch import Launch
from console.jobs.target_spec import TargetSpec
from console.rollouts.commands import stated_knobs
from console.rollouts.models import AFTER, BEFORE, Decision, Outcome, Proposal, Rollout, Step, Watch
from console.rollouts.selectors import new_admission_limits, restart_s
from console.rollouts.winners import capacity_warnings
from console.runs.summaries import report_json
from console.studies.models import Study
from console.targets.history import last_good, last_judged
from console.targets.launchers import handover_of
from console.targets.live_changes import unset_values, why_restart
from console.targets.models import Server, Setting, Standing, Target
from console.targets.selectors import is_serving, outage_warnings
from console.targets.servers import NEW_BASE
from tuner.guard import LOOK_LENGTHS

VERDICTS = {Outcome.PROMOTED.value: "met", Outcome.ROLLED_BACK.value: "missed", Outcome.PAUSED.value: "inconclusive"}
VERDICTS[Outcome.REVERT_NEEDED.value] = "missed"

_HEADLINES = {
    Outcome.PROMOTED.value: "✓ Promoted: the new settings are in force",
    Outcome.ROLLED_BACK.value: "✗ Rolled back: the last good settings serve again",
    Outcome.PAUSED.value: "? Paused for a decision: the new settings serve, on trial",
    Outcome.REVERT_NEEDED.value: "✗ Revert the change: it failed its guard, and only its owners can undo it",
}
_OWNED_HEADLINES = _HEADLINES | {
    Outcome.ROLLED_BACK.value: "✗ Rolled back: its owners reverted the change",
    Outcome.PAUSED.value: "? Paused for a decision: the change is applied, and has no verdict",
}


def rollout_headline(rollout: Rollout) -> str:
    if rollout.outcome == Outcome.PROMOTED and rollout.watch == Watch.NONE:
        return "Returned: the earlier settings are in force, with no watch" + " (simulated)" * rollout.simulated
    if rollout.outcome:
        headlines = _OWNED_HEADLINES if rollout.handover else _HEADLINES
        return headlines[rollout.outcome] + " (simulated)" * rollout.simulated
    if rollout.handover:
        return "It no longer waits for the change" if rollout.step == Step.BEFORE else "The change was not judged"
    return "No setting was changed" if rollout.step == Step.BEFORE else "The settings in force are yet to be restored"


def rollout_tone(rollout: Rollout) -> str:
    is_unwatched = (rollout.watch, rollout.outcome) == (Watch.NONE, Outcome.PROMOTED)
    return "" if is_unwatched else VERDICTS.get(rollout.outcome, "")


def base_changes(spec: TargetSpec, before: Launch, after: Launch) -> list[tuple[str, str, str]]:
    """Name, old and new. A command is shown as it is run, with its knobs."""
    old, new = spec.launching(before), spec.launching(after)
    rows = [("image", old.image or "its present one", new.image)] * (old.image != new.image)
    if not new.launch.has_command_of(old.launch):
        rows.append(("command", str(old.command_with({})), str(new.command_with({}))))
    return rows


def value_text(value: Any) -> str:
    return "no limit" if value == NO_LIMIT else format_value(value)


def knob_changes(spec: TargetSpec, before: Launch, after: Launch, unset: Knobs) -> list[tuple[str, str, str]]:
    """Name, old and new, counting what the command itself sets, and the server's word on those left `unset`."""
    old, new = (spec.launching(each).own_knobs or each.knobs for each in (before, after))
    names = [name for name in dict.fromkeys([*old, *new]) if old.get(name) != new.get(name)]
    old, new = unset | old, unset | new if after.has_base_of(before) else new
    return [(name, value_text(old.get(name)), value_text(new.get(name))) for name in names]


def watch_text(subject: Rollout | Proposal) -> str:
    if subject.watch == Watch.NONE:
        return "Only that the server gives tokens"
    if subject.watch == Watch.TRAFFIC:
        what = f"Real traffic for {format_span(subject.load.duration_s or 0)}"
    else:
        what = f"Synthetic load: {subject.load.describe(sessions=subject.workload.has_sessions)}"
    is_live = isinstance(subject, Proposal) and not _why_restart(subject.target, subject.launch)
    if subject.alternates if isinstance(subject, Rollout) else is_live and subject.target.live_rollouts:
        return f"{what}. Old and new settings take turns of up to that length: five, and more while it is inconclusive"
    return f"{what}, before and after; up to {sum(LOOK_LENGTHS)} times as long while it is inconclusive"


def way_text(rollout: Rollout) -> str:
    return "Live, with no restart" if rollout.is_live else f"By a restart. {rollout.restart_reason}"


def changes_nothing(target: Target, launch: Launch) -> bool:
    return launch.has_base_of(own := target.spec.launch) and not knob_changes(target.spec, own, launch, {})


def outage_text(target: Target, launch: Launch, study: Study | None = None) -> str:
    if not is_serving(target):
        return "None: the target is stopped, and the rollout starts it."
    if changes_nothing(target, launch):
        return "None: it has these settings already."
    if not (why := _why_restart(target, launch)):
        return "None: the knobs change while it serves, and no request is dropped."
    if target.url:
        return f"None: an attached server is never restarted, so this is refused unless it can be set live. {why}"
    return f"{why} " * target.live_rollouts + _restart_text(target, launch, study)


def _why_restart(target: Target, launch: Launch) -> str:
    if not launch.has_base_of(target.spec.launch):
        return NEW_BASE
    return why_restart(target, Server.objects.filter(target=target).first() or Server(), launch.knobs)


def _restart_text(target: Target, launch: Launch, study: Study | None) -> str:
    may_roll_back = launch != last_good(target)
    if (once_s := restart_s(target, study)) is None:
        return f"One restart{', or two with a rollback' * may_roll_back}. No restart of this target has been timed yet."
    twice = f", and {format_span(round(2 * once_s))} with a rollback" * may_roll_back
    return (
        f"About {format_span(round(once_s))} without service, as its latest restarts took{twice}. A start that hangs "
        f"is given up after {format_span(target.start_timeout_s)}. Requests under way at a restart are lost."
    )


def restart_warnings(target: Target, launch: Launch, choice: Choice | None = None) -> list[str]:
    """What to know before the target is given these settings."""
    own, launch = target.spec.launch, target.spec.whole(launch)
    earlier, good = last_judged(target, launch), last_good(target)
    warnings = outage_warnings(target) if is_serving(target) and not target.url and _why_restart(target, launch) else []
    if choice:
        warnings += capacity_warnings(choice, target, launch)
    elif not (launch.has_base_of(own) or earlier):
        warnings.append(
            "The watch judges latency, and not whether another command or image gives the same answers. To compare "
            "those first, make it a candidate of: tailtuner choose"
        )
    if limits := new_admission_limits(target, launch):
        warnings.append(f"Beyond {format_knobs(limits)}, the server turns callers away with HTTP 503.")
    if earlier and earlier.standing == Standing.ROLLED_BACK:
        warnings.insert(0, f"These settings were rolled back when they were last tried ({earlier.why}).")
    if good not in (own, launch):
        warnings.append(
            f"A rollback would go to the last good settings ({good.described(own)}), not to those in force."
        )
    return warnings


def permanence(target: Target, knobs: Knobs) -> str:
    """For a change that was made live. A server of our own is simply started with it next time."""
    flags = [stock_flag(knob, knobs[knob.name]) for knob in target.spec.engine.knobs if knob.name in knobs]
    return (
        " The server's own flags are as they were, so after a restart a running console sets these knobs again, within "
        f"seconds. To make them permanent, start it with: {' '.join(flags)}"
    ) * bool(target.has_owners and flags)


def return_text(setting: Setting) -> str:
    target = setting.target
    earlier = last_judged(target, setting.launch)
    standing = "good" if earlier and earlier.standing == Standing.GOOD else "not watched, until a rollout watches them"
    return (
        f"{target} gets these settings at once: {setting.launch.described(target.spec.launch)}. They will count as "
        f"{standing}. The only check is that the server gives a token; if it gives none, the last good settings come "
        "back."
    )


def _changes(spec: TargetSpec, before: Launch, after: Launch, unset: Knobs) -> dict[str, Any]:
    return {"changes": knob_changes(spec, before, after, unset), "base_changes": base_changes(spec, before, after)}


def changes_context(rollout: Rollout) -> dict[str, Any]:
    is_unread = rollout.is_active and rollout.step == Step.BEFORE
    unset = unset_values(rollout.target) if is_unread and rollout.target else rollout.unset_values
    is_as_asked = rollout.handover and rollout.spec.launching(rollout.after).has_change(rollout.after, rollout.asked)
    return _changes(rollout.spec, rollout.before, rollout.asked if is_as_asked else rollout.after, unset)


def coming_handover(rollout: Rollout) -> dict[str, str] | None:
    """Until its job has found out whether others own its target, this asks the cluster."""
    if rollout.target and rollout.is_active and rollout.wait_s and not rollout.has_begun:
        with suppress(TailtunerError):  # The job reports it.
            return handover_of(rollout.target, rollout.after)
    return rollout.handover


def change_context(
    target: Target, launch: Launch, study: Study | None = None, choice: Choice | None = None
) -> dict[str, Any]:
    """For a page that asks whether to make a change."""
    launch = target.spec.whole(launch)
    return _changes(target.spec, target.spec.launch, launch, unset_values(target)) | {
        "outage": outage_text(target, launch, study),
        "restarts": not target.url and bool(not is_serving(target) or _why_restart(target, launch)),
        "warnings": restart_warnings(target, launch, choice),
    }


def proposal_context(proposal: Proposal) -> dict[str, Any]:
    """It asks a Deployment's cluster, since a change that was worked out earlier could undo a later commit."""
    target, launch, handover = proposal.target, proposal.launch, None
    context = change_context(target, launch, proposal.study, proposal.choice)
    try:
        handover = handover_of(target, launch) if proposal.decision == Decision.OPEN else None
    except TailtunerError as error:
        context["warnings"].insert(0, str(error))
    if handover:
        has_it = target.spec.has_change(target.spec.launch, launch)
        context["outage"] = "As its owners replace its pods. If the change fails its guard, an alert asks for a revert."
        context["warnings"] += [
            "It has this change already, so the watch has no old settings to compare with."
        ] * has_it
    return context | {"watch": watch_text(proposal), "handover": handover}


def describe_lateness(objective: Objective, slices: list[Lateness]) -> str:
    if not slices:
        return f"The server's metrics had no histogram for {objective.label}."
    requests, surely, perhaps = (sum(column) for column in zip(*slices, strict=True))
    cause = "fell in the bucket that the limit cuts" + ", or lost their caller" * (objective.metric == "e2e")
    if objective.metric == POOLED and requests:
        late = format_shares((surely / requests, perhaps / requests))
        return f"{objective}: {late} of the gaps of {requests:,.0f} requests were late, counting all of a failed one's."
    unknown = f", and {perhaps - surely:,.0f} more {cause}" if perhaps > surely else ""
    return f"{objective}: {surely:,.0f} of {requests:,.0f} requests were late or failed{unknown}."


def slices_of(rollout: Rollout, side: str, key: Objective | str) -> list[Lateness]:
    return [Lateness(*each) for each in rollout.traffic.get(side, {}).get(str(key), [])]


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
        **_launch_json(spec),
        "url": server.url or None if server else None,
        **_launch_json(rollout.spec.launching(rollout.before), "before_"),
        **_launch_json(rollout.spec.launching(rollout.after), "tried_"),
        "watch": rollout.watch,
        "outages_s": rollout.outages_s,
        "live": rollout.is_live,
        "restart_reason": rollout.restart_reason or None,
        "handover": rollout.handover and {key: rollout.handover[key] for key in ("owner", "form", "text")},
        "waiting": rollout.is_waiting,
        "study": rollout.study_id,
        "choice": rollout.choice_id,
        "before": next((report_json(run) for run in reversed(runs) if run.role == BEFORE), None),
        "looks": [report_json(run) for run in runs if run.role == AFTER and run.report],
    }


def _launch_json(spec: TargetSpec, prefix: str = "") -> dict[str, Any]:
    values = {
        "knobs": stated_knobs(spec),
        "command": spec.command and str(spec.command_with({})),
        "image": spec.image or None,
    }
    return {prefix + name: value for name, value in values.items()}
