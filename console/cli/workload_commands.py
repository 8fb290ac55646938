"""The flags of `tailtuner workload`."""

from typing import Any

from console.cli.flags import add_reading, add_json
from console.cli.flags import add_command


def add_workload(commands: Any) -> None:
    parser = add_command(
        commands,
        "workload",
        "workload:show",
        "show the rate, burstiness and lengths in a trace or a file of prompts",
        "tailtuner workload trace.csv.gz",
    )
    parser.add_argument("file")
    add_reading(parser)
    add_json(parser)
