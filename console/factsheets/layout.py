"""Lays a factsheet out once, for the page, the HTML file, the PDF and Markdown alike, and two versions side by side."""

import math
import re
from collections.abc import Callable, Iterator

import msgspec

from benchmarks.engines.knobs import format_knobs, format_value
from benchmarks.reports.comparison import Figure, compared_row
from benchmarks.reports.footprint import format_figure
from benchmarks.reports.wording import VERDICT_MARKS, format_interval, format_rate
from benchmarks.slo import GAP_METRICS, METRIC_LABELS
from benchmarks.units import format_money, format_ms, format_share, format_span
from console.factsheets.blocks import Block, Cell, Code, Facts, Layout, Opening, Section, Table, Text, Tile, Tiles
from console.factsheets.charts import distribution_charts, period_chart
from console.factsheets.document import (
    BreakingPoint,
    Candidate,
    Estimate,
    Factsheet,
    Group,
    LoadMark,
    Measurement,
    Objective,
    Period,
)
from console.runs.summaries import TURN_HEADINGS, USUAL_METRICS, metric_heading, traffic_facts, turn_rows
from console.studies.summaries import OVER_THE_LIMIT

NOT_MEASURED, NOT_STATED = "not measured", "not stated"
GROUPINGS = {"prompt_tokens": "Prompt tokens", "output_tokens": "Output tokens", "cohort": "Cohort"}
MOST_TITLE_CHARS, MOST_NOTE_CHARS, MOST_WARNINGS = 80, 260, 2
# Control characters break an SVG, and a direction override could make a figure beside it read backwards.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def layout_of(sheet: Factsheet) -> Layout:
    sheet = sheet.with_text_changed(lambda text: _UNPRINTABLE.sub("", text))
    standing = "Draft" if sheet.version is None else f"Version {sheet.version}"
    model = sheet.subject.model or "Unnamed model"
    front, overflow = _front(sheet)
    return Layout(
        title=model if len(model) <= MOST_TITLE_CHARS else f"…{model[-MOST_TITLE_CHARS:]}",  # A path ends in its name.
        subtitle=" · ".join(filter(None, [sheet.subject.target, sheet.about, standing])),
        is_simulated=sheet.source == "simulated",
        opening=_opening(sheet),
        front=front,
        details=[*overflow, *_details(sheet)],
        closing=_closing(sheet),
        footer=f"{standing}, made {sheet.made_at:%Y-%m-%d %H:%M} UTC with {sheet.made_with}",
    )


def compared_versions(first: Factsheet, second: Factsheet, names: tuple[str, str]) -> list[Table]:
    results = [first.on_front, second.on_front]
    conditions = _conditions_table(results, list(names))
    labels = ("model", "revision", "engine", "engine_version", "hardware", "intended_use", "limits")
    subject = [
        _changed(_heading(name), *(getattr(each.subject, name) or NOT_STATED for each in (first, second)))
        for name in labels
    ]
    return [_compared_table(results, list(names)), Table(conditions.headings, subject + conditions.rows, 4)]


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


def _opening(sheet: Factsheet) -> Opening:
    if not (summary := sheet.summary):  # It was published with no decision, and must not gain one.
        return Opening(sentence=sheet.headline, verdict=sheet.verdict or "", remarks=sheet.remarks)
    figures = {
        "Proved load": summary.proved_load,
        "Monthly cost": summary.monthly_cost,
        "Energy per request": summary.energy_per_request,
    }
    return Opening(
        sentence=summary.decision,
        verdict="missed" * (sheet.verdict == "missed"),  # Any other may be of a higher load than the decision's.
        remarks=[summary.change] * bool(summary.change),
        figures=[Tile(label, each.text, [each.basis]) for label, each in figures.items()],
        not_tried=" ".join(summary.not_tried),
    )


