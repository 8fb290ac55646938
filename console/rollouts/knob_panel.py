"""What a target's page shows of its live knobs: their values and limits, and the change that is under way or last."""

from datetime import timedelta
from typing import Any, NamedTuple

from django.urls import reverse
from django.utils import timezone

from benchmarks.engines.knobs import format_value
from benchmarks.vllm_plugin import NO_LIMIT
from console.jobs.models import Event
from console.rollouts import summaries
from console.rollouts.models import Decision, Outcome, Proposal, Rollout, Watch
from console.rollouts.selectors import awaits_decision, is_overtaken
from console.targets.live_changes import last_state, route_problem
from console.targets.models import Setting, Target

_NEWS = timedelta(hours=1)  # After that an outcome loses its colour, which is kept for the present.


class LiveKnob(NamedTuple):
    name: str
    value: str
    limits: str


def panel_url(target_id: int) -> str:
    return reverse("target", args=[target_id]) + "#knobs-panel"


def live_knobs(target: Target) -> list[LiveKnob]:
    """As a worker last read them."""
    if not ((target.live_rollouts or target.live_studies) and (server := getattr(target, "server", None))):
        return []
    state = last_state(server)
    values = state.lasting
    return [
        LiveKnob(
            name, _value_text(values.get(name)), f"{low:,} or more" if high == NO_LIMIT else f"{low:,} to {high:,}"
        )
        for name, (low, high) in state.limits.items()
    ]


def knob_panel(target: Target) -> dict[str, Any]:
    server, rollout = getattr(target, "server", None), target.rollout_set.defer("traffic").first()
    if rollout and is_overtaken(rollout):
        rollout = None
    stored = (server and server.live) or {}
    return {
        "knobs": live_knobs(target),
        "read_s": stored.get("read_s"),
        "problem": stored.get("unread") or route_problem(target),
        "proposals": [_proposed(each, target) for each in target.proposals.filter(decision=Decision.OPEN)[:3]],
    } | (_rolled_out(rollout, target) if rollout else {})


def _value_text(value: Any) -> str:
    if value in (None, NO_LIMIT):
        return "no limit" if value else "no data"
    return f"{value:,}" if type(value) is int else format_value(value)


def _proposed(proposal: Proposal, target: Target) -> dict[str, Any]:
    change = summaries.change_context(target, proposal.launch, proposal.study, proposal.choice)
    return change | {"proposal": proposal, "watch": summaries.watch_text(proposal)}


def _rolled_out(rollout: Rollout, target: Target) -> dict[str, Any]:
    steps = Event.objects.filter(stream=rollout.stream, kind__in=("phase", "progress")).order_by("sequence")
    is_news = timezone.now() - (rollout.ended_at or timezone.now()) < _NEWS
    is_waiting = awaits_decision(rollout)
    return summaries.changes_context(rollout) | {
        "rollout": rollout,
        "progress": steps.values_list("data", flat=True).last() if rollout.is_active else None,
        "headline": summaries.rollout_headline(rollout),
        "tone": ("failed" if rollout.error else summaries.rollout_tone(rollout)) if is_news or is_waiting else "",
        "awaits_decision": is_waiting,
        "undo": _undone_by(rollout, target),
    }


def _undone_by(rollout: Rollout, target: Target) -> Setting | None:
    """The settings before it, while its own are the latest. An undo of an undo would bring the mistake back."""
    if rollout.outcome != Outcome.PROMOTED or rollout.watch == Watch.NONE or rollout.handover:
        return None
    history = list(target.history.all()[:2])
    return history[1] if len(history) == 2 and history[0].link == rollout.get_absolute_url() else None
