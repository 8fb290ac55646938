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
_LENGTHS |= {"turns": "Turns in a session", "think_time_s": "Think time (s)"}


def show(options: Namespace) -> None:
    figures = describe(read_workload_file(Path(options.file), options=ReadOptions(**given_in(options, ReadOptions))))
    del figures["charts"]
    if options.json:
        return output.print_json(figures)
    _print_figures(figures)
    rows = ([label, *(f"{n:,}" for n in figures[key].values())] for key, label in _LENGTHS.items() if figures[key])
    output.print_table(["", "p50", "p95", "p99", "max"], rows)
    for skip in figures["skipped_reasons"]:
        output.say(f"Skipped {skip['count']:,}, first at line {skip['first_line']}: {skip['reason']}", "yellow")
    for note in figures["notes"]:
        output.say(f"Note: {note}")


def _print_figures(figures: dict[str, Any]) -> None:
    is_trace, duration_s = figures["kind"] == "trace", figures["duration_s"]
    count = f"{figures['requests']:,} {'requests' if is_trace else 'prompts'}"
    count += f" in {figures['sessions']:,} session{'s' * (figures['sessions'] > 1)}" if figures["sessions"] else ""
    output.say(
        f"{count}{'' if duration_s is None else ' over ' + format_span(duration_s)} ({figures['format']})", "bold"
    )
    if duration_s is not None:
        output.say(
            f"Rate          {format_rate(figures['rate_rps'])}; {figures['peak_rate_rps']:,} in the busiest second"
        )
    if (variation := figures["burstiness_cv"]) is not None:
        output.say(f"Burstiness    {variation:.2f} (variation of the gaps: 0 is constant, 1 is Poisson)")
        output.say(f"Longest gap   {format_span(figures['longest_gap_s'])}")
    if is_trace:
        output.say(f"Tokens        {figures['prompt_tokens']:,} in prompts, {figures['output_tokens']:,} in outputs")
    if (share := figures["prefix_reuse"]) is not None:
        unit, by_turn = "tokens" if is_trace else "characters", figures["prefix_reuse_by_turn"]
        other = f", or {format_share(by_turn)} with --turns" if by_turn else ""
        output.say(f"Prefix reuse  {format_share(share)} of prompt {unit} are reusable{other}")
