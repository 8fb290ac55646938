"""A run in words and as JSON, for pages, factsheets and scripts."""

from collections.abc import Callable
from typing import Any

import msgspec

from benchmarks.engines.knobs import format_knobs
from benchmarks.reports.comparison import load_work, workload_work
from benchmarks.reports.footprint import Carbon, Cost, carbon_of, cost_of, format_figure
from benchmarks.slo import METRIC_LABELS, Slo
from benchmarks.units import format_money, format_ms, format_share
from console.jobs.target_spec import format_hardware
from console.runs.models import Run

USUAL_METRICS = ("ttft", "tpot", "itl", "max_itl", "e2e")
TURN_HEADINGS = ["Turn", "Requests", "Mean prompt tokens", "p50 TTFT", "p99 TTFT"]
_NOT_IN_EVERY_REPORT = ("itl_ms", "max_itl_ms", "stalls", "sessions", "prefix_cache")  # The first release had none.
_LENGTHS = {
    "true": "true: the policies know each reply's length beforehand, which no real server does",
    "predicted": "predicted: the policies go by a guess of each reply's length",
}
_POLICY_COUNTS = {
    "hedges": "Hedges",
    "retries": "Retries",
    "spilled": "Spilled over",
    "degraded": "Degraded",
    "stragglers": "Stragglers moved",
    "final_limit": "Limit at the end",
}


def report_json(run: Run) -> dict[str, Any] | None:
    if not run.report:
        return None
    carbon, cost = map(msgspec.to_builtins, carbon_and_cost(run))
    steady = msgspec.structs.replace(run.load, duration_s=None, requests=None, warmup_s=0, workers=1)
    asked = {
        "load": steady.describe(sessions=run.workload.has_sessions),
        "workload": run.workload_text,
        "is_timed": run.load.is_timed,
        "work": work_of(run),
    }
    added = {"carbon": carbon, "cost": cost, "server": run.server, "asked": asked}
    # A simulated fleet's GPUs are in its capacity plan.
    added |= {"gpus": None if run.scenario else run.gpus, "gpu_model": run.spec.gpu_model or None}
    return {"run": run.pk} | run.report | {key: run.report.get(key) for key in _NOT_IN_EVERY_REPORT} | added


def deployment_rows(reports: list[dict[str, Any]]) -> list[list[str]]:
    """What served each, from `report_json`. A row begins with its label, and one that none of them has is left out."""

    def facts(report: dict[str, Any]) -> dict[str, str]:
        server, cost = report.get("server") or {}, report.get("cost")
        return {
            "Version": " ".join(filter(None, (server.get("engine"), server.get("version")))),
            "GPUs": format_hardware(report.get("gpus"), report.get("gpu_model") or ""),
            "Price per hour": format_money(cost["price_per_hour"], cost["currency"]) if cost else "",
        }

    columns = list(map(facts, reports))
    labels = (label for label in columns[0] if any(column[label] for column in columns))
    return [[label, *(column[label] or "not known" for column in columns)] for label in labels]


def work_of(run: Run) -> dict[str, dict[str, Any] | None]:
    """What must be equal for a fair comparison. An import's workload is only the range of its lengths."""
    return {"workload": None if run.imported_from else workload_work(run.workload), "load": load_work(run.load)}


def carbon_and_cost(run: Run) -> tuple[Carbon | None, Cost | None]:
    """From the inputs that its target had when it ran."""
    assert run.report
    spec = run.spec
    return (
        carbon_of(run.report, grid_g_per_kwh=spec.grid_g_per_kwh, pue=spec.pue),
        cost_of(run.report, price_per_hour=run.price_per_hour, currency=spec.currency),
    )


def listing_json(run: Run) -> dict[str, Any]:
    report = run.report or {}
    return {
        "run": run.pk,
        "state": run.state,
        "study": run.study_id,
        "target": run.spec.label,
        "source": run.source,
        "load": run.load_text,
        "created_at": run.created_at.isoformat(),
        "error": run.error or None,
        "records_expired_at": run.records_expired_at and run.records_expired_at.isoformat(),
    } | {key: report.get(key) for key in ("verdict", "requests", "e2e_ms", "throughput_rps", "goodput_rps")}


def metric_heading(metric: str) -> str:
    return METRIC_LABELS[metric].replace("longest", "Longest")


def latency_rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    """e2e per token is shown only where an objective uses it. `absent` stands for figures that are missing."""
    metrics = dict.fromkeys([*USUAL_METRICS, *(objective["metric"] for objective in report["objectives"])])
    absent = "not measured" if report["requests"]["ok"] else "no data"
    return [
        {"metric": metric, "label": metric_heading(metric), "figures": report.get(f"{metric}_ms"), "absent": absent}
        for metric in metrics
    ]


