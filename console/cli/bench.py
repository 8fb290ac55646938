"""`tailtuner bench`, also as a pipeline's gate: a regression against an earlier run, and files for CI."""

import re
from argparse import Namespace
from typing import Any
from xml.etree import ElementTree

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.reports.comparison import compare_reports, judge_change
from benchmarks.reports.summary import Report
from benchmarks.reports.wording import VERDICT_MARKS, describe_objective, headline, is_doubtful, why_inconclusive
from console.cli import output
from console.cli.inputs import request_from
from console.cli.jobs import job_owner
from console.cli.terminal import BY_VERDICT, STANDARD_STREAM, terminal
from console.factsheets.exports import as_plain_text
from console.jobs.models import State
from console.runs.models import Run
from console.runs.requests import BenchmarkRequest
from console.runs.selectors import run_numbered
from console.runs.services import resolve, start_run
from console.runs.summaries import deployment_rows, report_json

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def start_bench(options: Namespace) -> Run:
    if options.max_cost_rise is not None and options.baseline is None:
        raise BadInput("--max-cost-rise is against an earlier run. Give --baseline RUN, or leave it out.")
    check_gate(options, _baseline(options))
    return start_run(**resolve(request_from(options, BenchmarkRequest), notify=output.note), **job_owner())


def report_bench(options: Namespace, run: Run) -> int:
    figures = report_json(run)
    if not figures or not figures["requests"]["sent"]:
        when = "during its warm-up, which no figure counts" if figures else "before it had measured anything"
        raise CannotMeasure(f"{run} was stopped {when}.")
    was_stopped = run.state == State.STOPPED
    return finish_bench(
        options, figures, _baseline(options), was_stopped=was_stopped, max_cost_rise=options.max_cost_rise
    )


def check_gate(options: Namespace, baseline: Report | None) -> None:
    """Before the load, so that no run is wasted."""
    for path in filter(None, (options.junit, options.markdown)):
        if path == STANDARD_STREAM:
            raise BadInput("Standard output has the report. Give --junit and --markdown the names of files.")
        terminal().check_writable(path)
    if options.baseline is not None and (not baseline or not baseline["requests"]["ok"] or is_doubtful(baseline)):
        raise BadInput(f"Run {options.baseline} has no sound figures to compare with. Choose another --baseline.")


def finish_bench(
    options: Namespace,
    report: Report,
    baseline: Report | None,
    *,
    was_stopped: bool,
    max_cost_rise: float | None = None,
) -> int:
    """Prints the result and writes the files. A regression exits as a missed SLO does."""
    regression = _regression(baseline, report, max_cost_rise) if baseline else None
    if options.junit:
        output.write(_junit(report, regression), options.junit)
    if options.markdown:
        output.write(_markdown(report, baseline, regression), options.markdown, appends=True)  # CI's file is shared.
    if options.json:
        output.print_json(report | ({"regression": regression} if regression else {}))
    else:
        if regression and _decides(regression):
            output.say_verdict(regression["summary"], regression["verdict"])
        output.print_report(report)
        if regression and not _decides(regression):
            output.say_verdict(regression["summary"], regression["verdict"])
        output.say(f"Stored as run {report['run']}.", "dim")
    verdicts = ["inconclusive" if was_stopped else report["verdict"], regression and regression["verdict"]]
    return max(BY_VERDICT[verdict or None] for verdict in verdicts)


def _regression(baseline: Report, report: Report, max_cost_rise: float | None) -> dict[str, Any]:
    against = f"run {baseline['run']}"
    verdict, sentences = judge_change(baseline, report, max_cost_rise=max_cost_rise)
    opening = {
        "met": f"No worse than {against} beyond the noise.",
        "missed": f"Worse than {against}.",
        "inconclusive": f"Cannot be compared with {against}.",
    }
    summary = " ".join([VERDICT_MARKS[verdict], opening[verdict], *sentences])
    if verdict == "met" and not baseline["e2e_ms"]["intervals"]["p99"][1]:
        summary += " That run's p99 has no upper bound, so a worse tail could go unseen."
    changed = (f"{label}: {old} → {new}." for label, old, new in deployment_rows([baseline, report]) if old != new)
    summary = " ".join([summary, *changed])
    found = sentences if verdict == "missed" else []
    return {"baseline": baseline["run"], "verdict": verdict, "found": found, "summary": summary}


def _decides(regression: dict[str, Any]) -> bool:
    """Then it comes first, or a gate that fails would open with "Meets SLO"."""
    return bool(regression["verdict"] != "met")


def _junit(report: Report, regression: dict[str, Any] | None) -> str:
    cases = []
    for each in report["objectives"]:
        misses = f"{each['misses']:,} of {each['count']:,} late or failed"
        cases.append((each["spec"], each["verdict"], f"{describe_objective(each)}; {misses}"))
    cases += [("no regression", regression["verdict"], regression["summary"])] if regression else []
    cases = cases or [("measured", "met", headline(report))]
    tags = {"missed": "failure", "inconclusive": "error"}  # Both fail the command, so neither may look skipped.
    counts = {f"{tag}s": str(sum(verdict == word for _, verdict, _ in cases)) for word, tag in tags.items()}
    name = f"tailtuner run {report['run']} ({report['source']})"
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", counts, name=name, tests=str(len(cases)), time=f"{report['window']['span_s']:.3f}"
    )
    for title, verdict, detail in cases:
        case = ElementTree.SubElement(suite, "testcase", name=title, classname="tailtuner.bench")
        if verdict in tags:
            ElementTree.SubElement(case, tags[verdict], type=verdict, message=detail).text = f"{verdict}: {detail}"
    facts = map(": ".join, deployment_rows([report]))
    ElementTree.SubElement(suite, "system-out").text = "\n".join([headline(report), *facts, *_remarks(report)])
    ElementTree.indent(root)
    return _NOT_XML.sub("?", ElementTree.tostring(root, encoding="unicode", xml_declaration=True)) + "\n"


def _markdown(report: Report, baseline: Report | None, regression: dict[str, Any] | None) -> str:
    compared = [baseline, report] if baseline else [report]
    headings = ["", *(f"Run {each['run']}" for each in compared), *(["Change"] if baseline else [])]
    rows = [headings, ["---", *["---:"] * (len(headings) - 1)]]
    rows += [[*map(as_plain_text, row), *[""] * bool(baseline)] for row in deployment_rows(compared)]
    for row in compare_reports(compared):
        change = [row["cells"][-1]["reading"]] if baseline else []
        rows.append([row["label"], *(cell["text"] for cell in row["cells"]), *change])
    verdicts = [headline(report), *([regression["summary"]] if regression else [])]
    first, *others = map(as_plain_text, verdicts[::-1] if regression and _decides(regression) else verdicts)
    paragraphs = [
        f"### {first}",
        *(f"**{each}**" for each in others),
        "\n".join(f"| {' | '.join(cells)} |" for cells in rows),
        *(f"> {as_plain_text(remark)}" for remark in _remarks(report)),
    ]
    return "\n\n".join(paragraphs) + "\n\n"


def _remarks(report: Report) -> list[str]:
    errors = (f"{each['count']:,} × {each['kind']}: {each['example']}" for each in report["errors"])
    return list(filter(None, [why_inconclusive(report), *errors, *(each["message"] for each in report["warnings"])]))


def _baseline(options: Namespace) -> dict[str, Any] | None:
    return None if options.baseline is None else report_json(run_numbered(options.baseline))
