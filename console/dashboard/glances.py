"""Every target in a line, worst first, in the same few queries however many there are."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.utils.text import Truncator

from benchmarks.monitoring.compliance import NOW_S
from benchmarks.monitoring.wording import format_budget, format_latency, format_rates, format_seconds
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.reports.wording import VERDICT_MARKS
from benchmarks.slo import Objective
from console.alerts.models import Severity
from console.core.search import alphabetical
from console.monitoring.models import State, Status
from console.targets.models import Target
from console.targets.selectors import ActiveJob, active_jobs

_WORST_FIRST = [MISSED, State.NO_DATA, INCONCLUSIVE, State.OWN_LOAD, MET, State.STOPPED]


class Glance(NamedTuple):
    target: Target
    jobs: list[ActiveJob]
    assessment: dict[str, Any] | None = None  # None: it is not monitored.
    verdict: str = "not watched"
    tone: str = ""
    alert: str = ""
    budget: str = ""
    p99: str = ""
    span: str = ""
    goodput: str = ""
    objective: Objective | None = None  # The one that is doing worst,
    latency: str = ""  # and its percentile.

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def details(self) -> str:
        spec = self.target.spec
        place = f"managed, {spec.launcher or spec.command}" if spec.command else f"attached, {spec.url}"
        price = "" if spec.price_per_hour is None else f"{spec.price_per_hour:,.2f} {spec.currency} an hour"
        return " · ".join(filter(None, [Truncator(place).chars(60), spec.hardware, price]))

    @property
    def limit(self) -> str:
        return f"{self.objective.label}, limit {format_seconds(self.objective.limit_s)}" if self.objective else ""

    @property
    def is_simulated(self) -> bool:
        return bool(self.assessment and self.assessment["simulated"]) or self.target.spec.is_emulator

    @property
    def texts(self) -> tuple[str, ...]:
        """For a search."""
        figures = (self.verdict, self.alert, self.budget, self.latency, self.limit, self.span, self.goodput)
        return self.details, "simulated" * self.is_simulated, *figures, *(job.label for job in self.jobs)


def glances(assess: Callable[[Status], dict[str, Any]]) -> list[Glance]:
    unneeded = (f"monitor__status__{name}" for name in ("totals", "cursor", "memory"))
    jobs, targets = active_jobs(), Target.objects.select_related("monitor__status", "server").defer(*unneeded)
    rows = [
        _monitored(each, jobs[each.pk], assess(each.monitor.status))
        if hasattr(each, "monitor")
        else Glance(each, jobs[each.pk])
        for each in targets
    ]
    return sorted(rows, key=lambda each: (_badness(each), alphabetical(each.name)))


def _monitored(target: Target, jobs: list[ActiveJob], assessment: dict[str, Any]) -> Glance:
    now, state = assessment["now"], assessment["state"]
    alerts = sorted(assessment["alerts"], key=lambda each: Severity.values.index(each["severity"]))
    more = f" (and {len(alerts) - 1} more)" if len(alerts) > 1 else ""
    judged = {each["spec"]: each for each in now["objectives"]} if now else {}
    figures = {each: judged.get(str(each), {}) for each in (target.monitor.main_objective, *target.monitor.slo)}
    worst = min(figures, key=lambda each: _WORST_FIRST.index(figures[each].get("verdict", MET)))
    return Glance(
        target,
        jobs,
        assessment,
        verdict=f"{VERDICT_MARKS[now['verdict']]} {now['verdict']}" if now else f"? {State(state).label.lower()}",
        tone=now["verdict"] if now else "warning" if state == State.NO_DATA else "",
        alert=f"{alerts[0]['severity'].capitalize()}: {alerts[0]['title']}{more}" if alerts else "",
        budget=format_budget(_budget(assessment)),
        p99=format_latency(now and now["p99_s"]),
        span=f"last {'5 min' if now['window_s'] == NOW_S else 'hour'}" if now else "now",
        goodput=format_rates(now and now["goodput_rps"]),
        objective=worst,
        latency=format_latency(figures[worst].get("value_s")),
    )


def _budget(assessment: dict[str, Any]) -> list[float] | None:
    return assessment["period"]["budget_left"] if assessment["period"] else None


def _badness(row: Glance) -> tuple[bool, int, bool, float]:
    if not (assessment := row.assessment):
        return True, len(_WORST_FIRST), not row.jobs, 0
    severities, budget = {each["severity"] for each in assessment["alerts"]}, _budget(assessment)
    place = _WORST_FIRST.index(assessment["now"]["verdict"] if assessment["now"] else assessment["state"])
    return Severity.PAGE not in severities, place, not severities, budget[0] if budget else 1
