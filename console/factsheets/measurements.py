"""A run's report as a part of a factsheet. Every figure is copied from the report, and none is computed anew."""

from typing import Any

import msgspec

from benchmarks.reports.footprint import carbon_of, cost_of
from benchmarks.stats.intervals import share_is_lower
from console.factsheets.document import Estimate, Fairness, Group, Latency, Measurement, worst_of
from console.factsheets.inputs import Inputs
from console.runs.models import Run
from console.runs.records import records_hash
from console.runs.summaries import latency_rows
from console.studies.summaries import trial_result


def measurement_of(run: Run, inputs: Inputs) -> Measurement:
    report, curves = run.report or {}, (run.charts or {}).get("distribution", {})
    requests = report["requests"]
    ended = requests["ok"] + requests["failed"]
    findings = run.study.findings if run.study and not run.study.is_sweep else None
    warnings = list(report["warnings"])
    if findings and run.number in (findings["best"], findings.get("proved")):
        warnings += [each for each in findings["warnings"] if each["code"] != "stalls"]  # The winner's report has it.
    if run.error:
        failed = "The run failed before its end. These figures stop there."
        warnings.insert(0, {"code": "run_failed", "message": failed})
    if run.records_expired_at:
        expired = f"The records expired on {run.records_expired_at:%Y-%m-%d}, after they gave these figures."
        warnings.append({"code": "records_expired", "message": f"{expired} Only an earlier export has their hash."})
    as_reported = {name: report.get(name) for name in ("errors", "objectives", "energy", "sessions", "prefix_cache")}
    parts, types = as_reported | {"warnings": warnings}, Measurement.__annotations__
    return Measurement(
        **{name: msgspec.convert(part, types[name]) for name, part in parts.items()},
        run=run.pk,
        source=run.source,
        date=run.started_at or run.created_at,
        settings=run.settings,
        workload=run.workload_text,
        load=run.load_text,
        verdict=report["verdict"],
        window_s=report["window"]["span_s"],
        requests=requests["sent"],
        failed=requests["failed"],
        error_rate=requests["failed"] / ended if ended else None,
        latencies=[_latency(row["metric"], row["figures"], curves) for row in latency_rows(report) if row["figures"]],
        attainment=report["attainment"] if report["objectives"] else None,
        throughput_rps=_rate(report, "throughput"),
        goodput_rps=_rate(report, "goodput") if report["objectives"] else None,
        fairness=_fairness(report),
        carbon=carbon_of(report, grid_g_per_kwh=inputs.grid_g_per_kwh, pue=inputs.pue),
        cost=cost_of(report, price_per_hour=inputs.price_per_hour, currency=inputs.currency or ""),
        records_sha256=records_hash(run),
        stalls=(report.get("stalls") or {}).get("summary", ""),
        trial_result=trial_result(run)[0] if run.study else "",
    )


def _latency(metric: str, figures: dict[str, Any], curves: dict[str, Any]) -> Latency:
    curve = curves.get(metric, {"nines": [], "ms": []})
    p50, p95, p99 = (Estimate(figures[name], *figures["intervals"][name]) for name in ("p50", "p95", "p99"))
    return Latency(
        metric=metric,
        count=figures["count"],
        p50_ms=p50,
        p95_ms=p95,
        p99_ms=p99,
        p99_over_p50=p99.value / p50.value if p50.value else None,
        curve_nines=curve["nines"],
        curve_ms=curve["ms"],
    )


def _rate(report: dict[str, Any], name: str) -> Estimate | None:
    value = report[f"{name}_rps"]
    return None if value is None else Estimate(value, *report[f"{name}_interval_rps"])


def _fairness(report: dict[str, Any]) -> Fairness:
    groups = [
        Group(
            by=by,
            label=each["label"],
            count=each["count"],
            attainment=each["attainment"],
            ttft_p99_ms=each["ttft_ms"]["p99"],
            e2e_p50_ms=each["e2e_ms"]["p50"],
            e2e_p99_ms=each["e2e_ms"]["p99"],
        )
        for by, members in (report["tail"] or {}).get("groups", {}).items()
        for each in members
    ]
    worst = worst_of(groups)
    count = report["requests"]["sent"]
    exceeds_noise = worst is not None and share_is_lower(
        (round(worst.attainment * worst.count), worst.count),
        among=(round(report["attainment"] * count), count),
        looks=len(groups),
    )
    return Fairness(groups=groups, worst=worst, gap_exceeds_noise=exceeds_noise)