def _front(sheet: Factsheet) -> tuple[list[list[Section]], list[Section]]:
    """Its rows, and the sections for which a choice's candidates leave no room."""
    result, evidence = sheet.on_front, Section("Evidence", _evidence(sheet))
    first = [[_against_the_slo(sheet)], [_what(sheet)]]
    if sheet.choice or sheet.quality:
        first.insert(0, [_choice_and_answers(sheet)])
    reliability = Section("Reliability", _reliability(sheet), [*distribution_charts(sheet)[:1]])
    pair = [Section("Fairness", _fairness(result)), Section("Sustainability and cost", _sustainability(result))]
    performance = Section("Performance", _performance(sheet))
    if sheet.choice:
        return [*first, [performance, evidence]], [reliability, *pair]
    return [*first, [reliability], pair, [performance, evidence]], []


def _against_the_slo(sheet: Factsheet) -> Section:
    result, before = sheet.on_front, sheet.before
    tiles = [_objective_tile(each, result, before) for each in result.objectives]
    earlier = _totals(before) if before else {}
    for label, (figure, note) in _totals(result).items():
        if not (sheet.summary and label == "Energy per request"):  # The opening has it.
            tiles.append(Tile(label, figure, [note, *([f"before: {earlier[label][0]}"] if label in earlier else [])]))
    caption = f"This page describes run {result.run}: {result.load}."
    caption += f" Before is run {before.run}: {before.load}." if before else ""
    if sheet.choice and sheet.summary:
        caption = f"{sheet.remarks[0].partition('. ')[0]}. {caption}"  # Whose figures they are.
    title = "The SLO at the proved load" if sheet.proved else "The SLO" if result.objectives else "Key figures"
    return Section(title, [Tiles(tiles), Text(caption, "muted")])


def _objective_tile(objective: Objective, result: Measurement, before: Measurement | None) -> Tile:
    notes = [f"limit {format_ms(objective.limit_ms)}"]
    if objective.verdict == "missed":  # Failures alone can miss it, with a figure that is under the limit.
        notes.append(f"{objective.misses:,} of {objective.count:,} late or failed")
    earlier = (each for each in (before.objectives if before else ()) if each.spec == objective.spec)
    notes += [f"before: {format_ms(each.value_ms)}" for each in earlier]
    word = verdict_cell(objective.verdict)
    if objective.verdict == "inconclusive" and result.trial_result == "within":  # As its study's page has it.
        word = Cell("within, not proved")
    elif objective.verdict == "inconclusive" and result.trial_result == OVER_THE_LIMIT:
        word = Cell(OVER_THE_LIMIT) if (objective.value_ms or 0) > objective.limit_ms else word
    return Tile(objective.label, format_ms(objective.value_ms), notes, word)


def _totals(result: Measurement) -> dict[str, tuple[str, str]]:
    """By label, a figure and its note."""
    e2e, energy, sent = result.latency("e2e"), result.energy, f"{result.requests:,} requests were sent"
    rate = result.goodput_rps if result.objectives else result.throughput_rps
    rated = (format_rate(rate.value), f"95%: {format_interval([rate.low, rate.high])}") if rate else ("no data", "")
    totals = {"Goodput": rated, "Attainment": (format_share(result.attainment), sent)}
    if not result.objectives:
        p99 = (format_ms(e2e.p99_ms.value), f"95%: {latency_cell(e2e.p99_ms).note}") if e2e else ("no data", "")
        totals = {"Throughput": rated, "p99 e2e": p99, "Errors": (error_share(result), sent)}
    meter = f"±{energy.uncertainty:.0%}, {energy.source}" if energy else "no reading from a meter"
    return totals | {"Energy per request": (amount(energy.joules_per_request if energy else None, "J"), meter)}


def _choice_and_answers(sheet: Factsheet) -> Section:
    blocks: list[Block] = []
    rows = sheet.choice.candidates if sheet.choice else []
    if sheet.choice:
        cost = "Per million tokens" + f" ({sheet.choice.currency})" * bool(sheet.choice.currency)
        headings = ["Candidate", "Answers", "GPUs", "Goodput per GPU (req/s)", cost, "J per request", "Start (s)"]
        note = (
            "Each is at its own capacity within the SLO, with its interval; for a start, the range of its recent ones. "
            "Cost is of good requests' output tokens, at the rate that was offered and one mean reply for all."
        )
        blocks += [
            Table(headings, [_candidate_row(each, is_reference=each is rows[0]) for each in rows]),
            Text(note, "muted"),
        ]
    if sheet.quality:
        blocks.append(Text(f"Answers: {sheet.quality.verdict}. {sheet.quality.summary}"))
    if judged := sheet.quality or next((each.quality for each in rows if each.quality), None):
        blocks.append(Text(f"The tolerance is a KL divergence of {judged.tolerance:g} nats a token. {judged.scope}"))
    return Section("Candidates" if rows else "Answers", blocks)


