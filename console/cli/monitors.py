"""`tailtuner monitor`. Workers do the reading, so these only set monitors up and show what is stored."""

import time
from argparse import Namespace
from typing import Any

from benchmarks.monitoring.wording import format_budget, format_latency, format_seconds, format_shares
from console.cli import output
from console.cli.terminal import BY_VERDICT, terminal
from console.dashboard.glances import glances
from console.jobs.queues import DEFAULT_QUEUE
from console.jobs.workers import live_workers
from console.monitoring import services, summaries
from console.monitoring.models import Monitor, State
from console.monitoring.prometheus import export_rules, metrics_token
from console.slos.models import slo_named, stored_slo_alone
from console.targets.selectors import target_named


def set_up(options: Namespace) -> None:
    target = target_named(options.name)
    monitor = services.save_monitor(
        target,
        slo=stored_slo_alone(options.slo) or (list(map(str, slo_named(options.slo))) if options.slo else None),
        source=options.source,
        prometheus_url=options.prometheus,
        prometheus_token=terminal().variables().get("TAILTUNER_PROMETHEUS_TOKEN") if options.prometheus else None,
        selector=options.labels,
        probe=options.probe,
        rules=options.rule,
        stages=options.stage,
        composite=options.composite,
    )
    if options.json:
        flag = summaries.buckets_advice(monitor)[1] or None
        return output.print_json(
            {"target": target.name, "settings": services.settings_of(monitor), "buckets_flag": flag}
        )
    output.say(f"{target} is monitored against {', '.join(map(str, monitor.slo))}.")
    _say_caveats(monitor, {"now": None})
    if not live_workers(target.queue or DEFAULT_QUEUE):
        output.say(f"Nothing reads it until a worker runs {monitor.reader_needed}, as in: tailtuner up", "yellow")


def listing(options: Namespace) -> None:
    watched = [each for each in glances(lambda status: status.as_shown(time.time())) if each.assessment]
    as_json = {"monitors": [{"target": each.name} | (each.assessment or {}) for each in watched]}
    headings = ["Target", "Real traffic", "Alert", "Budget left", "p99", "Goodput"]
    rows = ([each.name, each.verdict, each.alert, each.budget, each.p99, each.goodput] for each in watched)
    none = "No target is monitored. Start with: tailtuner monitor set NAME --slo 'e2e:p99<=2s'"
    output.answer_with_table(options, as_json, headings, rows, if_empty=none, text_columns=3)


def status(options: Namespace) -> int:
    monitor = services.monitor_named(options.name)
    assessment = summaries.monitor_json(monitor)
    verdict = assessment["verdict"]
    if options.json:
        output.print_json(assessment)
        return BY_VERDICT[verdict]
    output.say_verdict(summaries.headline(assessment), verdict)
    unread = "" if assessment["state"] != State.NO_DATA else f"It is read by a worker {monitor.reader_needed}."
    for line in filter(None, [assessment["problem"] or unread, assessment["frozen_because"]]):
        output.say(line, "yellow")
    output.print_facts(_facts(assessment))
    _say_caveats(monitor, assessment)
    return BY_VERDICT[verdict]


def remove(options: Namespace) -> None:
    services.monitor_named(options.name).delete()
    output.answer(options, {"removed": options.name}, f"{options.name} is no longer monitored.")


def rules(options: Namespace) -> None:
    named = [services.monitor_named(name) for name in dict.fromkeys(options.names)]
    monitors = named or Monitor.objects.select_related("status", "target__server")
    output.write(export_rules(monitors, options.format, options.label or ()))


def token(options: Namespace) -> None:
    output.write(metrics_token() + "\n")


def _say_caveats(monitor: Monitor, assessment: dict[str, Any]) -> None:
    for line in summaries.caveats(monitor, assessment):
        output.say(line, "dim")
    advice, flag = summaries.buckets_advice(monitor)
    if flag:
        output.say(f"{advice}\n  {flag}")


def _facts(assessment: dict[str, Any]) -> list[tuple[str, str]]:
    facts = [(each["severity"].capitalize(), each["title"]) for each in assessment["alerts"]]
    for each in (assessment["period"] or {}).get("objectives", []):
        figures = f"attainment {format_shares(each['attainment'])}, budget left {format_budget(each['budget_left'])}"
        facts.append(("Budget", f"{each['spec']}: {figures}"))
    if not (now := assessment["now"]):
        return facts
    for stage in now["stages"]:
        tail = f"mean {format_seconds(stage['mean_s'])}, p{stage['percentile']:g} {format_latency(stage['value_s'])}"
        budget = f", budget {format_seconds(stage['budget_s'])} {stage['verdict']}" if stage["budget_s"] else ""
        facts.append(("Stage", f"{stage['name']}: {tail}{budget}"))
    if whole := now["composite"]:
        facts.append(("Composite", f"{whole['spec']} {whole['verdict']}, late {format_shares(whole['late_share'])}"))
    if now["replicas_needed"]:
        facts.append(("Replicas", f"{now['replicas_needed']} needed, by study {assessment['tuning']['study']}"))
    return facts + [("Drift", line) for line in now["drifts"] or []]
