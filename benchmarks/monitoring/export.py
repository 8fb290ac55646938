"""A monitor's alerts as a rule file for Prometheus."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from benchmarks.engines.base import Names
from benchmarks.monitoring.compliance import BURN_WINDOWS_S, BURNS, fewest_late
from benchmarks.monitoring.histograms import can_show
from benchmarks.monitoring.rules import Rule
from benchmarks.monitoring.wording import format_window
from benchmarks.slo import POOLED, Objective, Slo

_PATIENCE = "2m"


class Exposed(NamedTuple):
    name: str
    bounds: Sequence[float]
    older_names: Sequence[str] = ()


class Watched(NamedTuple):
    number: int
    target: str
    selector: str
    slo: Slo
    rules: Sequence[Rule]
    histograms: Mapping[str, Exposed]
    counts: Names = {}  # The engine's gauges and outcomes.


def rule_file(monitors: Sequence[Watched]) -> str:
    """Every value is written as JSON, which is YAML too, and so stays text."""
    lines = ["# Written by tailtuner. It needs Prometheus 2.42 or later.", "groups:" if monitors else "groups: []"]
    for each in monitors:
        objectives = dict.fromkeys([*each.slo, *(rule.objective for rule in each.rules)])
        unseen = (objective for objective in objectives if not can_show(objective, each.histograms))
        lines += [f"  # No rule for {objective}, which the server's metrics cannot show." for objective in unseen]
        lines += [f"  - name: tailtuner-{each.number}", "    rules:"]
        for rule in _rules(each):
            fields = [f"{name}: {_quoted(value)}" for name, value in rule.items()]
            lines += [f"      - {fields[0]}", *(f"        {field}" for field in fields[1:])]
    return "\n".join(lines) + "\n"


def next_bound(bounds: Sequence[float], limit_s: float) -> float | None:
    """Only requests beyond it are surely late."""
    return next((bound for bound in sorted(bounds) if limit_s - 1e-9 <= bound < float("inf")), None)


def _rules(watched: Watched) -> Iterator[dict[str, Any]]:
    slo = [objective for objective in watched.slo if can_show(objective, watched.histograms)]
    rules = [rule for rule in watched.rules if can_show(rule.objective, watched.histograms)]
    windows = [(objective, window_s) for objective in slo for window_s in BURN_WINDOWS_S]
    for objective, window_s in dict.fromkeys([*windows, *((rule.objective, rule.over_s) for rule in rules)]):
        yield from _recordings(watched, objective, window_s)
    for objective in slo:
        for severity in ("page", "ticket"):
            expression = " or ".join(_burning(watched, objective, severity))
            summary = f"is spending its error budget for {objective} too fast"
            yield _alert(watched, "BudgetBurn", expression, severity, summary, {"objective": str(objective)})
    for rule in rules:
        expression = f"{_series('late_share', watched, rule.objective, rule.over_s)} > {rule.objective.allowed_share}"
        alert = _alert(watched, "Latency", expression, rule.severity, rule.condition, {"rule": rule.condition})
        yield alert | dict.fromkeys(("for", "keep_firing_for"), format_window(rule.for_s))
    counted = f"count({watched.histograms['e2e'].name}_count{{{watched.selector}}}) or vector(0)"
    yield {"record": "tailtuner:series", "expr": counted, "labels": _own_labels(watched)}
    silent = f'tailtuner:series{{target_id="{watched.number}"}} == 0'
    silent += " unless on(target) tailtuner_target_restarting == 1"  # Absent while the console is down, so that pages.
    yield _alert(watched, "NoData", silent, "page", "has no metrics", {}) | {"for": _PATIENCE, "keep_firing_for": "0s"}


def _recordings(watched: Watched, objective: Objective, window_s: float) -> Iterator[dict[str, Any]]:
    (name, bounds, older_names), window = watched.histograms[objective.metric], format_window(window_s)
    bound = next_bound(bounds, objective.limit_s)
    # Servers and releases of Prometheus differ on whether a whole number ends in ".0".
    spelled = r"\+Inf" if bound is None else re.escape(f"{bound:.12g}") + (r"(\.0)?" if bound % 1 == 0 else "")

    def total(names: Sequence[str], part: str, matchers: str = "") -> str:
        each = [f"increase({name}_{part}{{{watched.selector}{matchers}}}[{window}])" for name in names]
        return f"sum({' or '.join(each)})"  # A server with both names counts once.

    every, in_time = total([name, *older_names], "count"), total([name, *older_names], "bucket", f",le=~`{spelled}`")
    labels = _own_labels(watched) | {"objective": str(objective), "window": window}
    unseen, mistaken = _failures(watched, objective.metric, window)
    yield {"record": "tailtuner:unseen_requests", "expr": unseen, "labels": labels}
    good = f"clamp_min({in_time} - {mistaken}, 0)"
    if objective.metric == POOLED:  # As `in_requests` weighs them.
        gaps, finished = every, total([watched.histograms["e2e"].name], "count")
        every = f"clamp_min({finished}, scalar(clamp_max({gaps}, 1)))"
        good = f"clamp_min({every} - {mistaken}, 0) * (1 - ({gaps} - {in_time}) / clamp_min({gaps}, 1))"
    every_one = f"({every} + scalar({_series('unseen_requests', watched, objective, window_s)}))"
    yield {"record": "tailtuner:late_requests", "expr": f"{every_one} - {good}", "labels": labels}
    share = f"{_series('late_requests', watched, objective, window_s)} / on() group_left() {every_one}"
    yield {"record": "tailtuner:late_share", "expr": share, "labels": labels}


def _failures(watched: Watched, metric: str, window: str) -> tuple[str, str]:
    """Those that its histogram leaves out, and those that it takes for successes, as in `count_failures`."""
    e2e = watched.histograms["e2e"].name + "_count"
    counts = {key: names[0] for key, names in watched.counts.items()} | {"finished": e2e}

    def total(key: str, function: str = "increase") -> str:
        if key not in counts:
            return "vector(0)"
        name, _, matchers = counts[key].removesuffix("}").partition("{")
        series = f"{name}{{{','.join(filter(None, [watched.selector, matchers]))}}}"
        of_servers = f"and on(job, instance) {e2e}{{{watched.selector}}}"  # Other programs use these names too.
        return f"(sum({function}({series}[{window}]) {of_servers}) or vector(0))"

    ended, least = f"{total('answered')} + {total('refused')}", ["vector(0)", f"{total('refused')} - {total('broken')}"]
    if metric == "e2e" and "answered" in counts:
        # Twice what was inside, since Prometheus extrapolates an increase.
        inside = f"2 * ({total('running', 'max_over_time')} + {total('waiting', 'max_over_time')})"
        least += [f"{ended} - {total('finished')}", f"{total('started')} - {total('finished')} - {inside}"]
    if metric == "ttft" and "answered" in counts:
        unstarted = f"{ended} - {total('started')} + {total('running', 'delta')}"
        least += [f"clamp_max({unstarted}, scalar({ended} - {total('finished')}))"]
    unseen = reduce(lambda most, each: f"clamp_min({each}, scalar({most}))", least)
    return unseen, f"({total('broken')} + {total('aborted')})" if metric == "e2e" else total("broken")


def _burning(watched: Watched, objective: Objective, severity: str) -> Iterator[str]:
    for burn in (each for each in BURNS if each.severity == severity):
        long, short = (_series("late_share", watched, objective, each) for each in (burn.long_s, burn.short_s))
        share, late = f"{burn.late_share(objective):.9g}", _series("late_requests", watched, objective, burn.long_s)
        yield f"({long} > {share} and on() {short} > {share} and on() {late} >= {fewest_late(objective)})"


def _alert(
    watched: Watched, name: str, expression: str, severity: str, summary: str, labels: dict[str, str]
) -> dict[str, Any]:
    """An alert's own labels are templates, so the target's name comes from the series."""
    return {
        "alert": f"Tailtuner{name}",
        "expr": f"max by (target) ({expression})",
        "keep_firing_for": _PATIENCE,
        "labels": {"severity": severity, "target_id": str(watched.number)} | labels,
        "annotations": {"summary": "{{ $labels.target }} " + summary},
    }


def _series(name: str, watched: Watched, objective: Objective, window_s: float) -> str:
    window = format_window(window_s)
    return f'tailtuner:{name}{{target_id="{watched.number}",objective="{objective}",window="{window}"}}'


def _own_labels(watched: Watched) -> dict[str, str]:
    return {"target": watched.target, "target_id": str(watched.number)}


def _quoted(value: Any) -> str:
    """YAML has no surrogate pairs, and takes some characters for line breaks."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)