def _candidate_row(each: Candidate, *, is_reference: bool) -> list[Cell]:
    def cell(figure: Estimate | None) -> Cell:
        if not figure or figure.low is None:
            return Cell(amount(figure.value if figure else None))
        high = "or more" if figure.high is None else f"to {format_figure(figure.high)}"
        return Cell(amount(figure.value), f"{format_figure(figure.low)} {high}")

    answers = "the reference" if is_reference else each.quality.verdict if each.quality else NOT_MEASURED
    return [
        Cell(each.name, " ".join([*([f"Version {each.version}."] if each.version else []), each.outcome])),
        Cell(answers),
        Cell(str(each.gpus or NOT_STATED), each.gpu_model or ""),
        *map(cell, (each.goodput_rps_per_gpu, each.cost_per_million_tokens, each.joules_per_request, each.start_s)),
    ]


def _what(sheet: Factsheet) -> Section:
    subject, result = sheet.subject, sheet.on_front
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
        ("Intended use", subject.intended_use or NOT_STATED),
        ("Limits", subject.limits or NOT_STATED),
    ]
    left, right = (Facts([(label, shortened(text, MOST_NOTE_CHARS)) for label, text in rows]) for rows in (server, use))
    return Section("What", [left], [right])


def _reliability(sheet: Factsheet) -> list[Block]:
    result, rows = sheet.on_front, []
    for each in result.latencies:
        percentiles = map(latency_cell, (each.p50_ms, each.p95_ms, each.p99_ms))
        rows.append([Cell(metric_heading(each.metric)), *percentiles, Cell(f"{each.count:,}")])
    kinds = ", ".join(f"{each.count:,} {each.kind}" for each in result.errors[:4])
    failed = f"{result.failed:,} of {result.requests:,} requests{kinds and f' ({kinds})'}"
    errors = f"Error rate {error_share(result)}: {failed}."
    if not rows:
        return [Text(errors), Text("No request succeeded, so there are no latencies.", "muted")]
    note = f"With each figure is its 95% interval, in ms. The window was {format_span(result.window_s)}."
    if sheet.proved:
        note += " A verdict can be surer than an interval, since a proof is given the worst bursts on purpose."
    return [Table(["Latency", "p50", "p95", "p99", "Samples"], rows), Text(errors), Text(note, "muted")]


def _performance(sheet: Factsheet) -> list[Block]:
    result = sheet.on_front
    rates = [("Throughput", format_rate(result.throughput_rps.value if result.throughput_rps else None))]
    rates += traffic_facts({"prefix_cache": msgspec.to_builtins(result.prefix_cache)})
    if not result.objectives:
        return [Text("No SLO was set, so there is no verdict, attainment or goodput."), Facts(rates)]
    return [Facts([*rates, ("SLO breaks", breaking_text(sheet.breaking_point, in_sessions=bool(result.sessions)))])]


def _fairness(result: Measurement) -> list[Block]:
    worst = [group for by in GROUPINGS if (group := result.fairness.worst_by(by))]
    known = [each for each in result.latencies if each.p99_over_p50]
    ratios = [f"{METRIC_LABELS[each.metric]} {each.p99_over_p50:.1f}×" for each in known]
    return [
        Text(shortened(worst_served(result), MOST_NOTE_CHARS)),
        *([group_table(worst, in_full=False)] if worst else []),
        Facts([("p99 over p50", ", ".join(ratios) or "no data")]),
    ]


