"""A factsheet's first page, which stands alone."""

import msgspec

from benchmarks.engines.knobs import format_knobs
from benchmarks.reports.wording import format_interval, format_rate
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import format_ms, format_share, format_span
from console.factsheets.blocks import (
    GROUPINGS,
    NOT_MEASURED,
    NOT_STATED,
    Block,
    Cell,
    Code,
    Facts,
    Section,
    Table,
    Text,
    Tile,
    amount,
    breaking_text,
    distribution_charts,
    error_share,
    latency_cell,
    shortened,
    verdict_cell,
    worst_served,
)
from console.factsheets.document import Estimate, Factsheet, Group, Measurement
from console.runs.summaries import metric_heading, traffic_facts

MOST_NOTE_CHARS, MOST_COMMAND_CHARS, MOST_WARNINGS = 260, 420, 2


def tiles_of(sheet: Factsheet) -> list[Tile]:
    result, before = sheet.result, sheet.before
    figures, earlier = _key_figures(result), _key_figures(before) if before else {}
    rate, e2e, energy = _headline_rate(result), result.latency("e2e"), result.energy
    notes = [
        f"95%: {format_interval([rate.low, rate.high])}" if rate else "",
        f"95%: {latency_cell(e2e.p99_ms).note}" if e2e else "no request succeeded",
        f"{result.requests:,} requests were sent",
        f"±{energy.uncertainty:.0%}, {energy.source}" if energy else "no reading from a meter",
    ]
    return [
        Tile(label, figure, f"before: {earlier[label]}" if earlier else note)
        for (label, figure), note in zip(figures.items(), notes, strict=True)
    ]


def front_rows(sheet: Factsheet) -> list[list[Section]]:
    result, charts = sheet.result, distribution_charts(sheet)
    return [
        [_what(sheet)],
        [Section("Reliability", _reliability(result), [*charts[:1]])],
        [Section("Performance", _performance(sheet)), Section("Fairness", _fairness(result))],
        [Section("Sustainability and cost", _sustainability(result)), Section("Evidence", _evidence(sheet))],
    ]


def group_table(groups: list[Group], *, in_full: bool) -> Table:
    columns = {"p99 TTFT": "ttft_p99_ms", "p50 e2e": "e2e_p50_ms"} if in_full else {}
    columns["p99 e2e"] = "e2e_p99_ms"
    rows = [
        [
            Cell(f"{GROUPINGS[each.by]}: {each.label if in_full else shortened(each.label, 60)}"),
            Cell(f"{each.count:,}"),
            Cell(format_share(each.attainment)),
            *(Cell(format_ms(getattr(each, name))) for name in columns.values()),
        ]
        for each in groups
    ]
    return Table(["Group" if in_full else "Worst of each kind", "Requests", "Good", *columns], rows)


def settings_text(result: Measurement) -> str:
    return format_knobs(result.settings) or "none set by tailtuner, and none disclosed by the server"


def _headline_rate(result: Measurement) -> Estimate | None:
    return result.goodput_rps if result.objectives else result.throughput_rps


def _key_figures(result: Measurement) -> dict[str, str]:
    rate, e2e = _headline_rate(result), result.latency("e2e")
    good = {"Attainment": format_share(result.attainment)} if result.objectives else {"Errors": error_share(result)}
    return {
        "Goodput" if result.objectives else "Throughput": format_rate(rate.value if rate else None),
        "p99 e2e": format_ms(e2e.p99_ms.value if e2e else None),
        **good,
        "Energy per request": amount(result.energy.joules_per_request if result.energy else None, "J"),
    }


def _what(sheet: Factsheet) -> Section:
    subject, result = sheet.subject, sheet.result
    source = f" ({subject.model_source})" if subject.model_source else ""
    context = f", context of {subject.context_tokens:,} tokens" if subject.context_tokens else ""
    engine = f"{subject.engine or 'not recognised'} {subject.engine_version}".strip() + context
    hardware = "none: simulated" if result.source == "simulated" else subject.hardware or NOT_STATED
    server = [
        ("Model", (subject.model or NOT_STATED) + source),
        ("Revision", subject.revision or NOT_STATED),
        *(subject.simulation or [("Engine", engine)]),
        ("Hardware", hardware),
        ("Settings", settings_text(result)),
    ]
    use = [
        ("Date", f"{result.date:%Y-%m-%d %H:%M} UTC"),
        ("Workload", result.workload),
        ("Load", result.load),
        ("Intended use", subject.intended_use or NOT_STATED),
        ("Limits", subject.limits or NOT_STATED),
    ]
    left, right = (Facts([(label, shortened(text, MOST_NOTE_CHARS)) for label, text in rows]) for rows in (server, use))
    return Section("What", [left], [right])


