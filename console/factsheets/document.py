"""A factsheet's content, apart from any format in which it is shown."""

from dataclasses import dataclass
from typing import Any

from benchmarks.engines.knobs import engine_part, format_knobs
from benchmarks.reports.wording import headline, why_inconclusive
from console.runs.models import Run
from console.runs.presenting import latency_rows, scenario_facts

_NOT_STATED = "not stated"


@dataclass(frozen=True, kw_only=True)
class Factsheet:
    model: str
    simulated: bool
    headline: str
    caveat: str
    facts: list[tuple[str, str]]
    latency_rows: list[dict[str, Any]]
    report: dict[str, Any]
    warnings: list[dict[str, str]]


def run_factsheet(run: Run) -> Factsheet:
    assert run.report
    facts = [
        *(scenario_facts(run.report) if run.scenario else _server_facts(run)),
        ("Workload", run.workload_text),
        ("Load", run.load_text),
        ("Imported" if run.imported_from else "Date", f"{run.started_at or run.created_at:%Y-%m-%d %H:%M} UTC"),
    ]
    findings = run.study.findings if run.study and not run.study.is_sweep else None
    return Factsheet(
        model=(run.server or {}).get("model", _NOT_STATED),
        simulated=run.simulated,
        headline=headline(run.report),
        caveat=why_inconclusive(run.report),
        facts=facts,
        latency_rows=latency_rows(run.report),
        report=run.report,
        warnings=run.report["warnings"] + (findings["warnings"] if findings and findings["best"] == run.number else []),
    )


def _server_facts(run: Run) -> list[tuple[str, str]]:
    server, spec = run.server or {}, run.spec
    model, source = server.get("model", _NOT_STATED), server.get("model_source")
    settings = server.get("settings", {}) | (run.launched_knobs or engine_part(run.knobs))
    unknown_settings = "the engine's defaults" if spec.command else "not disclosed by the server"
    context = server.get("context_tokens")
    return [
        ("Model", f"{model} ({source})" if source and source != model else model),
        ("Engine", f"{server.get('engine', '')} {server.get('version', '')}".strip() or "not recognised"),
        ("Context length", f"{context:,} tokens" if context else "not disclosed by the server"),
        ("Hardware", "none: the server is simulated" if run.simulated else spec.hardware or _NOT_STATED),
        ("Settings", format_knobs(settings) or unknown_settings),
    ]