def _sustainability(result: Measurement) -> list[Block]:
    energy, carbon, cost = result.energy, result.carbon, result.cost
    rows = [("Energy", NOT_MEASURED)]
    if energy:
        per_good = amount(energy.joules_per_good_request, "J") if energy.joules_per_good_request else "no figure"
        spent = (
            f"{amount(energy.joules_per_request, 'J')} per request, {per_good} per good request, "
            f"{amount(energy.joules_per_output_token, 'J')} per output token, "
            f"{amount(energy.wh_per_1000_requests, 'Wh')} per 1,000 requests"
        )
        rows = [
            ("Energy" + " (simulated)" * (energy.source == "simulated"), spent),
            ("Power", f"{energy.mean_watts:,.0f} W ±{energy.uncertainty:.0%}; idle {amount(energy.idle_watts, 'W')}"),
        ]
    carbon_text = f"{NOT_MEASURED}: it needs {'a grid intensity' if energy else 'energy'}"
    if carbon:
        inputs = f"{carbon.grid_g_per_kwh:g} g/kWh and {f'a PUE of {carbon.pue:g}' if carbon.pue else 'no PUE'}"
        carbon_text = f"{amount(carbon.g_per_1000_requests, 'g')} CO₂e per 1,000 requests, at {inputs}"
    cost_text = f"{NOT_MEASURED}: it needs a price per hour and a measured server"
    if cost:
        per_million = amount(cost.per_million_output_tokens, cost.currency)
        price = format_money(cost.price_per_hour, cost.currency)
        cost_text = f"{per_million} per million output tokens, at {price} an hour"
    omissions = [each.leaves_out for each in (carbon, cost) if each]
    if energy and not carbon:
        omissions.insert(0, "Energy is that of the GPUs alone, idling included.")
    facts = Facts([*rows, ("Carbon", carbon_text), ("Cost", cost_text)])
    return [facts, *([Text(" ".join(omissions), "muted")] if omissions else [])]


def _evidence(sheet: Factsheet) -> list[Block]:
    result = sheet.on_front
    warnings = [Text(shortened(each.message, MOST_NOTE_CHARS), "warning") for each in result.warnings[:MOST_WARNINGS]]
    if more := [each.code for each in result.warnings[MOST_WARNINGS:]]:
        warnings.append(Text(f"More warnings overleaf: {', '.join(more)}.", "warning"))
    aside = " There were no warnings." * (not warnings)
    if sheet.summary and any(each.warnings for each in _trials(sheet).values() if each is not result):
        aside = " The runs that it is compared with have warnings, overleaf."
    return [
        Text(sheet.method[0] + aside),
        *warnings,
        Text(f"Not measured: {'; '.join(sheet.not_measured)}.", "muted"),
    ]


def _closing(sheet: Factsheet) -> Section:
    hashes = [
        Code(f"SHA-256 of run {each.run}'s records, as CSV", each.records_sha256 or "no longer kept")
        for each in _trials(sheet).values()
    ]
    return Section(
        "To repeat and check it", [*([Code("To repeat it", sheet.command)] if sheet.command else []), *hashes]
    )


def _trials(sheet: Factsheet) -> dict[str, Measurement]:
    trials = {"Before": sheet.before, "Proved": sheet.proved, "After" if sheet.before else "Best": sheet.result}
    return {name: each for name, each in trials.items() if each}


def _heading(field: str) -> str:
    return field.replace("_", " ").capitalize()


