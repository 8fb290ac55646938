"""A what-if's answer as pages, terminals and scripts see it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks.reports.footprint import format_figure
from benchmarks.reports.wording import VERDICT_MARKS, format_rate, headline
from benchmarks.units import format_money, format_ms, format_share
from console.runs.summaries import report_json
from console.whatif.models import WhatIf

_MOST_COLUMNS = 6
_PLAN_VERDICTS = {"found": "met", "impossible": "missed", "inconclusive": "inconclusive", "stopped": "inconclusive"}
_BUSY = 0.9  # A measured server is seldom idle for more than the rest of the time.


@dataclass(frozen=True)
class AnswerRow:
    label: str
    verdict: str | None
    cells: list[str]
    note: str = ""  # On the verdict.
    stands_out: bool = False


@dataclass(frozen=True, kw_only=True)
class AnswerTable:
    subject: str
    headings: list[str]
    rows: list[AnswerRow]

    @property
    def has_verdicts(self) -> bool:
        return any(row.verdict for row in self.rows)

    def parts(self) -> list["AnswerTable"]:
        """Narrow enough for a page or a terminal. The verdicts are in the first."""
        if len(self.headings) <= _MOST_COLUMNS + 1:
            return [self]
        rest = [AnswerRow(label=row.label, verdict=None, cells=row.cells[_MOST_COLUMNS:]) for row in self.rows]
        first = [replace(row, cells=row.cells[:_MOST_COLUMNS]) for row in self.rows]
        return [
            replace(self, headings=self.headings[:_MOST_COLUMNS], rows=first),
            *replace(self, headings=self.headings[_MOST_COLUMNS:], rows=rest).parts(),
        ]


def verdict_of(what_if: WhatIf) -> str | None:
    """An experiment has none: some of its variants are meant to miss."""
    if what_if.plan:
        return _PLAN_VERDICTS[what_if.plan["outcome"]]
    return (what_if.run.report or {})["verdict"] if what_if.run else None


def summary_of(what_if: WhatIf) -> str:
    if what_if.findings:
        return next(iter(what_if.findings["reading"]), "")
    if what_if.plan:
        mark = VERDICT_MARKS[_PLAN_VERDICTS[what_if.plan["outcome"]]]
        return f"{mark} Capacity plan (simulated): {what_if.plan['headline']}"
    return headline(what_if.run.report or {}) if what_if.run else ""


def answer_json(what_if: WhatIf) -> dict[str, Any]:
    """A run's report, where there is a run."""
    report = (what_if.run and report_json(what_if.run)) or {}
    answer = {"run": None, "source": "simulated", "twin": what_if.twin} | report
    answer |= {"what_if": what_if.pk, "state": what_if.state, "verdict": verdict_of(what_if)}
    answer["warnings"] = warnings_of(what_if)
    if what_if.findings:
        return answer | {"experiment": what_if.findings}
    return answer | ({"capacity": what_if.plan} if what_if.plan else {})


def warnings_of(what_if: WhatIf) -> list[dict[str, str]]:
    parts = (what_if.findings, what_if.plan, what_if.run and what_if.run.report)
    warnings = [warning for part in parts if part for warning in part["warnings"]]
    return [warning for place, warning in enumerate(warnings) if warning not in warnings[:place]]


