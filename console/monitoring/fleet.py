"""Every target at a glance, worst first, in the same few queries however many there are."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

from benchmarks.monitoring.compliance import NOW_S
from benchmarks.monitoring.wording import format_budget, format_latency, format_rates
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.reports.wording import VERDICT_MARKS
from benchmarks.slo import METRIC_LABELS
from console.alerts.models import Severity
from console.jobs.models import ACTIVE_STATES
from console.jobs.models import State as JobState
from console.jobs.services import job_models
from console.monitoring.models import State, current
from console.runs.models import Run
from console.targets.models import Target

_WORST_FIRST = [MISSED, State.NO_DATA, INCONCLUSIVE, State.OWN_LOAD, MET, State.STOPPED]


class ActiveJob(NamedTuple):
    label: str
    url: str
    is_queued: bool


class Glance(NamedTuple):
    pk: int
    name: str
    jobs: list[ActiveJob]
    assessment: dict[str, Any] | None = None  # None: it is not monitored.
    verdict: str = ""
    tone: str = ""
    alert: str = ""
    budget: str = ""
    p99: str = ""
    p99_of: str = ""
    goodput: str = ""


def fleet() -> list[Glance]:
    now_s, jobs = time.time(), _active_jobs()
    rows = Target.objects.values_list("pk", "name", "monitor__status__assessment")
    glances = [
        Glance(pk, name, jobs[pk]) if stored is None else _glance(pk, name, jobs[pk], current(stored, now_s))
        for pk, name, stored in rows
    ]
    return sorted(glances, key=_badness)


def _glance(pk: int, name: str, jobs: list[ActiveJob], assessment: dict[str, Any]) -> Glance:
    now, state = assessment["now"], assessment["state"]
    alerts = sorted(assessment["alerts"], key=lambda each: Severity.values.index(each["severity"]))
    more = f" (and {len(alerts) - 1} more)" if len(alerts) > 1 else ""
    return Glance(
        pk,
        name,
        jobs,
        assessment,
        verdict=f"{VERDICT_MARKS[now['verdict']]} {now['verdict']}" if now else f"? {State(state).label.lower()}",
        tone=now["verdict"] if now else "warning" if state == State.NO_DATA else "",
        alert=f"{alerts[0]['severity'].capitalize()}: {alerts[0]['title']}{more}" if alerts else "",
        budget=format_budget(_budget(assessment)),
        p99=format_latency(now and now["p99_s"]),
        p99_of=f"{METRIC_LABELS[now['metric']]}, last {'5 min' if now['window_s'] == NOW_S else 'hour'}" if now else "",
        goodput=format_rates(now and now["goodput_rps"]),
    )


def _budget(assessment: dict[str, Any]) -> list[float] | None:
    return assessment["period"]["budget_left"] if assessment["period"] else None


def _badness(glance: Glance) -> tuple[bool, int, bool, float]:
    if not (assessment := glance.assessment):
        return True, len(_WORST_FIRST), not glance.jobs, 0
    severities, budget = {each["severity"] for each in assessment["alerts"]}, _budget(assessment)
    place = _WORST_FIRST.index(assessment["now"]["verdict"] if assessment["now"] else assessment["state"])
    return Severity.PAGE not in severities, place, not severities, budget[0] if budget else 1


def _active_jobs() -> defaultdict[int, list[ActiveJob]]:
    jobs = defaultdict(list)
    models: list[Any] = [each for each in job_models().values() if each.takes_lease]
    for model in models:
        active = model._default_manager.filter(state__in=ACTIVE_STATES, target__isnull=False).order_by("pk")
        if model is Run:  # A study or a rollout stands for its runs.
            active = active.filter(study=None, rollouts=None)
        for pk, target_id, state in active.values_list("pk", "target", "state"):
            url = model(pk=pk, target_id=target_id).get_absolute_url()
            jobs[target_id].append(ActiveJob(f"{model.kind.capitalize()} {pk}", url, state == JobState.QUEUED))
    return jobs
