from typing import Annotated, Literal

from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import FilterLookup, FilterSchema

from console.accounts.roles import current_actor
from console.api.errors import found
from console.api.idempotency import Key, started_once
from console.api.jobs import JobFilter, JobOut, job_json
from console.api.routing import Resource, Subject
from console.api.schemas import NOT_IN_BODIES, Json, LoadIn, Number, Out, Text, with_options
from console.rollouts import proposals, services, summaries
from console.rollouts.models import Proposal, Rollout
from console.rollouts.requests import RolloutRequest
from console.targets.models import Setting

router = Subject("Rollouts")

Outcome = Literal["promoted", "rolled_back", "paused", "revert_needed"]
Decision = Literal["open", "approved", "rejected", "superseded"]


@with_options(RolloutRequest, without=NOT_IN_BODIES)
class ChangeIn(LoadIn):
    target: Text

    def job_values(self) -> Json:
        values = proposals.resolve_rollout(RolloutRequest.of(self.option_values()))
        return values | {"created_by": current_actor().name}


class RolloutOut(JobOut):
    """Read singly, it has the keys of `tailtuner rollout --json` too."""

    rollout: int
    outcome: Outcome | None
    reason: str | None


class ProposalOut(Out):
    proposal: int
    target: str
    changes: Json
    decision: Decision
    study: int | None
    rollout: int | None


class RolloutFilter(JobFilter):
    outcome: Outcome | None = None


class ProposalFilter(FilterSchema):
    target: Annotated[str | None, FilterLookup("__name")] = None
    decision: Decision | None = None


@router.post("/rollouts", response={202: RolloutOut})
def start_rollout(request: HttpRequest, body: ChangeIn, key: Key = None) -> Json:
    """Apply new knobs, a new command or a new image under guard, now."""
    return _whole(started_once(request, lambda: services.start_rollout(**body.job_values())))


@router.post("/rollouts/{int:rollout}/{decision}", response={202: RolloutOut})
def decide_rollout(
    request: HttpRequest, rollout: Number, decision: Literal["promote", "roll-back", "watch-again"], key: Key = None
) -> Json:
    """Decide a rollout that paused."""
    paused = found(services.rollout_numbered, rollout)

    def decide() -> Rollout:
        if decision == "watch-again":
            services.watch_again(paused)
        else:
            (services.promote if decision == "promote" else services.roll_back)(paused, by=current_actor().name)
        return paused

    return _whole(started_once(request, decide))


@router.post("/rollouts/return/{int:setting}", response={202: RolloutOut})
def return_to_setting(request: HttpRequest, setting: Number, key: Key = None) -> Json:
    """Return a target to settings from its history, at once and unwatched."""
    earlier = get_object_or_404(Setting, pk=setting)
    warnings = summaries.restart_warnings(earlier.target, earlier.launch) if earlier.target.command else []
    started = started_once(request, lambda: services.return_to(earlier, created_by=current_actor().name))
    return _whole(started) | {"warnings": warnings}


@router.post("/proposals", response={201: ProposalOut})
def propose(request: HttpRequest, body: ChangeIn) -> Json:
    """Propose a change, for an operator to approve."""
    return _proposal_json(proposals.propose(**body.job_values()))


@router.get("/proposals/{int:proposal}", response=ProposalOut)
def get_proposal(request: HttpRequest, proposal: Number) -> Json:
    """Read a proposal, with the outage to expect, and any change that a Deployment's owners must commit."""
    shown = get_object_or_404(Proposal, pk=proposal)
    change = summaries.proposal_context(shown)
    del change["changes"], change["base_changes"]  # Its own keys say what it sets.
    return _proposal_json(shown) | change


@router.post("/proposals/{int:proposal}/approve", response={202: RolloutOut})
def approve_proposal(request: HttpRequest, proposal: Number, key: Key = None) -> Json:
    """Approve a proposal, which starts its rollout."""
    chosen = get_object_or_404(Proposal, pk=proposal)
    return _whole(started_once(request, lambda: proposals.approve(chosen, by=current_actor().name)))


@router.post("/proposals/{int:proposal}/reject", response=ProposalOut)
def reject_proposal(request: HttpRequest, proposal: Number) -> Json:
    """Reject a proposal."""
    proposals.reject(chosen := get_object_or_404(Proposal, pk=proposal), by=current_actor().name)
    return _proposal_json(chosen)


def _summary(rollout: Rollout) -> Json:
    own = {"rollout": rollout.pk, "outcome": rollout.outcome or None, "reason": rollout.reason or None}
    return job_json(rollout) | own | {"source": rollout.source}


def _whole(rollout: Rollout) -> Json:
    return job_json(rollout) | summaries.rollout_json(rollout)


def _proposal_json(proposal: Proposal) -> Json:
    return {
        "proposal": proposal.pk,
        "target": proposal.target.name,
        "changes": proposal.changes,
        "launch": proposal.change.command and str(proposal.change.command),
        "image": proposal.change.image or None,
        "slo": proposal.slo_specs,
        "decision": proposal.decision,
        "study": proposal.study_id,
        "choice": proposal.choice_id,
        "needs_admin": proposal.needs_admin,
        "rollout": proposal.rollout_id,
        "created_at": proposal.created_at.isoformat(),
        **{name: getattr(proposal, name) or None for name in ("held_because", "created_by", "decided_by")},
    }


_rollouts = Resource(router, "/rollouts/{int:rollout}", RolloutOut, _summary, services.rollout_numbered)
_rollouts.lists("List rollouts, newest first.", Rollout.objects.defer("traffic").all, RolloutFilter)
_rollouts.reads("Read a rollout, with what it saw.", as_json=_whole)
_proposals = Resource(router, "/proposals", ProposalOut, _proposal_json)
_proposals.lists("List the proposals, newest first.", Proposal.objects.select_related("target").all, ProposalFilter)
