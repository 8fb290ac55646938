"""A run as pages, factsheets and scripts see it."""

from typing import Any

from benchmarks.slo import METRIC_LABELS, Slo
from console.runs.models import Run


def report_json(run: Run) -> dict[str, Any] | None:
    return run.report and {"run": run.pk} | run.report | {"server": run.server}


def listing_json(run: Run) -> dict[str, Any]:
    report = run.report or {}
    return {
        "run": run.pk,
        "state": run.state,
        "study": run.study_id,
        "target": run.spec.label,
        "source": "simulated" if run.simulated else "measured",
        "load": run.load_text,
        "created_at": run.created_at.isoformat(),
        "error": run.error or None,
    } | {key: report.get(key) for key in ("verdict", "requests", "e2e_ms", "throughput_rps", "goodput_rps")}


def latency_rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    """e2e per token is shown only where an objective uses it."""
    metrics = dict.fromkeys(["ttft", "tpot", "e2e", *(objective["metric"] for objective in report["objectives"])])
    return [{"metric": metric, "label": METRIC_LABELS[metric], "figures": report[f"{metric}_ms"]} for metric in metrics]


def chart_settings(slo: Slo) -> dict[str, Any]:
    """A latency chart for each metric that the SLO limits, with its lines."""
    metrics = dict.fromkeys(objective.metric for objective in slo) or ("e2e", "ttft")
    return {
        "has_slo": bool(slo),
        "objectives": [{"label": each.label, "ms": each.limit_s * 1000} for each in slo],
        "metrics": [
            {
                "metric": metric,
                "label": METRIC_LABELS[metric],
                "limits": [{"label": each.label, "ms": each.limit_s * 1000} for each in slo if each.metric == metric],
            }
            for metric in metrics
        ],
    }