def _details(sheet: Factsheet) -> Iterator[Section]:
    result, trials = sheet.on_front, _trials(sheet)
    if sheet.summary:
        yield Section("Findings", list(map(Text, [sheet.headline, *sheet.remarks])))
    if len(trials) > 1:
        others = ((name, each) for name, trial in trials.items() for each in trial.warnings if trial is not result)
        caveats = [Text(f"{name}: {each.message}", "warning") for name, each in others if each not in result.warnings]
        tables = [table(list(trials.values()), list(trials)) for table in (_conditions_table, _compared_table)]
        yield Section("Before and after" if sheet.before else "The proved load and the best", [*tables, *caveats])
    if sheet.period:
        chart = period_chart(sheet, sheet.period)
        yield Section("Over the period", [*([chart] if chart else []), _period_table(sheet.period)])
    if charts := distribution_charts(sheet)[1:]:
        yield Section("Other distributions", [*charts[::2]], [*charts[1::2]])
    if result.stalls:
        yield Section("Stalls", [Text(result.stalls)])
    if sessions := msgspec.to_builtins(result.sessions):
        by_turn = Table(TURN_HEADINGS, [list(map(Cell, row)) for row in turn_rows(sessions)])
        yield Section("Sessions", [*(Text(text) for _, text in traffic_facts({"sessions": sessions})), by_turn])
    if result.fairness.groups:
        note = "A failed request is grouped by the lengths that it asked for. A p99 from under 300 requests is rough."
        yield Section("Every group", [group_table(result.fairness.groups, in_full=True), Text(note, "muted")])
    if result.errors:
        rows = [[Cell(each.kind), Cell(each.example), Cell(f"{each.count:,}")] for each in result.errors]
        yield Section("Errors", [Table(["Kind", "Example", "Count"], rows, text_columns=2)])
    if result.warnings:
        yield Section("Warnings", [Text(f"{each.message} ({each.code})", "warning") for each in result.warnings])
    if whole := _in_full(sheet):
        yield Section("In full", whole)
    yield Section("Method", [Text(sentence) for sentence in sheet.method])


def _in_full(sheet: Factsheet) -> list[Block]:
    """What the first page had to shorten."""
    subject = msgspec.structs.asdict(sheet.subject)
    texts = [
        *((_heading(name), text) for name, text in subject.items() if isinstance(text, str)),
        *sheet.subject.simulation,
        *(("Settings", settings_text(sheet.result)), ("Workload", sheet.result.workload)),
    ]
    rows = [(label, text) for label, text in texts if len(text) > MOST_NOTE_CHARS / 2 or "\n" in text]
    return [Facts(rows)] if any(len(text) > MOST_NOTE_CHARS or "\n" in text for _, text in rows) else []


def _period_table(period: Period) -> Table:
    rows = [
        [
            Cell(f"Run {each.run}", f"{each.date:%Y-%m-%d %H:%M} UTC"),
            Cell(each.load, format_knobs(each.settings)),
            verdict_cell(each.verdict),
            Cell(format_ms(each.e2e_p99_ms)),
            Cell(format_rate(each.goodput_rps)),
            Cell(amount(each.joules_per_request, "J")),
        ]
        for each in period.runs
    ]
    return Table(["Run", "Load and settings", "Verdict", "p99 e2e", "Goodput", "Energy"], rows, text_columns=3)


def _compared_table(results: list[Measurement], names: list[str]) -> Table:
    """The change is from the first to the last."""
    rows = [[Cell("Verdict"), *map(_result_cell, results), Cell("")]]
    rows.append(_measured("Throughput", [each.throughput_rps for each in results], format_rate))
    if all(each.objectives and _specs(each) == _specs(results[0]) for each in results):  # Else they differ in meaning.
        rows.append(_measured("Goodput", [each.goodput_rps for each in results], format_rate))
        rows.append(_stated("Attainment", *(format_share(each.attainment) for each in results)))
    for metric in USUAL_METRICS:
        is_known = metric not in GAP_METRICS or any(each.latency(metric) for each in results)
        for name in ("p50", "p95", "p99") if is_known else ():
            estimates = [getattr(each.latency(metric), f"{name}_ms", None) for each in results]
            rows.append(_measured(f"{name} {METRIC_LABELS[metric]}", estimates, format_ms))
    joules = (each.energy.joules_per_request if each.energy else None for each in results)
    costs = (
        amount(each.cost.per_million_output_tokens, each.cost.currency) if each.cost else NOT_MEASURED
        for each in results
    )
    rows += [
        _stated("Errors", *map(error_share, results)),
        _stated("Requests", *(f"{each.requests:,}" for each in results)),
        _stated("Energy per request", *(amount(each, "J") for each in joules)),
        _stated("Cost per million output tokens", *costs),
    ]
    return Table(["Figure", *names, "Change" if len(names) == 2 else f"{names[0]} to {names[-1].lower()}"], rows)