def _reliability(result: Measurement) -> list[Block]:
    rows = [
        [
            Cell(metric_heading(each.metric)),
            *map(latency_cell, (each.p50_ms, each.p95_ms, each.p99_ms)),
            Cell(f"{each.count:,}"),
        ]
        for each in result.latencies
    ]
    kinds = ", ".join(f"{each.count:,} {each.kind}" for each in result.errors[:4])
    errors = (
        f"Error rate {error_share(result)}: {result.failed:,} of {result.requests:,} requests{kinds and f' ({kinds})'}."
    )
    if not rows:
        return [Text(errors), Text("No request succeeded, so there are no latencies.", "muted")]
    note = f"With each figure is its 95% interval, in ms. The window was {format_span(result.window_s)}."
    return [Table(["Latency", "p50", "p95", "p99", "Samples"], rows), Text(errors), Text(note, "muted")]


def _performance(sheet: Factsheet) -> list[Block]:
    result = sheet.result
    rates = [("Throughput", format_rate(result.throughput_rps.value if result.throughput_rps else None))]
    rates += traffic_facts({"prefix_cache": msgspec.to_builtins(result.prefix_cache)})
    if not result.objectives:
        return [Text("No SLO was set, so there is no verdict, attainment or goodput."), Facts(rates)]
    rows = [
        [Cell(each.label), Cell(format_ms(each.limit_ms)), Cell(format_ms(each.value_ms)), verdict_cell(each.verdict)]
        for each in result.objectives
    ]
    rate = result.goodput_rps
    goodput = f"{format_rate(rate.value)} (95%: {format_interval([rate.low, rate.high])})" if rate else "no data"
    facts = [("Attainment", format_share(result.attainment)), ("Goodput", goodput), *rates]
    return [
        Table(["Objective", "Limit", result.source.capitalize(), "Verdict"], rows),
        Facts([*facts, ("SLO breaks", breaking_text(sheet.breaking_point, in_sessions=bool(result.sessions)))]),
    ]


def _fairness(result: Measurement) -> list[Block]:
    worst = [group for by in GROUPINGS if (group := result.fairness.worst_by(by))]
    ratios = [
        f"{METRIC_LABELS[each.metric]} {each.p99_over_p50:.1f}×" for each in result.latencies if each.p99_over_p50
    ]
    return [
        Text(shortened(worst_served(result), MOST_NOTE_CHARS)),
        *([group_table(worst, in_full=False)] if worst else []),
        Facts([("p99 over p50", ", ".join(ratios) or "no data")]),
    ]


def _sustainability(result: Measurement) -> list[Block]:
    energy, carbon, cost = result.energy, result.carbon, result.cost
    rows = [("Energy", NOT_MEASURED)]
    if energy:
        rows = [
            (
                "Energy" + " (simulated)" * (energy.source == "simulated"),
                f"{amount(energy.joules_per_request, 'J')} per request, "
                f"{amount(energy.joules_per_good_request, 'J') if energy.joules_per_good_request else 'no figure'} "
                f"per good request, {amount(energy.joules_per_output_token, 'J')} per output token, "
                f"{amount(energy.wh_per_1000_requests, 'Wh')} per 1,000 requests",
            ),
            ("Power", f"{energy.mean_watts:,.0f} W ±{energy.uncertainty:.0%}; idle {amount(energy.idle_watts, 'W')}"),
        ]
    carbon_text = f"{NOT_MEASURED}: it needs {'a grid intensity' if energy else 'energy'}"
    if carbon:
        inputs = f"{carbon.grid_g_per_kwh:g} g/kWh and {f'a PUE of {carbon.pue:g}' if carbon.pue else 'no PUE'}"
        carbon_text = f"{amount(carbon.g_per_1000_requests, 'g')} CO₂e per 1,000 requests, at {inputs}"
    cost_text = f"{NOT_MEASURED}: it needs a price per hour and a measured server"
    if cost:
        cost_text = (
            f"{amount(cost.per_million_output_tokens)} per million output tokens, at {cost.price_per_hour:g} an hour"
        )
    omissions = [each.leaves_out for each in (carbon, cost) if each]
    if energy and not carbon:
        omissions.insert(0, "Energy is that of the GPUs alone, idling included.")
    facts = Facts([*rows, ("Carbon", carbon_text), ("Cost", cost_text)])
    return [facts, *([Text(" ".join(omissions), "muted")] if omissions else [])]


def _evidence(sheet: Factsheet) -> list[Block]:
    result = sheet.result
    warnings: list[Block] = [
        Text(shortened(each.message, MOST_NOTE_CHARS), "warning") for each in result.warnings[:MOST_WARNINGS]
    ]
    if more := [each.code for each in result.warnings[MOST_WARNINGS:]]:
        warnings.append(Text(f"More warnings overleaf: {', '.join(more)}.", "warning"))
    blocks: list[Block] = [
        Text(sheet.method[0] + " There were no warnings." * (not warnings)),
        *warnings,
        Text(f"Not measured: {'; '.join(sheet.not_measured)}.", "muted"),
    ]
    if sheet.command:
        blocks.append(Code("To repeat it", shortened(sheet.command, MOST_COMMAND_CHARS)))
    return [*blocks, Code(f"SHA-256 of run {result.run}'s records, as CSV", result.records_sha256 or "no longer kept")]
