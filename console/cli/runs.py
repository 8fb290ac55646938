from argparse import Namespace

from benchmarks.errors import BadInput
from benchmarks.reports.wording import format_rate
from benchmarks.units import format_ms
from console.cli import output
from console.jobs.services import end_vanished
from console.runs.models import Run
from console.runs.presenting import listing_json

_SHOWN = 30


def listing(options: Namespace) -> int:
    if options.limit is not None and options.limit < 1:
        raise BadInput("--limit must be 1 or more.")
    end_vanished()  # With no console running, nothing else would notice a command that was killed.
    runs = [
        listing_json(run) for run in Run.objects.defer("charts")[: options.limit or (None if options.json else _SHOWN)]
    ]
    if options.json:
        output.print_json({"runs": runs})
    elif runs:
        rows = (
            [
                str(run["run"]),
                run["target"] + (" (simulated)" if run["source"] == "simulated" else ""),
                run["load"],
                run["verdict"] if run["state"] == "completed" and run["verdict"] else run["state"],
                format_ms(run["e2e_ms"] and run["e2e_ms"]["p99"]),
                format_rate(run["goodput_rps"]),
            ]
            for run in runs
        )
        output.print_table(["Run", "Target", "Load", "Result", "p99 e2e", "Goodput"], rows, text_columns=4)
    else:
        output.say("No runs yet. Start one with: tailtuner bench --url URL --concurrency 8")
    return 0