def traffic_facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    facts = []
    if sessions := report.get("sessions"):
        ends = f"{sessions['completed']:,} were completed and {sessions['failed']:,} failed"
        facts.append(("Sessions", f"{sessions['started']:,} began in the window, of which {ends}."))
    if (cache := report.get("prefix_cache")) and (cache["hit_rate"] or cache["reusable_share"] or sessions):
        text = "The server reports no hit rate"
        if cache["hit_rate"] is not None:
            scope = ", over all the server's traffic" * (cache["hit_rate_source"] == "server_metrics")
            text = f"Hit rate {format_share(cache['hit_rate'])} of prompt tokens{scope}"
        if cache["reusable_share"] is not None:
            text += f"; {format_share(cache['reusable_share'])} were reusable"
        elif least := cache.get("least_reusable_share"):
            text += f"; at least {format_share(least)} were reusable"
        if cache["reachable_share"] is not None:
            text += f", or {format_share(cache['reachable_share'])} in whole blocks of {cache['block_tokens']:,}"
        facts.append(("Prefix cache", f"{text}."))
    return facts


def turn_rows(sessions: dict[str, Any] | None) -> list[list[str]]:
    """TTFT by turn, under TURN_HEADINGS."""
    return [
        [
            " to ".join(map(str, dict.fromkeys([row["turn"], row["last_turn"]]))),
            *(f"{row[name]:,.0f}" for name in ("count", "prompt_tokens")),
            *(format_ms(row[name]) for name in ("p50_ms", "p99_ms")),
        ]
        for row in (sessions["ttft_by_turn"] if sessions else ())
    ]


def scenario_facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    """What the simulator was asked."""
    scenario, twin = report["scenario"], report["twin"]
    fleet, lengths = scenario["fleet"], report["simulation"]["lengths"]
    knobs = [
        format_knobs({name: value}) + " (inferred)" * (name in scenario["inferred"])
        for name, value in scenario["settings"].items()
    ]
    policies = format_knobs(scenario["changed"]) or "none: each request goes at once to the least loaded replica"
    return [
        ("Engine", f"{scenario['engine']} (simulated)"),
        *([("Twin", twin["summary"])] if twin else []),
        *([("Source", source)] if (source := scenario["profile"].get("source")) else []),
        ("Knobs", ", ".join(knobs)),
        ("Replicas", f"{fleet['replicas']:,}, with {fleet['batching']} batching"),
        ("Policies", policies),
        *([("Lengths", _LENGTHS[lengths])] if lengths else []),
    ]


def prediction_facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    """Each figure of a twin or a measured profile, with its interval."""
    figures = (report.get("prediction") or {}).get("figures", {})

    def said(key: str, write: Callable[[float], str]) -> str:
        return "{} ({} to {})".format(*map(write, [figures[key]["value"], *figures[key]["interval"]]))

    facts = [
        (metric_heading(metric), ", ".join(f"{key[-6:-3]} {said(key, format_ms)}" for key in keys))
        for metric in USUAL_METRICS
        if (keys := [key for key in figures if key.startswith(f"{metric}_p")])
    ]
    others = {"throughput_rps": ("Throughput", "req/s"), "joules_per_output_token": ("Energy", "J per output token")}
    return facts + [
        (label, f"{said(key, format_figure)} {unit}") for key, (label, unit) in others.items() if key in figures
    ]


def simulation_facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    """What only a simulator can see. A policy that never acted is left out."""
    inside = report["simulation"]
    queue, batch = inside["queue_ms"] or {}, inside["batch_size_mean"]
    facts = [
        ("Queue delay", ", ".join(f"{name} {format_ms(queue.get(name))}" for name in ("mean", "p50", "p99"))),
        ("Mean batch", "no data" if batch is None else f"{batch:,.1f} requests"),
        ("Utilisation", f"{format_share(inside['utilisation'])} (the time that a replica has any work)"),
    ]
    if inside["hedges"] or inside["retries"]:
        facts.append(("Attempts", f"{inside['attempts_per_request']:.3f} for each request"))
    return facts + [(label, f"{inside[key]:,.0f}") for key, label in _POLICY_COUNTS.items() if inside[key]]


def chart_settings(slo: Slo) -> dict[str, Any]:
    """A latency chart for each metric that the SLO limits, with its lines."""
    metrics = dict.fromkeys(objective.metric for objective in slo) or ("e2e", "ttft", "itl")
    lines = {
        each: {"label": each.label, "ms": each.limit_s * 1000, "metric": each.metric, "percentile": each.percentile}
        for each in slo
    }
    charts = [
        {"metric": name, "label": METRIC_LABELS[name], "limits": [lines[each] for each in slo if each.metric == name]}
        for name in metrics
    ]
    return {"has_slo": bool(slo), "objectives": [lines[each] for each in slo], "metrics": charts}