def plan_facts(plan: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Labels, figures, and what each figure means."""
    if not plan["replicas"]:
        return []
    in_sessions = plan.get("rate_unit") == "sessions/s"
    offered, most = (format_rate(plan[name], in_sessions=in_sessions) for name in ("offered_rps", "capacity_rps"))
    spare, money = plan.get("spare_replicas", 0), partial(format_money, currency=plan.get("currency", ""))
    replicas = f"{plan['replicas']:,}" + f" + {spare:,} spare" * bool(spare)
    facts = [("Replicas", replicas, f"for a mean of {offered}")]
    if gpus := plan.get("gpus"):
        each = f"at {gpus['per_replica']} × {gpus['model'] or 'GPU'} a replica"
        pool = ", with the fallback pool" if gpus["count"] > (plan["replicas"] + spare) * gpus["per_replica"] else ""
        facts.append(("GPUs", f"{gpus['count']:,}", each + pool))
    if plan["headroom"] is not None:
        facts.append(("Headroom", f"{int(plan['headroom'] * 100):,}%", f"up to {most}"))
    if cost := plan["cost"]:
        output, total = (money(cost[f"per_million_{which}_tokens"]) for which in ("output", "total"))
        facts.append(
            ("Cost", money(cost["per_hour"]), f"an hour, at {money(cost['price_per_replica_hour'])} a replica")
        )
        facts.append(("Token cost", output, f"per million output tokens; {total} counting prompts"))
    utilisation = next((each["utilisation"] for each in plan["tried"] if each["replicas"] == plan["replicas"]), None)
    return facts + _footprint_tiles(plan.get("footprint"), utilisation)


def plan_table(plan: dict[str, Any]) -> AnswerTable:
    rows = []
    for each in plan["tried"]:
        cells = [*map(format_ms, each["values_ms"]), format_share(each["attainment"])]
        cells += [format_rate(each["goodput_rps"]), format_share(each["utilisation"])]
        is_chosen = each["replicas"] == plan["replicas"]
        rows.append(AnswerRow(f"{each['replicas']:,}", each["verdict"], cells, each["reason"], stands_out=is_chosen))
    headings = [*plan["objectives"], "Attainment", "Goodput", "Time busy"]
    return AnswerTable(subject="Replicas", headings=headings, rows=rows)


def plan_charts(plan: dict[str, Any]) -> list[dict[str, Any]]:
    """In the shape of an experiment's."""
    replicas = [each["replicas"] for each in plan["tried"]]
    return [
        {
            "title": f"{label} against replicas",
            "kind": "line",
            "x_title": "replicas",
            "y_title": "ms",
            "log_x": replicas[-1] > 16 * replicas[0],
            "log_y": True,
            "series": [{"name": label, "x": replicas, "y": [each["values_ms"][place] for each in plan["tried"]]}],
            "slo_lines": [{"label": f"SLO: {label} ≤ {format_ms(limit_ms)}", "y": limit_ms}],
        }
        for place, (label, limit_ms) in enumerate(zip(plan["objectives"], plan["limits_ms"], strict=True))
        if len(replicas) > 1
    ]


def findings_table(findings: dict[str, Any]) -> AnswerTable:
    columns = findings["table"]["columns"]
    units = [column["unit"] for column in columns]
    rows = [
        AnswerRow(row["variant"], row["verdict"], [_cell(*pair) for pair in zip(row["values"], units, strict=True)])
        for row in findings["table"]["rows"]
    ]
    return AnswerTable(subject="Variant", headings=[column["label"] for column in columns], rows=rows)


def _footprint_tiles(footprint: dict[str, Any] | None, utilisation: float | None) -> list[tuple[str, str, str]]:
    if not footprint:
        return [("Power and carbon", "not measured", "since they need a twin fitted to runs that had a power meter")]
    drawn = "simulated" if footprint["simulated"] else "metered"
    idling = f"; busy {utilisation:.0%} of the time, they may draw less" if utilisation and utilisation < _BUSY else ""
    power = ("GPU power", f"{_range(footprint['watts'])} W", f"if each draws as {drawn} in the twin's runs{idling}")
    if footprint["g_per_hour"] is None:
        return [power, ("Carbon", "not known", "since the target has no grid intensity")]
    cooling = f"PUE {footprint['pue']:g}" if footprint["pue"] else "no cooling"
    inputs = f"CO2e an hour for the GPUs alone, at {footprint['grid_g_per_kwh']:g} g/kWh and {cooling}"
    return [power, ("Carbon", f"{_range(footprint['g_per_hour'])} g", inputs)]


def _range(ends: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(format_figure, ends)))


def _cell(value: float | None, unit: str) -> str:
    if unit == "ms":
        return format_ms(value)
    if unit == "req/s":
        return format_rate(value)
    if value is None:
        return "no data"
    if unit == "%":  # Rounding must hide neither a rare violation nor a rare miss.
        return "<0.01%" if 0 < value < 0.01 else ">99.99%" if 99.99 < value < 100 else f"{round(value, 2):g}%"
    return f"{_figure(value)} {unit}".strip()


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
