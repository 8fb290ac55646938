from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks.files.description import describe
from benchmarks.files.options import ReadOptions
from benchmarks.files.workload_files import read_workload_file
from benchmarks.reports.wording import format_rate
from benchmarks.units import format_share, format_span
from console.cli import output
from console.cli.inputs import given_in

_LENGTHS = {"prompt_lengths": "Prompt tokens", "prompt_chars": "Prompt characters", "output_lengths": "Output tokens"}


def show(options: Namespace) -> int:
    figures = describe(read_workload_file(Path(options.file), options=ReadOptions(**given_in(options, ReadOptions))))
    del figures["charts"]
    if options.json:
        output.print_json(figures)
        return 0
    if figures["kind"] == "trace":
        _print_arrivals(figures)
    else:
        output.say(f"{figures['requests']:,} prompts ({figures['format']})", "bold")
    rows = ([label, *(f"{n:,}" for n in figures[key].values())] for key, label in _LENGTHS.items() if figures[key])
    output.print_table(["", "p50", "p95", "p99", "max"], rows)
    for skip in figures["skipped_reasons"]:
        output.say(f"Skipped {skip['count']:,}, first at line {skip['first_line']}: {skip['reason']}", "yellow")
    for note in figures["notes"]:
        output.say(f"Note: {note}")
    return 0


def _print_arrivals(figures: dict[str, Any]) -> None:
    output.say(
        f"{figures['requests']:,} requests over {format_span(figures['duration_s'])} ({figures['format']})", "bold"
    )
    output.say(f"Rate          {format_rate(figures['rate_rps'])}; {figures['peak_rate_rps']:,} in the busiest second")
    if (variation := figures["burstiness_cv"]) is not None:
        output.say(f"Burstiness    {variation:.2f} (variation of the gaps: 0 is constant, 1 is Poisson)")
        output.say(f"Longest gap   {format_span(figures['longest_gap_s'])}")
    output.say(f"Tokens        {figures['prompt_tokens']:,} in prompts, {figures['output_tokens']:,} in outputs")
    if figures["prefix_reuse"] is not None:
        output.say(f"Prefix reuse  {format_share(figures['prefix_reuse'])} of prompt tokens")
