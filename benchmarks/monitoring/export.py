"""A monitor's alerts as a rule file for Prometheus, or as a PrometheusRule for its Kubernetes operator."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from benchmarks.engines.base import Names
from benchmarks.errors import BadInput
from benchmarks.monitoring.buckets import FLAG_ADVICE, inside_buckets, next_bound
from benchmarks.monitoring.compliance import BURN_WINDOWS_S, BURNS, fewest_late
from benchmarks.monitoring.histograms import can_show
from benchmarks.monitoring.rules import Rule
from benchmarks.monitoring.wording import format_window
from benchmarks.slo import POOLED, Objective, Slo

_PATIENCE = "2m"
_HEADING = "# Written by tailtuner. It needs Prometheus 2.42 or later."
_WORD = r"[A-Za-z0-9](?:[A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_DNS_PART = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_LABEL = re.compile(rf"((?:(?=[^/]{{1,253}}/){_DNS_PART}(?:\.{_DNS_PART})*/)?{_WORD})=({_WORD}|)")  # Kubernetes's.


class Exposed(NamedTuple):
    name: str
    bounds: Sequence[float]
    older_names: Sequence[str] = ()
    usual_bounds: Sequence[float] = ()


class Watched(NamedTuple):
    number: int
    target: str
    selector: str
    slo: Slo
    rules: Sequence[Rule]
    histograms: Mapping[str, Exposed]
    counts: Names = {}  # The engine's gauges and outcomes.
    link: str = ""  # To the target's page.
    buckets_flag: str = ""


def rule_file(monitors: Sequence[Watched]) -> str:
    groups = (line for each in monitors for line in _group(each))
    return "\n".join([_HEADING, "groups:" if monitors else "groups: []", *groups]) + "\n"


def prometheus_rules(monitors: Sequence[Watched], labels: Iterable[str]) -> str:
    """One resource for each target. Its number names it, so that a renamed target's replaces the old one."""
    lines, selected_by = [_HEADING], {"app.kubernetes.io/part-of": "tailtuner"} | dict(_parse_labels(labels))
    for each in monitors:
        lines += ["---", "apiVersion: monitoring.coreos.com/v1", "kind: PrometheusRule", "metadata:"]
        lines += [f"  name: tailtuner-target-{each.number}", f"  labels: {_quoted(selected_by)}"]
        lines += [f"  annotations: {_quoted({'tailtuner/target': each.target})}", "spec:", "  groups:"]
        lines += (f"  {line}" for line in _group(each))
    return "\n".join(lines) + "\n"


def _parse_labels(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    for text in " ".join(texts).replace(",", " ").split():
        if not (match := _LABEL.fullmatch(text)):
            remedy = "Write NAME=VALUE, each of up to 63 letters and digits, with . _ or - inside: release=monitoring."
            raise BadInput(f"{text!r} is not a Kubernetes label. {remedy}", field="label")
        yield match[1], match[2]


def _group(watched: Watched) -> Iterator[str]:
    """Every value is written as JSON, which is YAML too, and so stays text."""
    objectives = dict.fromkeys([*watched.slo, *(rule.objective for rule in watched.rules)])
    bounds = {metric: each.bounds for metric, each in watched.histograms.items()}
    for each in (each for each in objectives if not can_show(each, bounds)):
        yield f"  # No rule for {each}, which the server's metrics cannot show."
    for each in inside_buckets(objectives, bounds):
        yield f"  # The limit of {each} is inside a bucket, whose {each.unit} count as on time."
    if watched.buckets_flag:
        yield f"  # {FLAG_ADVICE} {watched.buckets_flag}"
    yield from (f"  - name: tailtuner-{watched.number}", "    rules:")
    for rule in _rules(watched):
        first, *others = (f"{name}: {_quoted(value)}" for name, value in rule.items())
        yield from (f"      - {first}", *(f"        {field}" for field in others))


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
    exposed, window = watched.histograms[objective.metric], format_window(window_s)
    names = [exposed.name, *exposed.older_names]

    def total(names: Sequence[str]) -> str:
        each = [f"increase({name}_count{{{watched.selector}}}[{window}])" for name in names]
        return f"sum({' or '.join(each)})"  # A server with both names counts once.

    within = (_within(name, watched.selector, exposed, objective.limit_s, window) for name in names)
    every, in_time = total(names), f"sum({' or '.join(within)})"
    labels = _own_labels(watched) | {"objective": str(objective), "window": window}
    unseen, mistaken = _failures(watched, objective.metric, window)
    yield {"record": "tailtuner:unseen_requests", "expr": unseen, "labels": labels}
    good = f"clamp_min({in_time} - {mistaken}, 0)"
    if objective.metric == POOLED:  # As `in_requests` weighs them.
        gaps, finished = every, total([watched.histograms["e2e"].name])
        every = f"clamp_min({finished}, scalar(clamp_max({gaps}, 1)))"
        good = f"clamp_min({every} - {mistaken}, 0) * (1 - ({gaps} - {in_time}) / clamp_min({gaps}, 1))"
    every_one = f"({every} + scalar({_series('unseen_requests', watched, objective, window_s)}))"
    yield {"record": "tailtuner:late_requests", "expr": f"{every_one} - {good}", "labels": labels}
    share = f"{_series('late_requests', watched, objective, window_s)} / on() group_left() {every_one}"
    yield {"record": "tailtuner:late_share", "expr": share, "labels": labels}


def _within(name: str, selector: str, exposed: Exposed, limit_s: float, window: str) -> str:
    """Each replica's count, by the lowest bound from the limit up that it had throughout the window.

    A restart can change its buckets, and a bound that is missing for a time would make that time's requests late.
    """
    bounds = {limit_s, *(next_bound(each, limit_s) for each in (exposed.bounds, exposed.usual_bounds))} - {math.inf}
    # Servers and releases of Prometheus differ on whether a whole number ends in ".0".
    spelled = dict.fromkeys(re.escape(f"{each:.12g}") + r"(\.0)?" * (each % 1 == 0) for each in sorted(bounds))
    buckets = rf"{name}_bucket{{{selector},le=~`{'|'.join(spelled)}|\+Inf`}}[{window}]"
    readings = f"count_over_time({name}_count{{{selector}}}[{window}])"
    throughout = f"count_over_time({buckets}) == ignoring(le) group_left() {readings}"
    return f"min without(le) (increase({buckets}) and {throughout})"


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
        "annotations": {"summary": "{{ $labels.target }} " + summary, "link": watched.link.replace("{{", "{{ `{{` }}")},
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