def _conditions_table(results: list[Measurement], names: list[str]) -> Table:
    knobs = dict.fromkeys(name for each in results for name in each.settings)
    rows = [
        _stated("Run", *(f"{each.run}, {each.source}, {each.date:%Y-%m-%d %H:%M} UTC" for each in results)),
        _changed("Load", *(each.load for each in results)),
        _changed("Workload", *(each.workload for each in results)),
        _changed("SLO", *(", ".join(_specs(each)) or "none" for each in results)),
        *(_changed(name, *(format_value(each.settings.get(name)) for each in results)) for name in knobs),
    ]
    return Table(["Condition", *names, "Change"], rows, text_columns=len(names) + 2)


def _result_cell(result: Measurement) -> Cell:
    is_open = result.verdict == "inconclusive" and result.trial_result
    return Cell(result.trial_result) if is_open else verdict_cell(result.verdict)


def _specs(result: Measurement) -> list[str]:
    return sorted(each.spec for each in result.objectives)


def _measured(label: str, estimates: list[Estimate | None], write: Callable[[float | None], str]) -> list[Cell]:
    figures: list[Figure] = [(each.value, (each.low, each.high)) if each else None for each in estimates]
    cells = compared_row(label, "", figures)["cells"]
    return [Cell(label), *(Cell(write(cell["value"])) for cell in cells), Cell(cells[-1]["reading"])]


def _stated(label: str, *texts: str) -> list[Cell]:
    return [Cell(label), *map(Cell, texts), Cell("")]


def _changed(label: str, *texts: str) -> list[Cell]:
    return [Cell(label), *map(Cell, texts), Cell("changed" if len(set(texts)) > 1 else "")]


def amount(value: float | None, unit: str = "") -> str:
    return NOT_MEASURED if value is None else f"{format_figure(value)} {unit}".strip()


def latency_cell(estimate: Estimate) -> Cell:
    return Cell(format_ms(estimate.value), format_interval([estimate.low, estimate.high]))


def verdict_cell(verdict: str | None) -> Cell:
    return Cell(f"{VERDICT_MARKS[verdict]} {verdict}", verdict=verdict) if verdict else Cell("no SLO")


def error_share(result: Measurement) -> str:
    """Rounded up, so that a few failures never read as none."""
    return "no data" if result.error_rate is None else f"{math.ceil(result.error_rate * 10_000 - 1e-6) / 100:g}%"


def worst_served(result: Measurement) -> str:
    fairness, worst = result.fairness, result.fairness.worst
    if worst is None:
        return (
            "There are no groups to compare: the requests were alike in length and had no cohort, or too few succeeded."
        )
    names = {"prompt_tokens": "prompts of {} tokens", "output_tokens": "replies of {} tokens", "cohort": "cohort {}"}
    lead = f"Worst served: {names[worst.by].format(worst.label)}, with"
    figures = f"p99 e2e {format_ms(worst.e2e_p99_ms)} over {worst.count:,} requests"
    if all(group.attainment == worst.attainment for group in fairness.groups):
        return f"{lead} {figures}. No group had a lower share of good requests."
    noise = "beyond" if fairness.gap_exceeds_noise else "within"
    good = format_share(worst.attainment)
    return f"{lead} {good} good and {figures}. Its gap to the rest is {noise} what chance would give."


def breaking_text(point: BreakingPoint | None, *, in_sessions: bool) -> str:
    if point is None:
        return NOT_MEASURED

    def at(mark: LoadMark) -> str:
        rate = format_rate(mark.load, in_sessions=in_sessions)
        load = f"concurrency {mark.load:g}" if point.knob == "concurrency" else rate
        return f"{load} (run {mark.run})"

    held = f"held at {at(point.held)}" if point.held else "held at no load that was tried"
    if point.broke is None:
        return f"not found: it {held}, and no higher load was shown to miss, in {point.found_by}"
    return f"at {at(point.broke)}; it {held}, in {point.found_by}"


def shortened(text: str, most: int) -> str:
    """For the first page. The details have it whole."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 20].rstrip()}… (whole overleaf)"
