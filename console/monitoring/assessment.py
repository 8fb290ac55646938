"""The figures of a monitor at one time, as JSON. Pages, commands and /metrics all show these."""

from collections.abc import Mapping
from typing import Any

from benchmarks.monitoring import compliance
from benchmarks.monitoring.compliance import BURN_WINDOWS_S, NOW_S, PERIOD_S
from benchmarks.monitoring.composite import compose
from benchmarks.monitoring.drift import Tuning, find_drifts, replicas_needed
from benchmarks.monitoring.histograms import SERVER_STAGES, Tally, Window
from benchmarks.monitoring.stages import Stage, serial_steps
from benchmarks.monitoring.wording import format_window
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, worst
from benchmarks.slo import Objective
from benchmarks.stats.quantiles import samples_needed
from benchmarks.units import HOUR_S
from console.monitoring.models import Monitor

Windows = Mapping[float, Window]


def window_lengths_s(monitor: Monitor) -> list[float]:
    return [*BURN_WINDOWS_S, PERIOD_S, *(rule.over_s for rule in monitor.plain_rules)]


def assess_period(monitor: Monitor, period: Window) -> dict[str, Any]:
    objectives: list[dict[str, Any]] = []
    for each in monitor.slo:
        late = compliance.late_share(period.tally, each)
        within = late and (1 - late[1], 1 - late[0])
        objectives.append(
            {"spec": str(each), "attainment": within, "budget_left": compliance.budget_left(period, each)}
        )
    budgets = [each["budget_left"] for each in objectives if each["budget_left"]]
    least = budgets and [min(ends) for ends in zip(*budgets, strict=True)]
    return {
        "span_s": period.span_s,
        "coverage": period.coverage,
        "own_load_s": period.tally.own_load_s,
        "requests": period.tally.requests,
        # An objective that cannot be seen may have nothing left.
        "budget_left": (least if len(budgets) == len(objectives) else [min(least[0], 0), least[1]]) if least else None,
        "objectives": objectives,
    }


def assess_now(monitor: Monitor, windows: Windows, tuning: Tuning | None, *, replicas: int) -> dict[str, Any]:
    """Of the last five minutes, or of the last hour if that says more."""
    verdicts = {s: [compliance.verdict(windows[s], each) for each in monitor.slo] for s in (NOW_S, HOUR_S)}
    is_decided = {length_s: worst(each) != INCONCLUSIVE for length_s, each in verdicts.items()}
    length_s = HOUR_S if is_decided[HOUR_S] and not is_decided[NOW_S] else NOW_S
    window, metric = windows[length_s], monitor.main_objective.metric
    tally, recent = window.tally, windows[NOW_S].tally
    return {
        "verdict": worst(verdicts[length_s]),
        "window_s": length_s,
        "span_s": window.span_s,
        "coverage": window.coverage,
        "requests": tally.requests,
        "failed": tally.failed if tally.exact or tally.failed else None,
        "rejected": tally.rejected or None,
        "left": min(tally.left, tally.failed) or None,
        "metric": metric,
        "p99_s": tally[metric].percentile(99),
        "rate_rps": tally.rate_rps,
        "goodput_rps": compliance.goodput_rps(tally, monitor.slo),
        "attainment": compliance.attainment(tally, monitor.slo),
        "objectives": [
            _objective(each, verdict, tally, windows)
            for each, verdict in zip(monitor.slo, verdicts[length_s], strict=True)
        ],
        "stages": [_stage(stage, monitor, recent) for stage in all_stages(monitor)],
        "composite": assess_composite(monitor, windows[NOW_S]),
        "demand_rps": recent.demand_rps,
        "replicas": replicas,
        "replicas_needed": replicas_needed(recent, tuning),
        "drifts": tuning and find_drifts(windows[HOUR_S].tally, tuning, replicas=replicas),
    }


def all_stages(monitor: Monitor) -> list[Stage]:
    """The server's own are shown even with no budget."""
    given = {stage.name: stage for stage in monitor.stage_list}
    return [*(given.get(name, Stage(name=name)) for name in SERVER_STAGES), *monitor.outside_stages]


def assess_composite(monitor: Monitor, window: Window) -> dict[str, Any] | None:
    if not (whole := monitor.composite_objective):
        return None
    tally = window.tally
    outside = ([(tally[each.key], each.calls) for each in step] for step in serial_steps(monitor.outside_stages))
    composed = compose([[(tally[whole.metric], 1)], *outside], whole.limit_s)
    is_enough = tally[whole.metric].count >= samples_needed(whole.allowed_share)
    can_pass = is_enough and window.coverage >= compliance.COVERAGE_TO_PASS
    return {
        "spec": str(whole),
        "verdict": _verdict_of(composed and composed.late_share, whole, can_pass=can_pass),
        "late_share": composed and composed.late_share,
        "late_share_if_independent": composed and composed.if_independent,
    }


def _verdict_of(late_share: compliance.Pair | None, objective: Objective, *, can_pass: bool = True) -> str:
    if late_share and late_share[0] > objective.allowed_share + 1e-12:
        return MISSED
    is_within = late_share and late_share[1] <= objective.allowed_share + 1e-12
    return MET if is_within and can_pass else INCONCLUSIVE


def _objective(objective: Objective, verdict: str, tally: Tally, windows: Windows) -> dict[str, Any]:
    return {
        "spec": str(objective),
        "label": objective.label,
        "limit_s": objective.limit_s,
        "verdict": verdict,
        "value_s": tally[compliance.histogram_key(objective)].percentile(objective.percentile),
        "late_share": compliance.late_share(tally, objective),
        "burn_rates": {format_window(s): compliance.burn_rate(windows[s].tally, objective) for s in BURN_WINDOWS_S},
    }


def _stage(stage: Stage, monitor: Monitor, tally: Tally) -> dict[str, Any]:
    whole = (monitor.composite_objective if stage.metric else None) or monitor.main_objective
    objective = stage.objective(whole.percentile)
    over = compliance.late_share(tally, objective) if objective else None
    return {
        "name": stage.name,
        "calls": stage.calls,
        "budget_s": stage.budget_s,
        "mean_s": tally[stage.key].mean,
        "percentile": (objective or whole).percentile,
        "value_s": tally[stage.key].percentile((objective or whole).percentile),
        "over_share": over,
        "verdict": objective and _verdict_of(over, objective),
    }
