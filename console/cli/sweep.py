from console.cli.progress import job_owner
from console.accounts.actors import current_actor
from console.targets.selectors import target_named
from console.cli.inputs import request_from, given_in, flags_given, upload_named
from console.cli import output
from console.runs.services import resolve
from argparse import Namespace

from benchmarks.engines.knobs import LOAD_KNOBS, format_value
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.reports.wording import format_rate
from benchmarks.units import format_ms
from console.cli import inputs, output
from console.cli.exits import BY_VERDICT
from console.cli.progress import follow
from console.studies.models import Study
from console.studies import services
from console.studies.requests import SweepRequest
from console.studies.summaries import study_json, sweep_result
from tuner.space import parse_dimension


def sweep(options: Namespace) -> int:
    follow(study := start_sweep(options))
    return report_sweep(options, study)


def start_sweep(options: Namespace) -> Study:
    return services.start_sweep(**resolve(request_from(options, SweepRequest), notify=output.note), **job_owner())


def report_sweep(options: Namespace, study: Study) -> int:
    result = sweep_result(study)
    if not result["points"]:
        raise CannotMeasure(f"{study} ended before any load had a result.")
    if options.json:
        output.print_json(study_json(study) | result)
    else:
        output.say_verdict(result["summary"], study.verdict)
        headings = [result["knob"], "Verdict", "Throughput", "Goodput", "p99 TTFT", "p99 e2e"]
        output.print_table(
            headings, (_cells(point, point == result["knee"]) for point in result["points"]), text_columns=2
        )
        output.say(f"Stored as sweep {study.pk}.", "dim")
    return BY_VERDICT[study.verdict or None]


def _cells(point: dict, is_knee: bool) -> list[str]:
    return [
        format_value(point["load"]) + " ← knee" * is_knee,
        point["verdict"] or "no SLO",
        *(format_rate(point[name]) for name in ("throughput_rps", "goodput_rps")),
        *(format_ms(point["p99_ms"][metric]) for metric in ("ttft", "e2e")),
    ]
